"""The same programs under both imports. One interpreter runs several, since importing torch is slow."""

import ast
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import run_python

pytest.importorskip("torch")

pytestmark = pytest.mark.timeout(300)

ONE_TO_TEN = list(range(1, 11))


def run(library, device, programs):
    source = f"from tests.dropin.programs import run; run({library!r}, {device!r}, {list(programs)!r})"
    result = run_python("-c", source, timeout=280)
    return ast.literal_eval(result.stdout.splitlines()[-1]), result.stderr


def compare(device, same, *, torch_gives=None, cump_gives=None):
    """Both libraries give `same`, and each gives its own results besides."""
    expected = {
        "torch.multiprocessing": same | (torch_gives or {}),
        "cump.multiprocessing": same | (cump_gives or {}),
    }
    with ThreadPoolExecutor() as threads:
        runs = {library: threads.submit(run, library, device, expected[library]) for library in expected}
    for library, future in runs.items():
        results, errors = future.result()
        assert results == expected[library], f"under {library}\n{errors}"
    assert "Traceback" not in runs["cump.multiprocessing"].result()[1]


def test_queues_pools_and_executors_share_tensors_views_and_modules_alike(device):
    def dense(dtype, values, requires_grad=False):
        return f"torch.{dtype}", "torch.strided", device, requires_grad, values

    written = [[0, 0], [7, 7]]
    seen = {
        "a tensor": ([1, 1], True),
        "an array": [0, 0],
        "views": ((written, [[0, 7], [0, 7]], (1, 2), 2), written),
        "views in two messages": ([0, 5, 5], [0, 5, 5]),
        "a module": (("Parameter", True, True, False), 2, 3),
        "kinds": [
            dense("bool", [True]),
            dense("bfloat16", [1]),
            dense("int64", [1]),
            dense("float32", 1, requires_grad=True),
            dense("float32", []),
            dense("float32", [1, 1]),
            ("torch.float32", "torch.sparse_coo", "cpu", False, [[1, 0], [0, 1]]),
        ],
        "a tensor in a pipe": [2, 2],
        "exit code": 0,
    }
    seen |= {"an event": [9, 9]} if device == "cuda" else {}
    tasks = {
        "results": [0, 2, 4],
        "inputs": [0, 0, 0],
        "error": "invalid literal for int() with base 10: 'x'",
    }
    compare(device, {"sharing": seen, "pool": tasks, "executor": tasks})


def test_numpy_arrays_are_copied_even_if_they_were_received_or_view_a_shared_tensor():
    seen = {
        "exit code": 0,
        "steps": [[1] * 4, [2] * 4, [3] * 4],
        "a result as an argument": 0,
        "views as results": [1, 2, 3],
        "after children wrote": [0, 3],
        "writable and in Fortran's order": [[True, False]] * 3 + [[True, True]],
        "dtypes and strides": [["<f4" if pickle.DEFAULT_PROTOCOL < 5 else ">f4", 4], ["<f4", 36000, 4]],
        "a subclass": [0, 1, 2],
        "behind a tensor that was put": 0,
    }
    compare("cpu", {"arrays": seen})


def test_hogwild_and_ddp_train_to_the_same_values(device):
    compare(
        device,
        {
            "hogwild": ([0, 0], [[-30, -30]], [-20]),
            "helper_beside_ddp": {"helper": device, "rank 0": 1.5, "rank 1": 1.5},
        },
        # Under torch this one never ends.
        cump_gives={"helper_beside_broken_ddp": True},
    )


def test_failing_ranks_raise_torchs_exceptions_with_its_words_and_attributes():
    raised = (
        "-- Process 1 terminated with the following error:",
        "ValueError: invalid literal for int() with base 10: 'x'",
    )
    seen = {
        "raise": (True, raised, (1, True), (None, None)),
        "exit": (True, ("process 1 terminated with exit code 3",) * 2, (1, True), (3, None)),
        "signal": (True, ("process 1 terminated with signal SIGKILL",) * 2, (1, True), (-9, "SIGKILL")),
    }
    compare("cpu", {"failing_ranks": seen})


def test_the_forums_queues_give_torchs_values_and_lose_none(device):
    compare(
        device,
        {"garbage_values": (ONE_TO_TEN + [10] * 10, 0), "cpu_actor": ([(device, 3), (device, 6)], 0)},
        torch_gives={"reading_after_the_worker_exits": "lost"},
        cump_gives={"reading_after_the_worker_exits": ONE_TO_TEN}
        | ({"side_stream": (ONE_TO_TEN, 0)} if device == "cuda" else {}),
    )


def test_the_forums_processes_start_where_torchs_cannot(device):
    forks_after_cuda = device == "cuda" and sys.version_info < (3, 14)
    compare(
        device,
        {},
        torch_gives={"cuda_after_fork": int(forks_after_cuda), "notebook": (1, [1, 1])},
        cump_gives={"cuda_after_fork": 0, "notebook": (0, [2, 2])},
    )
