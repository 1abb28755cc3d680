"""Small Python objects and NumPy arrays, against the fastest queues for them."""

from functools import partial

import cump
from benchmarks import traffic
from benchmarks.crew import CONTEXT, Crew
from benchmarks.measure import KIB, MIB, Row, size_name
from benchmarks.payloads import Array, Integer, Record

# The depth of a queue of small objects, and room for one of them or for an array's pickle.
SMALL_MAXSIZE = 1024
HEADER_BYTES = 256


def make_faster_fifo(maxsize, nbytes):
    import faster_fifo

    return faster_fifo.Queue(max_size_bytes=nbytes, maxsize=maxsize)


def make_dejaq(maxsize, nbytes):
    import dejaq

    return dejaq.DejaQueue(buffer_bytes=nbytes)


QUEUES = {
    "cump": lambda maxsize, nbytes: cump.Queue(maxsize),
    "stdlib": lambda maxsize, nbytes: CONTEXT.Queue(maxsize),
    "faster-fifo": make_faster_fifo,
    "dejaq": make_dejaq,
}
GET_MANY = {
    "cump": lambda queue: queue.get_many(SMALL_MAXSIZE),
    "faster-fifo": lambda queue: queue.get_many(max_messages_to_get=SMALL_MAXSIZE),
}


class Batched:
    """Reads all that is waiting in one call, and hands it out one message at a time."""

    def __init__(self, queue, get_many):
        batches = iter(partial(get_many, queue), None)
        self.get = (message for batch in batches for message in batch).__next__


def measure(loop, name, payload, options, batched=False):
    """Each cell has its own queue and sender, as the peers' buffers are sized for the payload."""
    nbytes = getattr(payload, "nbytes", 0)
    maxsize = traffic.MAXSIZE if nbytes else SMALL_MAXSIZE
    make_queue = partial(QUEUES[name], maxsize, maxsize * (nbytes + HEADER_BYTES))
    queues = traffic.link(make_queue) if loop is traffic.round_trip else (make_queue(),)
    with Crew(1, {name: queues}) as crew:
        if batched:
            crew.links[name] = (Batched(queues[0], GET_MANY[name]),)
        return loop(crew, name, payload, options)


def rows(options):
    if "cpu" not in options.devices:
        return

    def row(title, payload, names=QUEUES, loop=traffic.stream, batched=False):
        floor = traffic.stream_floor if loop is traffic.stream else traffic.exchange_floor
        contenders = {name: partial(measure, loop, name, payload, options, batched) for name in names}
        return Row(title, "cpu", contenders | {"floor": partial(floor, payload, options)})

    yield row("small dict", Record())
    yield row("small dict, get_many", Record(), GET_MANY, batched=True)
    for nbytes in [4 * KIB] if options.quick else [4 * KIB, MIB, 16 * MIB]:
        yield row(f"{size_name(nbytes)} array", Array(nbytes))
    yield row("int round trip", Integer(), loop=traffic.round_trip)
