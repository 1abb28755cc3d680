"""Random object graphs, and what can be observed of one after a journey.

This module doesn't import cump, so a process that never has can say what torch alone does.
"""

import collections
import copyreg
import dataclasses
import math
import pickle
import random
import zlib

import numpy as np
import torch

from tests.support.processes import PATIENCE
from tests.support.tensors import KIB, patterned

NUMPY_DTYPES = ["?", "u1", "i2", ">i4", "i8", "f2", "f4", "f8", "c16", "S3", "M8[s]", "i2,f4"]
TORCH_DTYPES = ["bool", "uint8", "int16", "int64", "bfloat16", "float16", "float32", "float64", "complex64"]
# In bytes, on both sides of the sizes at which pickle and cump change their methods.
LARGE = [4 * KIB, 32 * KIB - 64, 32 * KIB, 64 * KIB - 64, 64 * KIB, 64 * KIB + 64, 300 * KIB]
EXACT_TENSORS = (torch.Tensor, torch.nn.Parameter)

Pair = collections.namedtuple("Pair", "left right")


class Record:
    pass


@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    value: object


class Reduced(Record):
    """Its value is an argument of its constructor."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return type(self), (self.value,)


class Registered(Reduced):
    __reduce__ = None


copyreg.pickle(Registered, Reduced.__reduce__)


class Stateful(Record):
    def __getstate__(self):
        return [self.value]

    def __setstate__(self, state):
        (self.value,) = state


class Computed(Record):
    """Pickles a temporary, whose memory and id the next temporary may be given."""

    def __init__(self, copied):
        self.copied = copied

    def __reduce__(self):
        is_tensor = isinstance(self.copied, torch.Tensor)
        return Computed, (self.copied.clone() if is_tensor else self.copied.copy(),)


class Exporter:
    """Pickles its memory as a PickleBuffer, and keeps what it is given for it."""

    def __init__(self, memory):
        self.memory = memory

    def __reduce_ex__(self, protocol):
        buffer = pickle.PickleBuffer(self.memory)
        if protocol < 5:
            buffer = (bytes if buffer.raw().readonly else bytearray)(buffer.raw())
        return Exporter, (buffer,)


class PlainTensor(torch.Tensor):
    pass


class PlainParameter(torch.nn.Parameter):
    pass


class ReducedTensor(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return rebuild_tensor, (self.as_subclass(torch.Tensor), vars(self))


def rebuild_tensor(plain, attributes):
    tensor = plain.as_subclass(ReducedTensor)
    vars(tensor).update(attributes)
    return tensor


class PlainArray(np.ndarray):
    pass


class StatefulArray(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, vars(self))

    def __setstate__(self, state):
        super().__setstate__(state[0])
        vars(self).update(state[1])


class Graph:
    """The same seed gives the same graph, whatever the device.

    With `for_torch`, it has only what torch.multiprocessing can send, and attributes that torch drops.
    """

    def __init__(self, seed, device, for_torch):
        self.random, self.device, self.for_torch = random.Random(seed), device, for_torch
        self.memories = []  # Each tensor, array and bytearray that owns its memory.
        self.tensors, self.arrays = [], []
        self.finished = []  # What can appear again.
        self.unfinished = []  # What can appear inside itself.
        self.root = [self.node(3) for _ in range(self.random.randrange(1, 6))]

    def overwrite(self):
        for memory in self.memories:
            if isinstance(memory, torch.Tensor):
                memory.fill_(1)
            else:
                np.frombuffer(pickle.PickleBuffer(memory).raw(), np.uint8).fill(1)

    def chance(self, probability):
        return self.random.random() < probability

    def node(self, depth):
        if self.finished and self.chance(0.12):
            return self.random.choice(self.finished)
        if self.unfinished and self.chance(0.05):
            return self.random.choice(self.unfinished)
        makers = [self.atom, self.buffer, self.computed, *2 * [self.array], *4 * [self.tensor]]
        if depth:
            makers += [*4 * [self.mutable], *2 * [self.wrapper]]
        self.finished.append(node := self.random.choice(makers)(depth - 1))
        return node

    def atom(self, depth):
        atoms = [None, 0.5, 2**70, "text", np.float32(3), torch.int16, torch.Size([2]), Record, math.sqrt]
        return self.random.choice(atoms)

    def mutable(self, depth):
        node = self.random.choice([list, collections.deque, dict, collections.OrderedDict, Record])()
        self.unfinished.append(node)
        for index in range(self.random.randrange(5)):
            if isinstance(node, list | collections.deque):
                node.append(self.node(depth))
            else:
                (node if isinstance(node, dict) else vars(node))[f"key{index}"] = self.node(depth)
        return self.unfinished.pop()

    def wrapper(self, depth):
        kind = self.random.choice([tuple, Pair, Slotted, Reduced, Registered, Stateful, np.ndarray])
        value = self.node(depth)
        if kind in (tuple, Pair):
            pair = Pair(value, self.node(depth))
            return pair if kind is Pair else tuple(pair)
        if kind is Stateful:
            (node := Stateful()).value = value
        elif kind is np.ndarray:
            (node := np.empty(1, object))[0] = [value]
        else:
            node = kind(value)
        return node

    def computed(self, depth):
        return Computed(self.new_tensor() if self.chance(0.5) else self.new_array())

    def shape(self, itemsize):
        if self.chance(0.25):
            return self.random.choice([(-1,), (2, -1), (-1, 2, 2)]), self.random.choice(
                LARGE
            ) // itemsize // 4 * 4
        shape = [self.random.choice([0, *3 * [1, 2, 3, 4, 7]]) for _ in range(self.random.randrange(5))]
        return tuple(shape), math.prod(shape)

    def view(self, base, steps, broadcast_to):
        for _ in range(self.random.randrange(3)):
            if not base.ndim:
                break
            axis, other = self.random.randrange(base.ndim), self.random.randrange(base.ndim)
            change = self.random.choice(["slice", "slice", "transpose", "transpose", "expand"])
            if change == "slice":
                part = slice(self.random.choice([None, 1]), None, self.random.choice(steps))
                base = base[(*axis * [slice(None)], part)]
            else:
                base = (
                    base.swapaxes(axis, other)
                    if change == "transpose"
                    else broadcast_to(base, (2, *base.shape))
                )
        return base

    def new_array(self):
        dtype = np.dtype(self.random.choice(NUMPY_DTYPES))
        shape, count = self.shape(dtype.itemsize)
        data = np.frombuffer(self.random.randbytes(count * dtype.itemsize), np.uint8)
        self.memories.append(memory := data % (2 if dtype.kind == "b" else 64))
        self.arrays.append(memory.view(dtype).reshape(shape, order=self.random.choice("CF")))
        return self.arrays[-1]

    def array(self, depth):
        base = self.random.choice(self.arrays) if self.arrays and self.chance(0.3) else self.new_array()
        array = self.view(base, [1, 2, -1], np.broadcast_to)
        kind = self.random.choice([*5 * [np.ndarray], PlainArray, StatefulArray, np.ma.MaskedArray])
        array = array.view(kind)
        if kind is StatefulArray:
            array.extra = self.node(0)
        if self.chance(0.1):
            array.flags.writeable = False
        return array

    def buffer(self, depth):
        size = self.random.choice([0, 4, 96, *LARGE])
        self.memories.append(memory := bytearray(self.random.randbytes(size)))
        layout = self.random.choice(["bytearray", "bytes", "C", "F", "F"])
        if layout == "F" and self.for_torch and pickle.DEFAULT_PROTOCOL >= 5:
            layout = "C"  # The standard library's pickler then fails on a large buffer in that order.
        if layout == "bytes":
            memory = bytes(memory)
        elif layout != "bytearray":
            memory = np.frombuffer(memory, np.uint8).reshape((2, size // 2), order=layout)
            memory.flags.writeable = self.chance(0.7)
        wrap = self.random.choice([Exporter, Exporter, None, None if self.for_torch else pickle.PickleBuffer])
        return wrap(memory) if wrap else memory

    def new_tensor(self):
        dtype = getattr(torch, self.random.choice(TORCH_DTYPES))
        shape, count = self.shape(dtype.itemsize)
        device = self.random.choice([self.device, self.device, "cpu"])
        values = patterned((count,), dtype, "cpu", self.random.getrandbits(32)).view(shape)
        self.memories.append(tensor := values.to(device, copy=True))
        self.tensors.append(tensor)
        return tensor

    def tensor(self, depth):
        plain = self.random.choice(self.tensors) if self.tensors and self.chance(0.45) else self.new_tensor()
        if self.chance(0.5):
            plain = self.view(plain, [1, 1, 2, 3], torch.broadcast_to)
            self.tensors.append(plain)
        if plain.is_complex() and self.chance(0.5) and not self.for_torch:  # torch loses a lazy conjugation.
            plain = plain.conj()
        kind = self.random.choice(
            [*3 * EXACT_TENSORS, torch.Tensor, PlainTensor, PlainParameter, ReducedTensor]
        )
        requires_grad = self.chance(0.3) and plain.is_floating_point() and kind is not ReducedTensor
        if issubclass(kind, torch.nn.Parameter):
            tensor = kind(plain.detach(), requires_grad)
        elif kind is torch.Tensor:
            tensor = plain.detach().requires_grad_(requires_grad)
        else:
            tensor = torch.Tensor._make_subclass(kind, plain.detach(), requires_grad)
        if self.chance(0.2):
            tensor.note = {"size": list(tensor.shape)}
        if self.chance(0.15):
            is_dropped = self.for_torch and kind in EXACT_TENSORS
            tensor.extra = self.random.choice([lambda: 0, [torch.ones(2)]]) if is_dropped else self.node(0)
        return tensor


def children_of(node):
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list | tuple | collections.deque):
        return list(enumerate(node))
    if isinstance(node, Slotted):
        return [("value", node.value)]
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return list(enumerate(node))
    if isinstance(node, Record | StatefulArray | torch.Tensor):
        return sorted(vars(node).items())
    return []


def align(got, sent, for_torch):
    """Walk both graphs together. Yields each path, the two nodes, and the path that `got` first had.

    With `for_torch`, it passes over the attributes that torch drops.
    """
    pending, first_paths = [("root", got, sent)], {}
    while pending:
        path, got, sent = pending.pop()
        is_immutable = isinstance(got, str | bytes | int | float | tuple | np.generic) or got is None
        first_path = path if is_immutable else first_paths.setdefault(id(got), path)
        yield path, got, sent, first_path
        if first_path == path and not (for_torch and type(sent) in EXACT_TENSORS):
            sent_children = dict(children_of(sent))
            for key, child in children_of(got):
                pending.append((f"{path}/{key}", child, sent_children[key]))


def contents(node):
    """Its values, as plain data."""
    if isinstance(node, torch.Tensor):
        plain = node.detach().as_subclass(torch.Tensor).cpu().resolve_conj()
        dense = torch.empty(plain.numel(), dtype=plain.dtype)
        dense.view(plain.shape).copy_(plain)
        return dense.view(torch.uint8).numpy().tobytes()
    if isinstance(node, np.ndarray):
        plain = np.asarray(node)
        return None if node.dtype.hasobject else plain.astype(plain.dtype.newbyteorder("=")).tobytes()
    if isinstance(node, Exporter):
        return contents(node.memory)
    if isinstance(node, bytes | bytearray):
        return bytes(node)
    is_container = isinstance(node, Record | Slotted | dict | list | tuple | collections.deque)
    return None if is_container else repr(node)


def checksum(node):
    values = contents(node)
    return (len(values), zlib.crc32(values)) if isinstance(values, bytes) else values


def is_dense(tensor):
    """Whether its elements fill one stretch of memory, in any order of its axes."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).is_contiguous()


def steps_of(strides, shape):
    """The strides that matter: an axis of one element has none, and nor has anything that is empty."""
    return [stride for stride, size in zip(strides, shape, strict=True) if size > 1 and 0 not in shape]


def tensor_facts(got, sent, for_torch):
    facts = {"dtype": str(got.dtype), "shape": tuple(got.shape), "requires_grad": got.requires_grad}
    facts["keeps its device"] = got.device == sent.device
    if isinstance(got, torch.nn.Parameter):
        facts["type"] = "Parameter"  # torch forgets a subclass of it, and cump doesn't.
    if for_torch or is_dense(sent):  # A snapshot leaves out the gaps.
        facts["strides"] = steps_of(got.stride(), got.shape)
    if for_torch and got.numel():
        facts["window"] = got.storage_offset(), got.untyped_storage().nbytes()
    return facts


def array_facts(got, sent, for_torch):
    facts = {"dtype": str(got.dtype.newbyteorder("=")), "shape": got.shape}
    if for_torch:
        facts["byte order"] = got.dtype.byteorder
    if for_torch or sent.flags.forc:
        facts["strides"] = steps_of(got.strides, got.shape)
    if for_torch or sent.flags.writeable:  # Whether pickle keeps an array read-only depends on its layout.
        facts["writeable"] = got.flags.writeable
    return facts


def observe(graph, got):
    """All that must not depend on how `graph.root` became `got`, by path. Overwrites the graph's memory."""
    observed, storages = {}, {}
    nodes = list(align(got, graph.root, graph.for_torch))
    for path, node, sent, first_path in nodes:
        facts = observed[path] = {"type": type(node).__name__, "is": first_path, "values": checksum(node)}
        if isinstance(node, torch.Tensor):
            facts |= tensor_facts(node, sent, graph.for_torch)
            if graph.for_torch and node.numel():
                facts["storage"] = storages.setdefault(node.untyped_storage()._cdata, path)
        elif isinstance(node, np.ndarray):
            facts |= array_facts(node, sent, graph.for_torch)
        elif isinstance(node, Exporter):
            facts["memory"] = type(node.memory).__name__
    graph.overwrite()
    for path, node, _, _ in nodes:
        observed[path]["values once the sender has overwritten its own"] = checksum(node)
    return observed


def observe_torch(pipe, seeds):
    """A child that reports what torch.multiprocessing makes of each seed's graph."""
    queue = torch.multiprocessing.get_context("spawn").Queue()
    observed = {}
    for seed in seeds:
        queue.put((graph := Graph(seed, "cpu", for_torch=True)).root)
        observed[seed] = observe(graph, queue.get(timeout=PATIENCE))
    pipe.send(observed)
