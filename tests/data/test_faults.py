"""Samples that raise, workers that die or hang, and programs that stop part-way."""

import concurrent.futures
import ctypes
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import connection
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import cump
from cump._process import lifeline
from cump.data import DataLoader, _epochs
from tests.data.datasets import Drawn, Numbers, Troubled, TroubledStream, hang_deafly, indices_of
from tests.support.leaks import child_processes
from tests.support.processes import PATIENCE, die, fresh_environment, is_gone, sleep_forever, wait_until
from tests.support.usage import Usage
from tests.transport.common import in_thread

EVERY_SAMPLE = list(range(24))
WITHOUT_THE_THIRD_BATCH = [*range(8), *range(12, 24)]


def loader_of(dataset, **options):
    defaults = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": "fork"}
    return DataLoader(dataset, **defaults | options)


class Corrupt(Exception):
    def __init__(self, path, offset):
        super().__init__(f"{path} is corrupt at {offset}")
        self.offset = offset


def read_a_bad_file():
    raise Corrupt("cat.jpg", 7)


def test_a_samples_error_has_its_type_traceback_and_indices_and_the_epoch_can_go_on():
    batches = iter(loader_of(Troubled(read_a_bad_file), retries=1))
    before = indices_of(itertools.islice(batches, 2))
    with pytest.raises(Corrupt) as caught:
        next(batches)
    assert (str(caught.value), caught.value.offset) == ("cat.jpg is corrupt at 7", 7)
    shown = "".join(traceback.format_exception(caught.value))
    assert "in read_a_bad_file" in shown
    assert "worker 0, while it loaded the indices [8, 9, 10, 11]" in shown
    assert before + indices_of(batches) == WITHOUT_THE_THIRD_BATCH


def stop():
    raise StopIteration


@pytest.mark.parametrize(
    ("dataset", "options", "kind", "text"),
    [
        (TroubledStream(read_a_bad_file), {}, Corrupt, "cat.jpg"),
        (Numbers(), {"worker_init_fn": lambda _: read_a_bad_file()}, Corrupt, "cat.jpg"),
        (Numbers(), {"collate_fn": lambda _: read_a_bad_file()}, Corrupt, "cat.jpg"),
        (Numbers(), {"collate_fn": lambda _: threading.Lock()}, TypeError, "pickle"),
        ([torch.ones(1 << 16), torch.ones(2)], {}, RuntimeError, "equal size"),
        (Troubled(stop), {}, RuntimeError, "StopIteration"),
        (Numbers(), {"prefetch_factor": 0}, ValueError, "prefetch_factor"),
        (Numbers(), {"retries": -1}, ValueError, "retries"),
        (Numbers(), {"device": "gpu"}, ValueError, "unknown device"),
        (Numbers(), {"device": "cuda:63"}, cump.DeviceError, "cuda:63"),
        (Numbers(), {"multiprocessing_context": "thread"}, ValueError, "start method"),
    ],
)
def test_other_errors_name_their_cause(dataset, options, kind, text):
    with pytest.raises(kind, match=text):
        list(loader_of(dataset, **options))


def crash():
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # pytest's handler would print a stack.
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("what", "text", "exitcode"),
    [
        (die, "SIGKILL.*out-of-memory", -9),
        (crash, "SIGSEGV.*bad memory access", -11),
        (lambda: sys.exit(3), "exited with code 3", 3),
    ],
)
def test_a_death_gives_the_batch_the_signal_and_the_likely_cause(what, text, exitcode):
    with pytest.raises(cump.WorkerDied, match=rf"(?s)\[8, 9, 10, 11\].*{text}.*retries=1") as caught:
        list(loader_of(Troubled(what)))
    assert caught.value.exitcode == exitcode


class SlowThenFatal(Troubled):
    def __getitem__(self, index):
        return super().__getitem__(index) if index else sleep_forever()


def test_a_death_is_reported_with_its_own_batch_while_an_earlier_one_is_still_loading():
    with pytest.raises(cump.WorkerDied, match=r"\[4, 5, 6, 7\].*SIGKILL"):
        list(loader_of(SlowThenFatal(die, 5)))


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(("what", "timeout"), [(die, 0), (hang_deafly, 1)])
def test_with_retries_each_sample_comes_exactly_once(what, timeout, in_order, tmp_path):
    dataset = Troubled(what, folder=tmp_path, times=1 if timeout else 2)
    seen = indices_of(loader_of(dataset, retries=2, timeout=timeout, in_order=in_order))
    assert (seen if in_order else sorted(seen)) == EVERY_SAMPLE
    assert len(os.listdir(tmp_path)) == dataset.times + 1


def test_a_batch_that_kills_every_worker_raises_once_its_retries_are_spent(tmp_path):
    batches = iter(loader_of(Troubled(die, folder=tmp_path, times=99), retries=2))
    before = indices_of(itertools.islice(batches, 2))
    with pytest.raises(cump.WorkerDied, match=r"\[8, 9, 10, 11\]"):
        next(batches)
    assert before + indices_of(batches) == WITHOUT_THE_THIRD_BATCH
    assert len(os.listdir(tmp_path)) == 3


def test_a_replacement_that_starts_as_the_epoch_ends_is_ended_too(tmp_path, monkeypatch):
    class Slow(list):
        """Holds the supervisor up from its request until the loader has ended."""

        def append(self, request):
            super().append(request)
            starter.asked.command(cump._core.SET)
            wait_until(lambda: starter.crew().pool.has_ended)

    def start(self, *args, **options):
        nonlocal starter
        starter = self
        original(self, *args, **options)
        self._requests = Slow()

    starter, original = None, _epochs.Starter.__init__
    monkeypatch.setattr(_epochs.Starter, "__init__", start)
    assert indices_of(loader_of(Troubled(die, folder=tmp_path, times=1), retries=1)) == EVERY_SAMPLE
    assert starter.starts == 3
    assert not child_processes()


class OneBuffer:
    def __init__(self, kind):
        self.kind = kind

    def __iter__(self):
        batch = self.kind([0] * 4)
        for first in range(0, 24, 4):
            batch[:] = self.kind(range(first, first + 4))
            yield batch


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_retry_loads_the_indices_that_the_sampler_gave_at_the_time(kind, tmp_path):
    loader = loader_of(Troubled(die, 1, tmp_path), batch_size=1, batch_sampler=OneBuffer(kind), retries=1)
    assert indices_of(loader) == EVERY_SAMPLE


class Locked(Troubled):
    lock = threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


def test_a_replacement_inherits_no_lock_that_the_training_step_holds(tmp_path):
    def restarts():
        return sum(pool["restarts"] for pool in cump.stats()["pools"])

    batches = iter(loader_of(Locked(die, 17, tmp_path), retries=1))
    seen = [next(batches)]
    with Locked.lock:
        wait_until(restarts, "a worker to die")
        time.sleep(0.2)  # Long enough for a fork that was not put off.
    assert indices_of([*seen, *batches]) == EVERY_SAMPLE


def test_a_loader_ends_while_a_replacement_is_wanted(tmp_path):
    batches = iter(loader_of(Troubled(die, 5, tmp_path), retries=1))
    wait_until(lambda: any(pool["restarts"] for pool in cump.stats()["pools"]), "a worker to die")
    del batches
    assert not multiprocessing.active_children()


class DrawnAndFatal(Troubled):
    def __getitem__(self, index):
        super().__getitem__(index)
        return Drawn()[index][1]


def test_a_replacement_does_not_repeat_the_draws_of_the_worker_before_it(tmp_path):
    batches = list(loader_of(DrawnAndFatal(die, folder=tmp_path), retries=1))
    for source in ("random", "numpy", "torch"):
        values = torch.cat([batch[source].flatten() for batch in batches]).tolist()
        assert len(set(values)) == len(values)


def test_an_iterable_dataset_says_that_it_cannot_be_resumed():
    with pytest.raises(cump.WorkerDied, match=r"(?s)SIGKILL.*no exact state to resume"):
        list(loader_of(TroubledStream(die), retries=1))


def test_persistent_workers_start_again_after_a_death_has_ended_an_epoch(tmp_path):
    loader = loader_of(Troubled(die, folder=tmp_path), persistent_workers=True)
    with pytest.raises(cump.WorkerDied):
        list(loader)
    assert indices_of(loader) == EVERY_SAMPLE


def test_a_death_between_epochs_is_raised_once_and_the_new_workers_repeat_no_draws():
    loader = loader_of(Drawn(), persistent_workers=True)
    first = [batch[1]["random"].tolist() for batch in loader]
    (worker, _) = multiprocessing.active_children()
    worker.kill()
    wait_until(lambda: not multiprocessing.active_children(), "the workers to end")
    with pytest.raises(cump.WorkerDied, match=r"between epochs.*SIGKILL"):
        iter(loader)
    assert all(batch[1]["random"].tolist() not in first for batch in loader)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Troubled(hang_deafly, 0), {}),
        (Troubled(sleep_forever, 0), {"in_order": False}),
        (Numbers(), {"worker_init_fn": lambda _: sleep_forever(), "retries": 1}),
    ],
)
def test_a_worker_that_hangs_times_out_and_is_ended(dataset, options, monkeypatch):
    monkeypatch.setattr(_epochs, "TIME_TO_LEAVE", 0.5)
    monkeypatch.setattr(_epochs, "_TIME_TO_START", 0)
    with pytest.raises(RuntimeError, match="DataLoader timed out"):
        list(loader_of(dataset, timeout=0.1, **options))


class DiesWhenTold(Numbers):
    def __init__(self, folder):
        super().__init__(3)
        self.folder = folder

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        if index == 1:
            wait_until((self.folder / "die").exists)
            die()
        return sleep_forever() if index else super().__getitem__(index)


def test_a_loader_that_is_ending_stops_waiting_for_its_batches_once_a_worker_dies(tmp_path, monkeypatch):
    monkeypatch.setattr(_epochs, "TIME_TO_LEAVE", 3600)
    batches = iter(loader_of(DiesWhenTold(tmp_path), batch_size=1, retries=1))
    next(batches)
    wait_until(lambda: len(os.listdir(tmp_path)) == 3)
    orders = batches._orders
    in_thread(lambda: wait_until(lambda: not orders) and (tmp_path / "die").touch())
    in_thread(batches.close).result(PATIENCE)


def torchs_files():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/torch" in line]


@pytest.mark.parametrize(
    "collate", [torch.utils.data.default_collate, lambda batch: torch.stack(batch[0][:1])]
)
def test_nothing_passes_through_dev_shm(collate):
    before = torchs_files()  # Another test may have left one.
    for batch, files in list(loader_of(Numbers(), collate_fn=lambda batch: (collate(batch), torchs_files()))):
        assert batch[0].numel()
        assert set(files + torchs_files()) <= set(before)


def test_a_window_on_a_shared_dataset_is_a_snapshot():
    table = cump.share_(torch.zeros(8, 1 << 10))
    for (row,) in loader_of(torch.utils.data.TensorDataset(table), batch_size=None):
        assert row.untyped_storage().nbytes() == row.nbytes
        row += 1
    assert not table.any()


class Marked(Numbers):
    def __getitem__(self, index):
        tensor = torch.ones(2)
        tensor.lock = threading.Lock()
        return tensor, np.broadcast_to(np.ones(1), 1 << 16), np.frombuffer(bytes(1 << 20), np.uint8)


def test_as_under_torch_arrays_are_writable_and_a_tensors_unpicklable_attribute_is_dropped():
    for ((tensor, expanded, large),) in loader_of(Marked(2), batch_size=1, collate_fn=list):
        expanded[0] = large[0] = 5
        assert (tensor.tolist(), expanded[:2].tolist(), large[:2].tolist()) == ([1, 1], [5, 1], [5, 0])
        assert not large.flags.owndata  # The loop did not have to copy it.


class SlowSecondWorker(Numbers):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __getitem__(self, index):
        if index % 2:
            time.sleep(0.02)
            Path(self.folder, str(len(os.listdir(self.folder)))).touch()
        return super().__getitem__(index)


def test_early_breaks_leave_persistent_workers_no_growing_backlog(tmp_path):
    loader = loader_of(SlowSecondWorker(tmp_path), batch_size=1, persistent_workers=True)
    for epoch in range(5):
        assert indices_of([next(iter(loader))]) == [0]
        assert len(os.listdir(tmp_path)) >= 2 * epoch


def test_batches_outlive_their_loader_and_memory_stays_within_the_prefetch():
    usage, nbytes = Usage(), 4 * 4 * (1 << 16)
    for _ in loader_of(Numbers(400, 1 << 16)):
        assert usage.used("cpu") <= 8 * nbytes  # Four on order, two in hand, and two being released.
    assert indices_of(list(loader_of(Numbers()))) == EVERY_SAMPLE


def test_loaders_run_side_by_side_and_outlive_the_threads_that_began_them():
    loaders = [loader_of(Numbers(), persistent_workers=True, num_workers=1) for _ in range(3)]
    starting = threading.Lock()  # Some versions of filelock refuse two forks at once.

    def read(loader):
        with starting:
            batches = iter(loader)
        return indices_of(batches)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(read, loaders)) == [EVERY_SAMPLE] * 3
    assert indices_of(itertools.chain(*zip(*loaders, strict=True))) == [
        index for first in range(0, 24, 4) for index in [*range(first, first + 4)] * 3
    ]


@pytest.mark.skipif(not lifeline.has_pidfd(), reason="needs pidfds")
def test_a_forked_workers_end_is_seen_though_another_process_has_its_pipe():
    """As when another thread forks while the worker is being started."""
    held, release = os.pipe()

    def fork_a_bystander(_):
        if os.fork() == 0:
            os.close(release)
            os.read(held, 1)
            os._exit(0)

    batches = iter(
        loader_of(Numbers(), num_workers=1, persistent_workers=True, worker_init_fn=fork_a_bystander)
    )
    try:
        next(batches)
        (worker,) = batches._workers
        with open(os.dup(worker.sentinel)) as sentinel:
            os.kill(worker.pid, signal.SIGKILL)
            assert connection.wait([sentinel], PATIENCE)
    finally:
        os.close(release)
        os.close(held)


INTERRUPTED = """
import sys
import cump.multiprocessing as mp
from tests.data.test_faults import *

go = mp.Event()
batches = iter(loader_of(Troubled(go.wait, 0), persistent_workers=True))
try:
    print(flush=True)
    next(batches)
except KeyboardInterrupt:
    go.set()
print(indices_of(batches) == EVERY_SAMPLE, flush=True)
sleep_forever()
"""


def test_ctrl_c_loses_no_batch_and_workers_end_with_a_trainer_that_is_killed():
    environment = fresh_environment({"PYTHONWARNINGS": "ignore"})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED], env=environment, start_new_session=True, **pipes
    ) as trainer:
        try:
            trainer.stdout.readline()
            os.killpg(trainer.pid, signal.SIGINT)
            assert trainer.stdout.readline() == "True\n"
            children = psutil.Process(trainer.pid).children()
        finally:
            trainer.kill()
        assert len(children) >= 2
        wait_until(lambda: all(is_gone(child.pid) for child in children), "the workers' end")
        assert trainer.communicate(timeout=PATIENCE)[1] == ""


class DiesAndThenRaises:
    def __init__(self, mark):
        self.mark = mark

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 2 and not self.mark.exists():
            self.mark.touch()
            die()
        if index == 2 and not self.mark.read_text():
            self.mark.write_text("raised")
            raise OSError("unreadable")
        return torch.randint(1 << 60, ()).item()


def test_a_replacement_whose_first_batch_raises_repeats_no_draw_in_the_next_epoch(tmp_path):
    options = {"batch_size": None, "num_workers": 1, "retries": 1, "persistent_workers": True}
    loader = loader_of(DiesAndThenRaises(tmp_path / "mark"), **options)
    batches = iter(loader)
    draws = [next(batches), next(batches)]
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    draws += [*(next(batches) for _ in range(3)), *loader]
    assert len(set(draws)) == 11
