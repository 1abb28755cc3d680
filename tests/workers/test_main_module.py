"""Code from every kind of __main__, and the globals that it sees in a worker."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.processes import PATIENCE, fresh_environment, run_python, run_script
from tests.workers.harness import call, server

# Blank lines end each block, so that a REPL can read it too.
DEFINITIONS = """
import dataclasses
from tests.workers.harness import server

model = None

@dataclasses.dataclass
class Answer:
    text: str
    def model_here(self):
        return model

def load():
    global model
    model = "loaded"

def ask(question):
    return Answer(f"{model} {question}")

"""
USE = """
with server(load) as run:
    answer = run(ask, 1)
    here, there = answer.model_here(), run(answer.model_here)
    print(type(answer) is Answer, answer.text, here, there, run(lambda: model))

"""
UNGUARDED = f"print('top')\n{DEFINITIONS}{USE}"
GUARDED = f"print('top')\n{DEFINITIONS}if __name__ == '__main__':{textwrap.indent(USE, '    ')}"
RESULT = "True loaded 1 None loaded loaded\n"


def test_python_dash_c():
    assert run_python("-c", UNGUARDED).stdout == f"top\n{RESULT}"


@pytest.mark.parametrize("argv", [["-i"], ["-"]], ids=["repl", "stdin"])
def test_a_program_typed_in(argv):
    options = {"env": fresh_environment(), "text": True, "capture_output": True, "timeout": PATIENCE}
    result = subprocess.run([sys.executable, *argv], input=UNGUARDED, **options)
    assert result.stdout == f"top\n{RESULT}", result.stderr


def test_an_unguarded_script_runs_once():
    assert run_script(UNGUARDED).stdout == f"top\n{RESULT}"


def test_a_script_that_starts_workers_outside_its_guard_runs_once():
    assert run_script(f"{UNGUARDED}if __name__ == '__main__': pass").stdout == f"top\n{RESULT}"


def test_a_guarded_script_is_imported_by_the_worker():
    assert run_script(GUARDED, env={"PYTHONUNBUFFERED": "1"}).stdout == f"top\ntop\n{RESULT}"


@pytest.mark.parametrize(
    ("file", "run_as", "imports"), [("tool.py", "kit.tool", 2), ("__main__.py", "kit", 1)]
)
def test_python_dash_m(tmp_path, file, run_as, imports):
    package = tmp_path / "kit"
    package.mkdir()
    (package / "__init__.py").write_text("NAME = 'loaded'")
    (package / file).write_text(GUARDED.replace('model = "loaded"', "from . import NAME as model"))
    path = f"{tmp_path}:{fresh_environment()['PYTHONPATH']}"
    result = run_python("-m", run_as, env={"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"})
    assert result.stdout == "top\n" * imports + RESULT


def test_what_a_guarded_block_defines_reaches_the_worker():
    run_script(
        """
        import os, threading
        from tests.workers.harness import server

        lock = threading.Lock()
        importer = os.getpid()
        scale = 1

        def version():
            return "outer"

        def configure():
            global offset
            offset = 10

        if __name__ == "__main__":
            scale = 3
            configure()

            def version():
                return "inner"

            class Local:
                pass

            with server() as run:
                assert run(version) == "inner"
                assert run(lambda: (2 * scale + offset, lock.locked())) == (16, False)
                assert run(lambda: importer == os.getpid())
                assert run(lambda: Local) is Local
        """
    )


def test_a_worker_follows_the_parents_globals_until_it_makes_them_its_own():
    run_script(
        """
        import numpy as np
        import cump
        from tests.workers.harness import server

        model, cache, calls = None, {}, 0
        scale, options, weights = 1, {"mode": "a"}, np.zeros(2)
        buffer = cump.empty(1, np.int64)

        class Service:
            engine = None

        def load():
            global model
            model = Service.engine = cache["model"] = "worker's"

        def helper():
            return "old"

        def look():
            global calls
            calls += 1
            buffer[0] = calls
            return (model, cache, Service.engine, calls), (scale, options["mode"], weights.sum(), helper())

        with server(load) as run:
            own = "worker's", {"model": "worker's"}, "worker's"
            assert run(look) == ((*own, 1), (1, "a", 0, "old"))

            model, scale = "parent's", 2
            options["mode"] = "b"
            weights += 1
            first_buffer, buffer = buffer, cump.empty(1, np.int64)
            buffer[0] = 0

            def helper():
                return "new"

            assert run(look) == ((*own, 2), (2, "b", 2, "new"))
        assert (model, cache, Service.engine, calls) == ("parent's", {}, None, 0)
        assert (first_buffer[0], buffer[0]) == (1, 2)
        """
    )


@pytest.mark.usefixtures("torch")
def test_a_global_module_keeps_the_workers_changes_until_the_parent_changes_its_weights():
    run_script(
        """
        import torch
        from tests.workers.harness import server

        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.fill_(1)

        def look():
            return model.weight.item(), model.training

        with server(lambda: model.eval()) as run:
            assert run(look) == (1, False)
            model.weight.data.fill_(2)
            assert run(look) == (2, True)
        """
    )


def test_many_kinds_of_definition_make_the_round_trip():
    run_script(
        """
        import abc, collections, enum, functools, typing, xml.dom.minidom
        import cump
        from tests.workers.harness import call, server

        Point = collections.namedtuple("Point", "x y")
        Colour = enum.Enum("Colour", "RED GREEN")
        T = typing.TypeVar("T")

        class Shape(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def area(self): return 1

        class Square(Shape[int]):
            __slots__ = ("side",)
            def __init__(self, side=2, *, scale=1): self.side = side * scale
            def area(self): return super().area() * self.side ** 2
            @property
            def name(self): return type(self).__name__
            @classmethod
            def unit(cls): return cls(1)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def adder(amount):
            def add(n): return amount if n == 0 else 1 + add(n - 1)
            return add

        def parse():
            return xml.dom.minidom.parseString("<a/>").documentElement.tagName

        with server() as run:
            assert run(lambda: (Point(1, 2), Colour.GREEN, Point)) == (Point(1, 2), Colour.GREEN, Point)
            assert run(lambda square: (square.area(), square.name), Square(scale=2)) == (16, "Square")
            assert type(run(Square.unit)) is Square
            assert run(lambda: fibonacci(50)) == 12586269025
            assert run(lambda: fibonacci.cache_info().currsize) == 51
            assert run(adder(5), 2) == run(adder, 5)(2) == 7
            assert run(parse) == "a"
            # Through a worker's own worker, and back over a pipe that pickles by name.
            assert type(run(lambda: call(lambda: Square()))) is Square
        """
    )


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
def test_a_global_that_cannot_be_pickled_is_named():
    source = (
        "import cump, _thread; guard = _thread.allocate_lock(); cump.Process(target=lambda: guard).start()"
    )
    assert "Check 'guard'" in run_python("-c", source, check=False).stderr


loaded = None


def load():
    global loaded
    loaded = "in the worker"


def test_a_lambda_from_a_module_sees_that_modules_globals_in_the_worker():
    with server(load) as run:
        assert run(lambda: loaded) == "in the worker"


def test_a_local_class_comes_back_as_itself():
    class Local:
        pass

    with server() as run:
        assert type(run(Local)) is Local


def test_a_worker_has_its_parents_path_and_directory(tmp_path, monkeypatch):
    (tmp_path / "added_late.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert call(lambda: (__import__("added_late").VALUE, str(tmp_path.cwd()))) == (5, str(tmp_path))
