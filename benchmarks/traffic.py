"""The two loops that measure any queue: a stream in one direction, and a round trip.

A link is a pair of queues, (to the driver, to the crew), stored by name in the crew's links.
"""

import sys
from functools import partial

import torch

from benchmarks.measure import KIB, MIB, Figure, Row, check, latency, size_name, steady_state
from benchmarks.payloads import Tensor, TensorDict, value_for

MAXSIZE = 16


def link(make_queue, *args):
    return make_queue(*args), make_queue(*args)


def tensor_payloads(device, options):
    """The usual rows, by name."""
    sizes = [4 * KIB, MIB] if options.quick else [4 * KIB, MIB, 16 * MIB, 256 * MIB]
    count = 10 if options.quick else 300
    payloads = {size_name(nbytes): Tensor(device, nbytes) for nbytes in sizes}
    return payloads | {f"dict of {count}": TensorDict(device, 256 * KIB, count)}


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def release_memory(links=None):
    """Give back what the last cell cached, so that the next one starts alike."""
    synchronize()
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
    if cump := sys.modules.get("cump"):
        cump.empty_cache()


def send(links, name, payload, numbers):
    put, make = links[name][0].put, payload.make
    for number in numbers:
        put(make(value_for(number)))


def stream(crew, name, payload, options, senders=1):
    """Microseconds a message, while each sender makes and puts fresh ones and the driver reads them."""
    get, probe = crew.links[name][0].get, payload.probe
    sent = 0

    def begin(count):
        nonlocal sent
        numbers = range(sent, sent + count)
        sent += count
        crew.begin(send, name, payload, numbers, size=senders)
        return numbers

    def run(count):
        numbers, total = begin(count), payload.zero()
        for _ in range(count * senders):
            message = get()
            total += probe(message)
        check(int(total), senders * sum(map(value_for, numbers)), "the sum of the messages")
        crew.finish(senders)

    expected = [value_for(number) for number in begin(2)] * senders
    check(sorted(payload.verify(get()) for _ in expected), sorted(expected), "the first messages")
    crew.finish(senders)
    figure = Figure(steady_state(run, options) / senders)
    crew.call(release_memory, size=senders)
    release_memory()
    return figure


def stream_floor(payload, options):
    """The sender's and the reader's work in one process, with no queue between them."""
    make, probe = payload.make, payload.probe

    def run(count):
        total = payload.zero()
        for number in range(count):
            total += probe(make(value_for(number)))
        check(int(total), sum(map(value_for, range(count))), "the sum of the messages")

    run(1)
    return Figure(steady_state(run, options))


def stream_row(title, crew, names, payload, options):
    """A row with the floor, and a cell for each of the links in `names`."""
    contenders = {name: partial(stream, crew, name, payload, options) for name in names}
    return Row(title, payload.device, contenders | {"floor": partial(stream_floor, payload, options)})


def echo(links, name):
    replies, requests = links[name]
    while (request := requests.get()) is not None:
        replies.put(request + 1)


def exchanges(call, payload, options):
    """Time `call(tensor)`, which gives `tensor + 1`, up to the moment that the CPU has read the answer."""
    check(payload.verify(call(payload.make(7))), 8, "the first reply")
    reply = None

    def step(number):
        nonlocal reply  # Held until the next one comes, as a loop's variable is.
        value = value_for(number)
        reply = call(payload.make(value))
        check(int(payload.probe(reply)), value + 1, "a reply")

    return latency(step, options)


def exchange_floor(payload, options):
    return exchanges(lambda request: request + 1, payload, options)


def round_trip(crew, name, payload, options):
    replies, requests = crew.links[name]

    def call(request):
        requests.put(request)
        return replies.get()

    crew.begin(echo, name)
    figure = exchanges(call, payload, options)
    requests.put(None)
    crew.finish()
    return figure


def round_trip_row(crew, names, device, options):
    payload = Tensor(device)
    contenders = {name: partial(round_trip, crew, name, payload, options) for name in names}
    return Row("4 KiB round trip", device, contenders | {"floor": partial(exchange_floor, payload, options)})
