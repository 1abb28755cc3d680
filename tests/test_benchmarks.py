"""The benchmarks run, catch wrong values, and survive a contender's failure. Nothing here asserts a speed."""

import json
import math
import shutil
import textwrap

import pytest

from benchmarks import GROUPS, measure
from tests.support.processes import ROOT, is_gone, run_python, wait_until

OPTIONAL_PEERS = {"faster-fifo", "dejaq", "loky", "pebble", "mpire", "torchdata", "safetensors"}

pytestmark = pytest.mark.usefixtures("torch")

TROUBLED_GROUP = """
    import os
    from pathlib import Path

    from benchmarks import traffic
    from benchmarks.crew import CONTEXT, Crew
    from benchmarks.measure import Figure, Row
    from benchmarks.payloads import Integer

    class OffByOne(Integer):
        def make(self, value):
            return value + (value == 4)  # Past the messages that are checked in full.

    def rows(options):
        with Crew(1, {"queue": (CONTEXT.Queue(),)}) as crew:
            def hang():
                Path(os.environ["PID_FILE"]).write_text(str(crew.processes[0].pid))
                crew.links["queue"][0].get()

            yield Row("trouble", "cpu", {
                "wrong": lambda: traffic.stream(crew, "queue", OffByOne(), options),
                "stuck": hang,
                "absent": lambda: __import__("a_peer_that_is_not_installed"),
                "cump": lambda: Figure(2.0),
                "slower": lambda: Figure(5.0),
            })
"""


@pytest.mark.timeout(400)  # Ten groups, on a GPU that other tests may be taking turns on.
def test_a_quick_run_fills_every_cell_and_its_results_can_be_shown_again(device, tmp_path):
    saved = tmp_path / "results.json"
    groups = [group for group in GROUPS if group != "actors"]  # The next test runs that.
    options = [*groups, "--quick", "--device", device, "--patience", 60, "--json", saved]
    printed = run_python("-m", "benchmarks", *options, timeout=360).stdout
    cells = json.loads(saved.read_text())["cells"]

    assert {cell["group"] for cell in cells} == set(groups) - (
        {"objects", "waiting"} if device == "cuda" else set()
    )
    for cell in cells:
        if cell["status"] != "missing" or cell["contender"] not in OPTIONAL_PEERS:
            assert cell["status"] == "ok", cell
            assert cell["value"] > 0 or cell["unit"] in ("%", "MiB"), cell
            assert cell["row"] in printed

    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    shown = run_python("-m", "benchmarks", "--load", saved, "--chart", chart).stdout
    assert shown.splitlines()[-1] in printed
    for label in ("4 KiB round trip", "samples in memory", "resident", "torch", "floor"):
        assert label in chart.read_text()


def test_a_quick_run_of_the_actors_fills_every_cell(device, tmp_path):
    pytest.importorskip("transformers")
    saved = tmp_path / "results.json"
    options = ["--quick", "--device", device, "--patience", 100, "--json", saved]
    run_python("-m", "benchmarks", "actors", *options, timeout=115)
    cells = json.loads(saved.read_text())["cells"]
    assert [cell["status"] for cell in cells] == ["ok"] * (6 if device == "cuda" else 8)
    assert not any(cell["extra"].get("the caller's CUDA contexts") for cell in cells)

    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    run_python("-m", "benchmarks", "--load", saved, "--chart", chart)
    assert "three stages in a row" in chart.read_text()


def test_a_wrong_value_a_hang_and_a_missing_peer_are_reported_and_the_run_goes_on(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "benchmarks/groups/queue.py").write_text(textwrap.dedent(TROUBLED_GROUP))
    launch = (
        f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_module('benchmarks', run_name='__main__')"
    )
    saved, pid_file = tmp_path / "results.json", tmp_path / "pid"
    options = ["queue", "--quick", "--device", "cpu", "--patience", 2, "--json", saved]
    result = run_python("-c", launch, *options, env={"PID_FILE": str(pid_file)}, check=False)

    statuses = {cell["contender"]: cell["status"] for cell in json.loads(saved.read_text())["cells"]}
    assert statuses == {"wrong": "failed", "stuck": "hung", "absent": "missing", "cump": "ok", "slower": "ok"}
    assert "WrongValue: the sum of the messages: got 8, expected 7" in result.stdout
    assert "5.00 (2.50)" in result.stdout
    assert "in hang" in result.stderr
    assert result.returncode == 1
    wait_until(lambda: is_gone(int(pid_file.read_text())), "the stuck cell's sender to end")


@pytest.mark.parametrize("microseconds", [0.3, 40, 9_000, 700_000])
def test_the_steady_state_ignores_a_cold_start(microseconds, monkeypatch):
    counts = []

    def elapsed(run, count):
        counts.append(count)
        return count * microseconds / 1e6 + (0.5 if len(counts) == 1 else 0)

    monkeypatch.setattr(measure, "elapsed", elapsed)
    assert measure.steady_state(None, measure.Options()) == pytest.approx(microseconds)
    assert counts[-1] * microseconds >= 50_000


def test_one_wrong_element_fails_the_full_check():
    from benchmarks.payloads import TensorDict

    payload = TensorDict("cpu", count=3)
    message = payload.make(7)
    assert payload.verify(message) == 7
    message["layer1"][100] = 8
    with pytest.raises(measure.WrongValue):
        payload.verify(message)


def test_the_state_dicts_have_the_published_parameter_counts():
    from benchmarks.architectures import gpt2_shapes, resnet50_shapes

    def parameters(shapes):
        return sum(math.prod(shape) for name, shape in shapes.items() if name.endswith(("weight", "bias")))

    assert (len(resnet50_shapes()), parameters(resnet50_shapes())) == (320, 25_557_032)
    assert (len(gpt2_shapes()), parameters(gpt2_shapes())) == (148, 124_439_808)


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["qeueu"], "no group is called 'qeueu'"),
        (["--seconds", "0"], "positive"),
        (["--load", ""], "not a file"),
    ],
)
def test_bad_arguments_are_refused_by_name(argv, complaint):
    result = run_python("-m", "benchmarks", *argv, check=False)
    assert result.returncode == 2
    assert complaint in result.stderr
