"""A trainer's weights into a server's own parameters, and a model that is loaded once for every process.

A version is timed from the trainer's call until the server's GPU has all of it. Without a GPU the models are
smaller.
"""

import statistics
import threading
import time
from functools import cached_property, partial

import torch.multiprocessing

import cump
from benchmarks import architectures, patterns, traffic
from benchmarks.crew import CONTEXT, Crew
from benchmarks.measure import MIB, Figure, Row, check, elapsed, steady_state
from benchmarks.residents import Residents, used_bytes, warm_up

IDLE_SECONDS = 5

# The server opens the trainer's own tensors once, and copies from them at each version.
KEPT_OPEN = "torch, kept open"


def lay_out(tensors, buckets):
    """For each turn of a bucket, whole tensors and their places in it."""
    turns, used = [], len(buckets[0])
    for tensor in tensors:
        if used + tensor.numel() > len(buckets[0]):
            turns.append(([], []))
            used = 0
        turns[-1][0].append(tensor.detach())
        turns[-1][1].append(buckets[len(turns) % 2][used : used + tensor.numel()].view(tensor.shape))
        used += -(-tensor.numel() // 128) * 128
    return turns


def make_server(links, shapes, device):
    links.pop("model", None)
    links["model"] = {
        name: torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device=device))
        for name, shape in shapes.items()
    }


def join(links, contender):
    if contender == "cump":
        links["receiver"] = links["stream"].subscribe()
    elif contender == "by hand":
        links["turns"] = lay_out(links["model"].values(), links["full"].get())
    elif contender == KEPT_OPEN:
        links["opened"] = list(links["model"].values()), list(links["torch"].get().values())


@torch.no_grad()
def receive(links, contender):
    if contender == "cump":
        links["receiver"].load(links["model"])
    elif contender == "torch":
        state = links["torch"].get()
        torch._foreach_copy_([links["model"][name] for name in state], list(state.values()))
    elif contender == KEPT_OPEN:
        torch._foreach_copy_(*links["opened"])
    else:
        for tensors, places in links["turns"]:
            links["full"].get()
            torch._foreach_copy_(tensors, places)
            traffic.synchronize()
            links["empty"].put(None)
    traffic.synchronize()


def verify(links, version):
    patterns.verify(links["model"].values(), version)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def leave(links, *names):
    if receiver := links.pop("receiver", None):
        receiver.close()
    for name in ("turns", "opened", *names):
        links.pop(name, None)
    traffic.release_memory()


class Trainer:
    def __init__(self, crew, shapes, device, bucket_bytes, options, *, shares=False):
        self.crew, self.shapes, self.device, self.options = crew, shapes, device, options
        self.bucket_bytes, self.links, self.shares = bucket_bytes, crew.links, shares
        self.state, self.bits, self.turns, self.version = None, None, None, 0

    def prepare(self):
        if self.state is None:
            self.crew.begin(make_server, self.shapes, self.device)
            self.state = patterns.weights(self.shapes, self.device)
            if self.shares:
                for tensor in self.state.values():
                    check(cump.is_shared(cump.share_(tensor)), True, "a weight is shared")
                traffic.release_memory()
            self.bits = list(map(patterns.bits, self.state.values()))
            self.crew.finish()

    def join(self, contender):
        self.crew.begin(join, contender)
        if contender == "by hand":
            kind = {"dtype": torch.bfloat16, "device": self.device}
            buckets = [torch.empty(self.bucket_bytes // 2, **kind) for _ in range(2)]
            self.links["full"].put(buckets)
            self.turns = lay_out(self.state.values(), buckets)
        elif contender == KEPT_OPEN:
            traffic.synchronize()
            self.links["torch"].put(self.state)
        self.crew.finish()

    def leave(self, *names):
        self.turns = None
        self.crew.call(leave, *names)
        traffic.release_memory()

    def send_by_hand(self):
        for number, (tensors, places) in enumerate(self.turns):
            if number >= 2:
                self.links["empty"].get()
            torch._foreach_copy_(places, tensors)
            traffic.synchronize()
            self.links["full"].put(None)
        for _ in self.turns[:2]:
            self.links["empty"].get()

    def send(self, contender, state):
        self.crew.begin(receive, contender)
        if contender == "cump":
            self.links["stream"].send(state)
        elif contender == "torch":
            self.links["torch"].put(state)
        elif contender == "by hand":
            self.send_by_hand()
        self.crew.finish()

    def next_version(self, contender):
        torch._foreach_add_(self.bits, 1)
        self.version += 1
        traffic.synchronize()
        return elapsed(self.send, contender, self.state)

    def time(self, contender):
        """torch may take seconds a version, so it warms up on a few tensors, and then may run only once."""
        self.prepare()
        self.join(contender)
        self.send(contender, dict(list(self.state.items())[:8]) if contender == "torch" else self.state)
        deadline = time.monotonic() + (0 if self.options.quick else 7 * self.options.seconds)
        runs = [self.next_version(contender)]
        while time.monotonic() < deadline and len(runs) < 100:
            runs.append(self.next_version(contender))
        self.crew.call(verify, self.version)
        self.leave()
        median = 1e3 * statistics.median(runs)
        return Figure(median, {"best": 1e3 * min(runs), "in bare copies": median / self.bare_copy.value})

    def extra_memory(self, contender):
        """The most that is seen during three versions in a row."""
        self.prepare()
        self.crew.call(warm_up, self.device)
        self.leave()
        seen, done = [used_bytes(self.device)], threading.Event()

        def watch():
            while not done.wait(0.002):
                seen.append(used_bytes(self.device))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        self.join(contender)
        for _ in range(3):
            self.next_version(contender)
        ended = time.monotonic()
        done.set()
        watcher.join()
        figure = Figure((max(*seen, used_bytes(self.device)) - seen[0]) / MIB)
        self.crew.call(verify, self.version)
        if contender == "cump" and not self.options.quick:
            time.sleep(max(0, ended + IDLE_SECONDS - time.monotonic()))
            figure.extra[f"{IDLE_SECONDS} s later"] = (used_bytes(self.device) - seen[0]) / MIB
        self.leave()
        return figure

    @cached_property
    def bare_copy(self):
        return self.time_bare_copy()

    def time_bare_copy(self):
        """As many bytes, a bucket at a time, in one process."""
        source = torch.ones(self.bucket_bytes, dtype=torch.uint8, device=self.device)
        copy, nbytes = torch.empty_like(source), patterns.nbytes_of(self.shapes)

        def run(count):
            for left in [*range(nbytes, 0, -len(source))] * count:
                copy[:left].copy_(source[:left])
            check(int(copy[0]), 1, "the copy")

        return Figure(steady_state(run, self.options, least=1) / 1e3)

    def close(self):
        self.state = self.bits = None
        self.leave("model")


def title_of(shapes):
    nbytes = patterns.nbytes_of(shapes) / MIB
    return f"{nbytes / 1024:.1f} GiB" if nbytes >= 1024 else f"{nbytes:.0f} MiB"


def stream_rows(title, cells, *, with_memory):
    """`cells` has the trainer that each contender sends from."""
    ours = cells["cump"]
    contenders = {name: partial(trainer.time, name) for name, trainer in cells.items()}
    yield Row(title, ours.device, contenders | {"floor": ours.time_bare_copy}, unit="ms")
    if with_memory:
        contenders = {name: partial(trainer.extra_memory, name) for name, trainer in cells.items()}
        yield Row(f"{title}, extra memory", ours.device, contenders, unit="MiB")


def rows(options):
    device = options.devices[0]
    if options.quick:
        dense, experts = architectures.llama_shapes(64), architectures.expert_shapes(1, (8, 8))
        bucket_bytes, replicas = MIB, 2
    elif device == "cpu":
        dense, experts = architectures.llama_shapes(8), architectures.expert_shapes(3, (128, 256))
        bucket_bytes, replicas = 16 * MIB, 8
    else:
        dense, experts = architectures.llama_shapes(), architectures.expert_shapes()
        bucket_bytes, replicas = 512 * MIB, 8
    links = {
        "stream": cump.WeightStream(bucket_bytes),
        "torch": torch.multiprocessing.get_context("spawn").Queue(),
        "full": CONTEXT.SimpleQueue(),
        "empty": CONTEXT.SimpleQueue(),
    }
    names = ("cump", "by hand", "torch", KEPT_OPEN)
    with Crew(replicas + 1, links) as crew:
        residents = Residents(crew, replicas, dense, device)
        if device == "cuda" and not options.rows:  # Writing it takes long, and leaves the GPU alone.
            residents.begin_file()
        for shapes in (dense, experts):
            trainer = Trainer(crew, shapes, device, bucket_bytes, options)
            title = f"{title_of(shapes)} in {len(shapes):,} tensors"
            yield from stream_rows(title, dict.fromkeys(names, trainer), with_memory=shapes is dense)
            if shapes is dense:
                sharer = Trainer(crew, shapes, device, bucket_bytes, options, shares=True)
                title = f"{title_of(shapes)} in {len(shapes):,} shared tensors"
                yield from stream_rows(title, {"cump": sharer, KEPT_OPEN: trainer}, with_memory=True)
                sharer.close()
            trainer.close()
        title = title_of(dense)
        contenders = {"cump": residents.memory, "floor": partial(Figure, patterns.nbytes_of(dense) / MIB)}
        yield Row(f"{title} resident in {replicas} replicas", device, contenders, unit="MiB")
        contenders = {"cump": residents.attach, "safetensors": residents.from_safetensors}
        yield Row(f"{title} resident, a new process gets it", device, contenders, "ms", once=True)
