"""A program's finalizers run at its exit as they do under the standard library."""

import gzip
import sys

import pytest

from tests.support.processes import run_script

# `Witness.__del__` needs a module that cump has never imported, and a global of its own.
PRELUDE = """
import atexit, multiprocessing, os, sys, typing, weakref
from multiprocessing.reduction import ForkingPickler
if sys.argv[1] == "cump":
    import cump
    Process = cump.Process
else:
    Process = multiprocessing.get_context("spawn").Process
import colorsys

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

class Witness:
    def __init__(self, name):
        self.name = name
    def __del__(self):
        say(self.name, colorsys.rgb_to_hsv(0, 0, 0), colorsys.ONE_THIRD > 0)

def leave_things(name):
    global kept
    kept = Witness(name)
    atexit.register(say, name, "atexit")
    weakref.finalize(Witness, say, name, "finalize")

def run(process):
    process.start()
    process.join()
"""

PROGRAMS = {
    "function": "main = lambda: run(Process(target=leave_things, args=('worker',)))",
    "argument": "main = lambda: run(Process(target=id, args=(Witness('argument'),)))",
    "subclass": """
class Worker(Process):
    def run(self):
        leave_things("worker")
main = lambda: run(Worker())
""",
    "annotation and reducer": """
Maybe = typing.Optional[Witness]
ForkingPickler.register(Witness, lambda witness: (str, ()))
main = lambda: run(Process(target=leave_things, args=('worker',)))
""",
    "pool left open": """
def main():
    global pool
    Pool = cump.Pool if sys.argv[1] == "cump" else multiprocessing.get_context("spawn").Pool
    pool = Pool(1, say, ("initializer",))
    pool.apply_async(say, ("task",), callback=say).get()
    pool.apply_async(run, (None,)).wait()
""",
    "queue left open": """
class Note:
    def read(self): pass
def main():
    global queue
    queue = cump.Queue() if sys.argv[1] == "cump" else multiprocessing.SimpleQueue()
    queue.put([Note(), run])
    queue.get()
""",
}
GUARD = "\nif __name__ == '__main__':\n    main()\n    leave_things('parent')\n"


@pytest.mark.parametrize("program", PROGRAMS)
def test_finalizers_run_as_under_spawn_in_parent_and_worker(program):
    ours, theirs = (run_script(PRELUDE + PROGRAMS[program] + GUARD, kind) for kind in ("cump", "stdlib"))
    assert "parent (0.0, 0.0, 0) True" in ours.stdout and ours.stderr == theirs.stderr
    lines = iter(ours.stdout.splitlines())
    assert all(line in lines for line in theirs.stdout.splitlines())
    # The standard library misses some of them: from 3.14 on, and in some environments a cached class's.
    may_miss_some = sys.version_info >= (3, 14) or program == "annotation and reducer"
    assert ours.stdout == theirs.stdout or may_miss_some


@pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="its gzip loses what a class leaves open, in any program"
)
def test_files_that_code_sent_by_value_leaves_open_are_flushed(tmp_path):
    source = """
        import sys, cump, gzip

        class Journal:
            def open(self, name):
                Journal.file = gzip.open(f"{sys.argv[1]}/{name}", "wt")
                Journal.file.write(name)

        def in_a_preloaded_module():
            import json
            json.file = open(f"{sys.argv[1]}/module", "w")
            json.file.write("module")

        process = cump.Process(target=Journal().open, args=("process",))
        process.start()
        process.join()
        pool = cump.Pool(1, preload=["json"])
        pool.apply(Journal().open, ("task",))
        pool.apply(in_a_preloaded_module)
        pool.close()
        pool.join()
        Journal().open("parent")
    """
    assert run_script(source, tmp_path).stderr == ""
    for name in ("process", "task", "parent"):
        assert gzip.decompress((tmp_path / name).read_bytes()).decode() == name
    assert (tmp_path / "module").read_text() == "module"
