"""`cump run` and `install()`: whom they reach, what passes through, and what a loader says of its time."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

from cump import _site
from cump.data import DataLoader, _takeover, _timings
from tests.data.datasets import Numbers, Troubled, indices_of
from tests.support.processes import PATIENCE, fresh_environment, run_python, sleep_forever

SITE = os.path.dirname(_site.__file__)

# Since Python 3.14 the default start method needs a main guard, which these programs lack.
FORKING = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)"

PROBE = f"""
{FORKING}
import torch

def whose(kind=torch.utils.data.DataLoader, **options):
    iterator = iter(kind(range(6), 2, **dict(num_workers=1) | options))
    assert [batch.tolist() for batch in iterator] == [[0, 1], [2, 3], [4, 5]]
    return type(iterator).__module__.partition(".")[0]
"""


def cump_run(*words, **options):
    return run_python("-m", "cump", "run", *words, **options)


def write(folder, *sources, name="program.py"):
    (path := folder / name).write_text("\n".join(map(textwrap.dedent, sources)))
    return path


def cumps_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("cump")]


@pytest.mark.parametrize("way", ["script", "module", "command"])
def test_arguments_and_the_exit_code_pass_through_and_nothing_is_imported(way, tmp_path):
    program = """
        import json, os, sys

        heavy = [name for name in ("torch", "numpy", "cump") if name in sys.modules]
        print(json.dumps([__name__, sys.argv[1:], heavy, sys.path, os.environ.get("CUMP_DOMAIN")]))
        print("a complaint", file=sys.stderr)
        sys.exit(7)
    """
    path = write(tmp_path, program)
    plain = ["-m", "program"] if way == "module" else [path]
    words = ["--", sys.executable, path] if way == "command" else plain
    arguments = ["--report", "-m", "--", "", "two words", "-h", "--rep"]
    options = {"env": {"PYTHONPATH": fresh_environment()["PYTHONPATH"] + f":{tmp_path}"}, "check": False}
    got, expected = cump_run(*words, *arguments, **options), run_python(*plain, *arguments, **options)
    assert (got.returncode, got.stdout, got.stderr) == (7, expected.stdout, "a complaint\n")
    assert json.loads(got.stdout)[:3] == ["__main__", arguments, []]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPIPE])
def test_the_command_has_the_launchers_pid_input_and_signals(number):
    command = [sys.executable, "-m", "cump", "run", "sh", "-c", "echo $$; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=fresh_environment(), text=True, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        print("typed", file=process.stdin, flush=True)
        assert process.stdout.readline() == "typed\n"
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ([], 1, "name the program"),
        ([""], 1, "name the program"),
        (["no-such-command"], 127, "'no-such-command': No such file"),
        (["/dev/null"], 126, "Permission denied"),
        (["no_such_script.py"], 2, "can't open file"),
    ],
)
def test_a_command_that_cannot_run_gets_one_line_and_a_shells_exit_code(words, code, text):
    result = cump_run(*words, check=False)
    (line,) = result.stderr.splitlines()
    assert text in line
    assert result.returncode == code


@pytest.mark.parametrize("is_nested", [False, True])
def test_another_sitecustomize_runs_once_and_can_be_imported(is_nested, tmp_path):
    write(tmp_path, "import sys; sys.runs = getattr(sys, 'runs', 0) + 1; mark = 5", name="sitecustomize.py")
    program = """
        import sitecustomize, sys
        finders = [each for each in sys.meta_path if each.__module__ == "sitecustomize"]
        print(sitecustomize.mark, sys.runs, len(finders))
    """
    folders = [str(tmp_path), *[SITE] * is_nested, fresh_environment()["PYTHONPATH"]]
    assert cump_run(write(tmp_path, program), env={"PYTHONPATH": ":".join(folders)}).stdout == "5 1 1\n"


def test_it_reaches_threads_subclasses_and_children_and_leaves_the_rest_to_torch(tmp_path):
    program = """
        import concurrent.futures, multiprocessing, sys

        class Subclass(torch.utils.data.DataLoader):
            pass

        def say(label):
            print(label, whose(multiprocessing_context="fork"), flush=True)

        if __name__ == "__main__":
            print("no workers", whose(num_workers=0), "cump" in sys.modules)
            with concurrent.futures.ThreadPoolExecutor() as threads:
                threads.submit(say, "thread").result()
            print("subclass", whose(Subclass), flush=True)
            for method in ("fork", "spawn"):
                child = torch.multiprocessing.get_context(method).Process(target=say, args=(method,))
                child.start()
                child.join()
            print("spawned workers", whose(multiprocessing_context="spawn"))
            print(type(torch.multiprocessing.Queue()).__module__)
    """
    result = cump_run(write(tmp_path, PROBE, program))
    reached = [f"{label} cump" for label in ("thread", "subclass", "fork", "spawn", "spawned workers")]
    assert result.stdout.splitlines() == ["no workers torch False", *reached, "multiprocessing.queues"]
    assert cumps_lines(result) == []


def test_it_reaches_a_program_that_imports_cump_before_torch(tmp_path):
    assert cump_run(write(tmp_path, "import cump", PROBE, "print(whose())")).stdout == "cump\n"


def test_it_reaches_a_python_that_imported_torch_as_it_started(tmp_path):
    """As a .pth file can, before any sitecustomize."""
    start = f"import sys; sys.path.insert(0, {SITE!r}); sys.modules.pop('sitecustomize', 0)"
    assert (
        run_python(write(tmp_path, PROBE, start, "import sitecustomize; print(whose())")).stdout == "cump\n"
    )


def test_install_reaches_this_process_and_its_children(tmp_path):
    program = """
        import subprocess, sys

        print(whose(), flush=True)
        if not sys.argv[1:]:
            import cump.data

            print(whose())
            cump.data.install()
            cump.data.install()
            print(whose(), flush=True)
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    assert run_python(write(tmp_path, PROBE, program)).stdout.split() == ["torch", "torch", "cump", "cump"]


@pytest.mark.parametrize("way", ["run", "install"])
def test_it_reaches_a_notebooks_kernel(way, tmp_path):
    pytest.importorskip("ipykernel")
    pytest.importorskip("nbclient")
    from nbformat import v4, writes

    cells = [PROBE, "import cump.data; cump.data.install()" if way == "install" else "", "print(whose())"]
    path = write(tmp_path, name="nb")
    path.write_text(writes(v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))))
    execute = ["-c", f"from tests.forum.test_notebook import _execute; _execute({str(path)!r}, False)"]
    cump_run(sys.executable, *execute) if way == "run" else run_python(*execute)
    outputs = json.loads(path.read_text())["cells"][-1]["outputs"]
    assert "".join(line for each in outputs if each["name"] == "stdout" for line in each["text"]) == "cump\n"


OBSTACLES = {
    "another library's multiprocessing_context, Foreign": """
        class Foreign(multiprocessing.context.ForkContext):
            pass

        options["multiprocessing_context"] = Foreign()
    """,
    "cump can't be imported: built for another Python": """
        class Broken:
            def find_spec(self, name, *_):
                if name == "cump":
                    raise ImportError("built for\\nanother Python")

        sys.meta_path.insert(0, Broken())
    """,
    "cump can't start": """
        import cump._transport.domain

        cump._transport.domain._KEEPER = "/dev/null/keeper"
    """,
}

TWO_EPOCHS = """
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(range(8), 4, shuffle=True, num_workers=1, **options)
    print([batch.tolist() for _ in range(2) for batch in loader], type(iter(loader)).__name__)
"""


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_loader_that_cump_cannot_serve_runs_on_torchs_own_with_one_line(reason, tmp_path):
    start = "import multiprocessing, sys, torch; options = {}"
    result = cump_run("--report", write(tmp_path, FORKING, start, OBSTACLES[reason], TWO_EPOCHS))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(range(8), 4, shuffle=True)
        expected = [batch.tolist() for _ in range(2) for batch in loader]
    assert result.stdout == f"{expected} _MultiProcessingDataLoaderIter\n"
    (line,) = cumps_lines(result)
    assert line.startswith("cump: torch's own loader runs here, since ")
    assert reason in line


def test_a_samplers_own_error_is_raised_and_not_blamed_on_cump(capsys):
    class Sampler:
        def __iter__(self):
            yield 0
            raise FileNotFoundError("the list of samples")

    loader = torch.utils.data.DataLoader(Numbers(), sampler=Sampler(), num_workers=1)
    with pytest.raises(FileNotFoundError, match="the list of samples"):
        _takeover.iterator_for(loader, lambda _: pytest.fail("torch's iterator would read the sampler again"))
    assert capsys.readouterr().err == ""


SLOW = 0.5  # Seconds. The sleeps below are the work that is measured.


def dawdle():
    time.sleep(SLOW)


def test_the_report_and_stats_name_the_waiting_and_the_slowest_index(tmp_path):
    program = """
        import json, torch
        from tests.data.test_run import Troubled, dawdle

        loader = torch.utils.data.DataLoader(Troubled(dawdle, 9), 4, num_workers=1)
        for _ in range(2):
            list(loader)
        print(json.dumps(loader.stats()))
        raise SystemExit(3)
    """
    result = cump_run("--report", write(tmp_path, FORKING, program), check=False)
    assert result.returncode == 3, result.stderr
    stats = json.loads(result.stdout)
    assert (stats["batches"], stats["workers"], stats["slowest"][0]["index"]) == (12, 1, 9)
    assert stats["worker_seconds"]["loading"] >= 2 * SLOW
    assert 0 < stats["waiting_seconds"] <= stats["seconds"] - stats["starting_seconds"]
    (heading,) = cumps_lines(result)
    assert re.match(r"cump: the loader of Troubled of 24, in pid \d+: 12 batches", heading)
    assert f"Loading is the slower: the loop waited for data {stats['waiting_share']:.0%}" in result.stderr
    assert "The slowest indices: 9 (" in result.stderr


def slow_collate(samples):
    if samples[0][1] == 4:
        dawdle()
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_keep_the_loops_own_time_apart_from_loading_and_collating(workers):
    loader = DataLoader(Troubled(dawdle, 9), 4, num_workers=workers, collate_fn=slow_collate)
    assert (loader.stats()["batches"], loader.stats()["waiting_share"]) == (0, 0)
    for number, _ in enumerate(loader):
        if number == 3:
            dawdle()
    stats = loader.stats()
    assert (stats["batches"], stats["slowest"][0]["index"]) == (6, 9)
    assert min(stats["worker_seconds"]["loading"], stats["worker_seconds"]["collating"]) >= SLOW
    assert stats["seconds"] - stats["starting_seconds"] - stats["waiting_seconds"] >= SLOW


@pytest.mark.parametrize(
    ("starting", "waiting", "verdict"),
    [
        (0.1, 0.1, "The model is the slower"),
        (0.1, 5.0, "Loading is the slower"),
        (8.0, 0.0, "Starting each epoch takes the longest"),
        (10.0, 0.0, "Starting each epoch takes the longest"),
    ],
)
def test_the_reports_verdict_follows_where_the_time_went(starting, waiting, verdict):
    timings = _timings.Timings(workers=2, batches=9, seconds=10.0, starting=starting, waiting=waiting)
    assert verdict in _timings._describe("Numbers", [timings])


def test_a_timeout_names_its_indices_and_where_the_worker_is(tmp_path):
    program = f"""
        import torch
        from {__name__} import Troubled, sleep_forever

        list(torch.utils.data.DataLoader(Troubled(sleep_forever, 1), 4, num_workers=1, timeout=2))
    """
    result = cump_run(write(tmp_path, FORKING, program), check=False)
    assert result.returncode == 1
    assert "RuntimeError: DataLoader timed out after 2 seconds" in result.stderr
    assert "the indices [0, 1, 2, 3]" in result.stderr
    assert f"in {sleep_forever.__name__}" in result.stderr


def test_a_loader_made_from_the_context_of_one_of_cumps_has_stats():
    context = DataLoader(Numbers(), num_workers=1).multiprocessing_context
    loader = torch.utils.data.DataLoader(Numbers(), 4, num_workers=1, multiprocessing_context=context)
    assert indices_of(loader) == list(range(24))
    assert loader.stats()["batches"] == 6
