"""Programs written for torch.multiprocessing. Each takes that module or cump's, and returns plain values.

Nothing here imports cump, so a run under torch has none of it.
"""

import importlib
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from tests.support.gpu import stall_stream
from tests.support.processes import PATIENCE, die


def run(library, device, names):
    """Print the result of each named program."""
    mp = importlib.import_module(library)
    results = {}
    for name in names:
        mp.set_start_method(None, force=True)
        results[name] = globals()[name](mp, device)
    print(repr(results))


def settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def start(mp, target, *args):
    process = mp.get_context("spawn").Process(target=target, args=args)
    process.start()
    return process


def finish(process):
    process.join(PATIENCE)
    return process.exitcode


# Sharing


def serve(requests, replies):
    for function, *args in iter(requests.get, None):
        result = function(*args)
        settle()
        del args
        replies.put(result)
        requests.task_done()


def add_one(value):
    value += 1


def write_through_view(base, row, transposed):
    row.fill_(7)
    return base.tolist(), transposed.tolist(), transposed.stride(), row.storage_offset()


def keep(tensor):
    global kept
    kept = tensor


def write_and_read_kept(tail):
    global kept
    tail.fill_(5)
    settle()
    values, kept = kept.tolist(), None
    return values


def reset_model(model):
    with torch.no_grad():
        model[0].weight.fill_(2)
        model[2].running_mean.fill_(3)
    weight = model[1].weight
    return type(weight).__name__, weight.requires_grad, weight is model[0].weight, model.training


def describe(tensors):
    return [
        (str(t.dtype), str(t.layout), t.device.type, t.requires_grad, t.to_dense().tolist()) for t in tensors
    ]


def read_pipe(pipe):
    add_one(pipe.recv())


def read_after(event, tensor):
    event.synchronize()
    return tensor.tolist()


def sharing(mp, device):
    context = mp.get_context("spawn")
    requests, replies = context.JoinableQueue(), context.SimpleQueue()
    server = start(mp, serve, requests, replies)

    def ask(*request):
        settle()
        requests.put(request)
        requests.join()
        return replies.get()

    seen = {}
    tensor, array = torch.zeros(2, device=device), np.zeros(2)
    ask(add_one, tensor)
    ask(add_one, array)
    seen["a tensor"] = tensor.tolist(), tensor.is_shared()
    seen["an array"] = array.tolist()

    base = torch.zeros(2, 2, device=device)
    seen["views"] = ask(write_through_view, base, base[1], base.t()), base.tolist()

    whole = torch.zeros(3, device=device)
    ask(keep, whole)
    seen["views in two messages"] = ask(write_and_read_kept, whole[1:]), whole.tolist()

    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    model.to(device).eval()
    model[1].weight = model[0].weight
    seen["a module"] = ask(reset_model, model), model[1].weight.item(), model[2].running_mean.item()

    kinds = [torch.ones(1, dtype=dtype, device=device) for dtype in (torch.bool, torch.bfloat16, torch.int64)]
    kinds += [torch.ones((), device=device, requires_grad=True), torch.ones(0, 2, device=device)]
    kinds += [torch.ones(1, device=device).expand(2), torch.eye(2).to_sparse()]
    seen["kinds"] = ask(describe, kinds)

    ours, theirs = context.Pipe()
    ours.send(tensor)
    ask(read_pipe, theirs)
    seen["a tensor in a pipe"] = tensor.tolist()

    if device == "cuda":
        event = torch.cuda.Event(interprocess=True)
        stall_stream()
        tensor.fill_(9)
        event.record()
        requests.put((read_after, event, tensor))
        seen["an event"] = replies.get()

    requests.put(None)
    return seen | {"exit code": finish(server)}


def set_gain(value):
    global gain
    gain = value


def amplify(tensor):
    result = gain * tensor
    tensor.zero_()
    settle()
    return result


def use_pool(make_pool, device):
    two = torch.full((), 2.0, device=device)
    inputs = [torch.full((), float(n), device=device) for n in range(3)]
    settle()
    with make_pool(1, initializer=set_gain, initargs=(two,)) as pool:
        seen = {"results": [result.item() for result in pool.map(amplify, inputs)]}
        seen["inputs"] = [tensor.item() for tensor in inputs]
        try:
            list(pool.map(int, ["x"]))
        except ValueError as error:
            seen["error"] = str(error)
    return seen


def pool(mp, device):
    return use_pool(mp.get_context("spawn").Pool, device)


def executor(mp, device):
    context = mp.get_context("spawn")
    return use_pool(lambda *args, **more: ProcessPoolExecutor(*args, mp_context=context, **more), device)


def count_in_arrays(array, tensor, q):
    for _ in range(3):
        array += 1
        tensor += 1
        q.put(array)
        q.put({"view": tensor.numpy()[1:], "dlpack": np.from_dlpack(tensor), "masked": np.ma.array(array)})


def add_one_and_view(value):
    value += 1
    return np.asarray(value)


class InMetres(np.ndarray):
    def __array_finalize__(self, source):
        if source is not None:
            self.unit = source.unit if isinstance(source, InMetres) else "m"


def add_one_to_each(rank, *values):
    for value in values:
        value += 1


def arrays(mp, device):
    """A NumPy array is always copied, wherever it came from and whatever it is a view of."""
    context = mp.get_context("spawn")
    q = context.SimpleQueue()
    seen = {"exit code": finish(start(mp, count_in_arrays, np.zeros(2), torch.zeros(2), q))}
    steps = [] if seen["exit code"] else [(q.get(), *q.get().values()) for _ in range(3)]
    seen["steps"] = [[int(array[0]) for array in step] for step in steps]
    with context.Pool(1) as pool:
        result, tensor = pool.apply(np.zeros, (1,)), torch.zeros(1)
        pool.apply(add_one_and_view, (result,))
        seen["a result as an argument"] = int(result[0])
        views = [pool.apply(add_one_and_view, (tensor,)) for _ in range(3)]
        seen["views as results"] = [int(view[0]) for view in views]
    q = context.Queue()  # These are larger than a pipe.
    q.put(np.zeros(5000))
    received = q.get()
    finish(start(mp, add_one_to_each, 0, received, tensor.numpy()))
    mp.spawn(add_one_to_each, (received, tensor.numpy()))
    with context.Pool(1, add_one_to_each, (0, received, tensor.numpy())) as pool:
        pool.apply(int)
    seen["after children wrote"] = [int(received[0]), int(tensor[0])]
    q.put([received, received[:], np.broadcast_to(received, (2, 5000)), np.zeros((2, 5000), order="F")])
    flags = [array.flags for array in q.get()]
    seen["writable and in Fortran's order"] = [[each.writeable, each.fnc] for each in flags]
    q.put([np.zeros(9000, ">f4"), np.zeros((9000, 4), "f4")[:, :2].T])
    seen["dtypes and strides"] = [[array.dtype.str, *array.strides] for array in q.get()]
    q.put(np.arange(3).view(InMetres))
    seen["a subclass"] = q.get().tolist()
    q.put(torch.from_numpy(received))
    q.get().add_(1)
    seen["behind a tensor that was put"] = int(received[0])
    return seen


# Training


def train_hogwild(rank, model, turn):
    for _ in range(10):
        with turn:  # Lost updates would make each run's result differ.
            model.zero_grad()
            model(torch.full((2,), rank + 1.0, device=model.weight.device)).sum().backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad)
            settle()


def hogwild(mp, device):
    mp.set_start_method("spawn")
    model = torch.nn.Linear(2, 1, device=device)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    model.share_memory()
    settle()
    turn = mp.Lock()
    workers = [mp.Process(target=train_hogwild, args=(rank, model, turn)) for rank in range(2)]
    for worker in workers:
        worker.start()
    return [finish(worker) for worker in workers], model.weight.tolist(), model.bias.tolist()


def assist(device, release, reports):
    reports.put(("helper", torch.ones(1, device=device).device.type))
    release.wait(10 * PATIENCE)


def train_ddp(rank, library, device, ranks, store, is_broken, reports):
    mp = importlib.import_module(library)
    release = mp.Event()
    if rank == 0:
        mp.Process(target=assist, args=(device, release, reports)).start()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    model = torch.nn.Linear(1, 1, bias=False, device=device).requires_grad_(not is_broken)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
    reports.put((f"rank {rank}", model.weight.grad.item()))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    release.set()
    for helper in mp.active_children():
        helper.join()


def spawn_ddp(mp, device, ranks, is_broken):
    reports = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train_ddp, (mp.__name__, device, ranks, f"{folder}/store", is_broken, reports), ranks)
    return dict(reports.get() for _ in range(ranks + 1))


def helper_beside_ddp(mp, device):
    return spawn_ddp(mp, device, 2, is_broken=False)


def helper_beside_broken_ddp(mp, device):
    try:
        return spawn_ddp(mp, device, 1, is_broken=True)
    except mp.ProcessRaisedException as error:
        return "doesn't have any parameter that requires a gradient" in str(error)


def fail(rank, how):
    if rank == 1:
        {"raise": lambda: int("x"), "exit": lambda: sys.exit(3), "signal": die}[how]()


def failing_ranks(mp, device):
    seen = {}
    for how in ("raise", "exit", "signal"):
        context = mp.start_processes(fail, (how,), 2, join=False, start_method="fork")
        try:
            while not context.join():
                pass
        except (
            torch.multiprocessing.ProcessRaisedException,
            torch.multiprocessing.ProcessExitedException,
        ) as error:
            lines = str(error).strip().splitlines()
            seen[how] = (
                isinstance(error, mp.ProcessRaisedException if how == "raise" else mp.ProcessExitedException),
                (lines[0], lines[-1]),
                (error.error_index, (getattr(error, "error_pid", None) or error.pid) == context.pids()[1]),
                (getattr(error, "exit_code", None), getattr(error, "signal_name", None)),
            )
        for path in getattr(context, "error_files", ()):
            if os.path.exists(path):
                os.remove(path)
    return seen


# The forum's other programs


def count(q, device, in_place):
    value = torch.zeros((), device=device)
    for _ in range(10):
        value = value.add_(1) if in_place else value + 1
        settle()
        q.put(value)


def count_both_ways(q, device, counted, release):
    count(q, device, in_place=False)
    count(q, device, in_place=True)
    counted.set()
    release.wait(PATIENCE)


def read(q, number):
    return [q.get().item() for _ in range(number)]


def garbage_values(mp, device):
    context = mp.get_context("spawn")
    q, counted, release = context.SimpleQueue(), context.Event(), context.Event()
    worker = start(mp, count_both_ways, q, device, counted, release)
    counted.wait(PATIENCE)
    values = read(q, 20)
    release.set()
    return values, finish(worker)


def reading_after_the_worker_exits(mp, device):
    q = mp.get_context("spawn").Queue()
    finish(start(mp, count, q, device, False))
    try:
        return read(q, 10)
    except (OSError, RuntimeError):
        return "lost"


def count_on_a_side_stream(q, device, release):
    results = [torch.ones((), device=device).add_(-1) for _ in range(10)]
    settle()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream(2)
        for number, result in enumerate(results, 1):
            q.put(result.add_(number))
    release.wait(PATIENCE)


def side_stream(mp, device):
    q, release = mp.Queue(), mp.Event()
    worker = start(mp, count_on_a_side_stream, q, device, release)
    values = read(q, 10)
    release.set()
    return values, finish(worker)


def predict(device):
    assert torch.nn.Linear(2, 1, device=device)(torch.ones(2, device=device)).isfinite().item()


def cuda_after_fork(mp, device):
    """The start method is the library's default."""
    predict(device)
    process = mp.Process(target=predict, args=(device,))
    process.start()
    return finish(process)


CELL = """
def transcribe(audio):
    audio *= 2
    audio.sum().item()
"""


def notebook(mp, device):
    """As in a notebook, the main module has no file."""
    main = sys.modules["__main__"]
    exec(CELL, vars(main))
    audio = torch.ones(2, device=device)
    settle()
    return finish(start(mp, main.transcribe, audio)), audio.tolist()


def act(weights, reports):
    model = torch.nn.Linear(2, 1)
    for state in iter(weights.get, None):
        model.load_state_dict(state)
        reports.put((state["weight"].device.type, model(torch.ones(2)).item()))
        del state


def cpu_actor(mp, device):
    context = mp.get_context("spawn")
    weights, reports = context.Queue(), context.Queue()
    actor = start(mp, act, weights, reports)
    model, seen = torch.nn.Linear(2, 1, device=device), []
    for version in (1, 2):
        for parameter in model.parameters():
            parameter.data.fill_(version)
        settle()
        weights.put(model.state_dict())
        seen.append(reports.get(timeout=PATIENCE))
    weights.put(None)
    return seen, finish(actor)
