"""Two real torchrun agents, as two nodes on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.processes import ROOT, fresh_environment, is_gone, wait_until
from tests.support.tensors import MIB, device_of, filled, value_of

pytestmark = pytest.mark.usefixtures("torch")

# torchrun's store would listen on every interface. It joins one that its process already has on that port.
FIRST_AGENT = """
import torch.distributed.run
store = torch.distributed.TCPStore(
    "127.0.0.1", {port}, None, True, wait_for_workers=False, multi_tenant=True, master_listen_fd={fd},
    use_libuv=False,  # In torch 2.4, libuv's store takes no descriptor.
)
torch.distributed.run.main()
"""


def kill_tree(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def torchrun(ranks_per_node, *argv):
    """Run a job on two nodes, and return what it printed."""
    env = fresh_environment({"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "USE_LIBUV": "0"})
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        port, fd = listener.getsockname()[1], listener.fileno()
        options = ["--nnodes=2", f"--nproc-per-node={ranks_per_node}", f"--log-dir={folder}"]
        options += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        programs = [["-c", FIRST_AGENT.format(port=port, fd=fd)], ["-m", "torch.distributed.run"]]
        with open(f"{folder}/output", "a+") as output:
            agents = [
                subprocess.Popen(
                    [sys.executable, *program, *options, f"--node-rank={node}", *map(str, argv)],
                    env=env,
                    stdout=output,
                    stderr=output,
                    pass_fds=[] if node else [fd],
                )
                for node, program in enumerate(programs)
            ]

            def is_over():
                codes = [agent.poll() for agent in agents]
                return any(codes) or codes == [0, 0]

            with contextlib.suppress(AssertionError):
                wait_until(is_over, timeout=100)
            codes = [agent.poll() for agent in agents]
            for agent in agents:
                if agent.returncode is None:
                    kill_tree(agent)
                agent.wait()
            output.seek(0)
            printed = output.read()
    assert codes == [0, 0], printed
    return printed


def run_rank(device):
    import torch.distributed as dist

    import cump.distributed

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    neighbours = cump.Queue(name="from the odd rank")
    with cump.distributed.Broadcast(src=1) as broadcast, broadcast.subscribe() as subscription:
        dist.barrier()
        for number in range(5):
            if rank == 1:
                broadcast.put({"weights": filled(number, device, 4 * MIB)})
            weights = subscription.get()["weights"]
            assert (value_of(weights), device_of(weights)) == (number, device)
    if rank % 2:
        neighbours.put(filled(rank, device))
    else:
        assert value_of(neighbours.get()) == rank + 1
    os.write(1, f"rank {rank} has keeper {cump.stats()['keeper_pid']}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


def test_each_agents_ranks_are_one_node_and_a_broadcast_reaches_both(device):
    printed = torchrun(2, "-m", __name__, device)
    first, second, third, fourth = (
        int(pid) for _, pid in sorted(re.findall(r"(\d) has keeper (\d+)", printed))
    )
    assert first == second != third == fourth
    wait_until(lambda: is_gone(first) and is_gone(third), "the keepers to end")


def test_the_example_validates_the_last_weights_beside_every_rank(device):
    printed = torchrun(1, ROOT / "examples/torchrun_helpers.py", "--device", device, "--backend", "gloo")
    results = sorted(re.findall(rf"rank (\d): validation loss ([\d.]+) at step 100, on {device}", printed))
    assert [rank for rank, _ in results] == ["0", "1"], printed
    assert all(float(loss) < 1e-4 for _, loss in results)


if __name__ == "__main__":
    run_rank(sys.argv[1])
