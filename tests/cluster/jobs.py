"""Jobs of several nodes on this machine, forked from one process that has imported torch.

torchrun ends every rank when one dies, and costs an import of torch for each process. These ranks are left to
find out for themselves, and start in milliseconds. A node is a domain, which each rank joins by name.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cump
from tests.support.processes import PATIENCE, Children, is_gone, wait_until

TWO_BY_TWO = "aabb"  # Each rank's node.
WITHOUT_GPU = "-"  # A node that sees none.


def _run_rank(rank, nodes, folder, backend, timeout, function, args):
    import torch
    import torch.distributed as dist

    try:
        torch.set_num_threads(1)
        if nodes[rank] == WITHOUT_GPU:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cump.connect(f"{folder} {nodes[rank]}")
        Path(folder, f"keeper {rank}").write_text(str(cump.stats()["keeper_pid"]))
        store = dist.FileStore(f"{folder}/store", len(nodes))
        store.set(f"arrived {rank}", "")  # A short timeout must not have to cover the ranks' start.
        store.wait([f"arrived {other}" for other in range(len(nodes))])
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=len(nodes), timeout=timedelta(seconds=timeout)
        )
        store.set_timeout(timedelta(seconds=PATIENCE))
        function(Rank(rank, store), *args)
    except Exception:
        Path(folder, f"error {rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise


def _run_job(nodes, *job):
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=_run_rank, args=(i, nodes, folder, *job)) for i in range(len(nodes))]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode == 1 for rank in ranks):  # The others may be waiting for it.
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.01)
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("error *"))]
        return codes, errors, [int(path.read_text()) for path in Path(folder).glob("keeper *")]


def _serve(pipe):
    import torch.distributed  # noqa: F401 (for the ranks)

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    while True:
        pipe.send(_run_job(*pipe.recv()))


@contextlib.contextmanager
def launcher():
    """Yields `run(function, *args)`, which calls `function(rank, *args)` on every rank of a new job."""
    with Children() as children:
        _, pipe = children.converse(_serve)

        def run(function, *args, nodes=TWO_BY_TWO, backend="gloo", timeout=PATIENCE, killed=None):
            pipe.send((nodes, backend, timeout, function, args))
            codes, errors, keepers = pipe.recv()
            assert not errors, "\n".join(errors)
            assert codes == [-signal.SIGKILL if rank == killed else 0 for rank in range(len(nodes))]
            wait_until(lambda: all(map(is_gone, keepers)), "the nodes' keepers to end")

        yield run


class Rank(int):
    """A rank's number, and signals between ranks that work whatever has happened to the process group."""

    def __new__(cls, number, store):
        rank = super().__new__(cls, number)
        rank.store = store
        return rank

    def tell(self, event, value=""):
        self.store.set(event, str(value))

    def hear(self, event):
        return self.store.get(event).decode()

    def gather(self, event, ranks):
        """Wait until all of `ranks` have come this far."""
        self.tell(f"{event} {self}")
        for rank in ranks:
            self.hear(f"{event} {rank}")
