"""Many senders to one reader, more processes than cores, and the cost of a reader that waits."""

import os
from functools import partial

import torch.multiprocessing

import cump
from benchmarks import traffic
from benchmarks.crew import CONTEXT, Crew
from benchmarks.measure import Figure, Row, check, idle_percent
from benchmarks.payloads import Tensor


def wait_for_one(links, name):
    return links[name][1].get()


def blocked_reader(crew, name, options):
    queue = crew.links[name][1]
    queue.put("started")
    check(crew.call(wait_for_one, name), ["started"], "the message before the wait")
    crew.begin(wait_for_one, name)
    percent = idle_percent([crew.processes[0].pid], options)
    queue.put("wake up")
    check(crew.finish(), ["wake up"], "the message that ends the wait")
    return Figure(percent)


def keep_a_core_busy(links):
    while not links["stop"].value:
        pass


def crowded_round_trip(crew, name, crowd, options):
    """The round trip while every core has other work, where spinning instead of sleeping does harm."""
    bystanders = crew.pipes[1:crowd]
    crew.links["stop"].value = False
    for pipe in bystanders:
        pipe.send((keep_a_core_busy,))
    figure = traffic.round_trip(crew, name, Tensor("cpu"), options)
    crew.links["stop"].value = True
    for pipe in bystanders:
        pipe.recv()
    return figure


def rows(options):
    counts = [1, 3] if options.quick else [1, 2, 4, 8, 12]
    crowd = 4 if options.quick else 2 * len(os.sched_getaffinity(0))
    links = {
        "cump": traffic.link(cump.Queue, traffic.MAXSIZE),
        "torch": traffic.link(torch.multiprocessing.get_context("spawn").Queue, traffic.MAXSIZE),
    }

    def row(title, device, senders):
        payload = Tensor(device)
        contenders = {name: partial(traffic.stream, crew, name, payload, options, senders) for name in links}
        return Row(title, device, contenders | {"floor": partial(traffic.stream_floor, payload, options)})

    with Crew(max(crowd, *counts), links | {"stop": CONTEXT.RawValue("b")}) as crew:
        if "cpu" in options.devices:  # First, as a CUDA context brings threads of its own.
            waits = {name: partial(blocked_reader, crew, name, options) for name in links}
            yield Row("blocked reader's CPU", "cpu", waits, unit="%")
            yield row(f"4 KiB, {crowd} senders, crowded", "cpu", crowd)
            trips = {name: partial(crowded_round_trip, crew, name, crowd, options) for name in links}
            yield Row("4 KiB round trip, crowded", "cpu", trips)
        for device in reversed(options.devices):
            for senders in counts:
                yield row(f"4 KiB, {senders} sender{'s' * (senders > 1)}", device, senders)
