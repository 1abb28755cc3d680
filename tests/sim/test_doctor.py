"""`doctor --pairs` passes on a sound machine, and names the pair and the path on any other."""

import contextlib
import io
import json
import os
import threading

import pytest

from tests.sim.machine import simulated

PAIRS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def doctor(*options):
    from cump import _cli

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return _cli.main(["doctor", "--pairs", *options]), printed.getvalue()


def failures(faulty, paths, **options):
    from cump._cli import pairs, transfer

    pairs.PATHS = paths
    results = pairs.check(transfer.driver()["gpus"], faulty, **options)
    return {(r["source"], r["target"]): r["detail"] for r in results if r["status"] != "ok"}


@pytest.mark.usefixtures("no_cuda_in_torch")
@pytest.mark.parametrize("platform", ["peers", ""], ids=["peers", "no peers"])
@simulated(timeout=110)
def test_every_path_passes_between_every_two_gpus(platform):
    os.environ["SIM_PLATFORM"] = platform
    from cump._cli import pairs

    code, printed = doctor("--json")
    results = json.loads(printed)["pairs"]
    assert not (failed := [r for r in results if r["status"] == "failed"]), "\n".join(map(str, failed))
    statuses = {(r["source"], r["target"], r["path"]): r["status"] for r in results}
    expected = dict.fromkeys(pairs.PATHS, "ok") | {"WeightStream": "skipped"}
    assert statuses == {(*pair, path): status for pair in PAIRS for path, status in expected.items()}
    assert code == 0


@pytest.mark.usefixtures("no_cuda_in_torch")
@simulated(timeout=110, SIM_PLATFORM="corrupts-copies-to-1")
def test_a_corrupted_copy_is_named_by_its_pair_and_path():
    from cump._cli import pairs

    pairs.PATHS = ["get(device=)"]
    code, printed = doctor()
    assert code == 1
    assert "cuda:0 -> cuda:1 by get(device=) failed: a prompt read had wrong values: 1 of" in printed
    assert "cuda:1 -> cuda:0 by" not in printed
    assert "A transfer failed." in printed


@pytest.mark.parametrize("fence", ["context", "stream"])
@simulated(CUDA_VISIBLE_DEVICES="0")
def test_a_late_read_fails_only_where_no_fence_covers_it(fence):
    from cump._cli import gpus

    class Hidden(gpus.CuPy):
        """It reads on a stream that is never current, which only the context fence covers."""

        def on(self, gpu):
            self.module.cuda.Device(gpu).use()
            return contextlib.nullcontext()

        def stall(self, gpu, seconds):
            super().stall(gpu, 2)  # Enough on a busy machine.

    os.environ["CUMP_RELEASE_FENCE"] = fence
    details = [detail.partition(":")[0] for detail in failures(Hidden, ["snapshot"]).values()]
    assert details == (["a late read had wrong values"] if fence == "stream" else [])


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        (lambda: threading.Event().wait(), "the reader's take hung: no answer in 3 s"),
        (lambda: os._exit(3), "the reader died with exit code 3"),
        (lambda: 1 / 0, "the reader raised ZeroDivisionError: division by zero"),
    ],
    ids=["hang", "death", "error"],
)
@simulated
def test_a_breakdown_costs_only_its_own_pair(fault, detail):
    from cump._cli import gpus

    class Faulty(gpus.CuPy):
        def copy(self, array, gpu):
            return fault() if (array.device.id, gpu) == (0, 1) else super().copy(array, gpu)

    assert failures(Faulty, ["snapshot"], patience=3) == {(0, 1): detail}
