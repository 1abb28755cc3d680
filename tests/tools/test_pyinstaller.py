"""A program that PyInstaller has frozen."""

import subprocess
import textwrap

import pytest

from tests.support.processes import PATIENCE, fresh_environment, run_python

pytest.importorskip("PyInstaller")

PROGRAM = """
    import dataclasses, os, sys, threading
    import numpy
    import cump
    import cump.multiprocessing as mp

    unpicklable = threading.Lock()
    factor = 1

    @dataclasses.dataclass
    class Item:
        value: object

    def scale(item):
        with unpicklable:
            return Item(item.value * factor)

    def answer(q):
        q.put(scale(q.get()))

    if __name__ == "__main__":
        if "FORGET" not in os.environ:
            mp.freeze_support()
        print("main block", flush=True)
        q = mp.Queue()
        q.put(Item(numpy.arange(3)))
        process = mp.Process(target=answer, args=(q,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)
        print(q.get().value)
        factor = 2
        with cump.Pool(1, preload=["numpy"]) as pool:
            print(pool.apply(lambda: Item(factor * 21)).value)
"""


@pytest.mark.timeout(400)
def test_its_workers_run_their_targets_and_never_the_main_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(textwrap.dedent(PROGRAM))
    unused = [f"--exclude-module={name}" for name in ("matplotlib", "psutil", "setuptools", "tqdm", "yaml")]
    env = {"PYINSTALLER_CONFIG_DIR": str(tmp_path), "PYTHONPATH": ""}  # cump is found as it was installed.
    run_python("-m", "PyInstaller", *unused, "app.py", env=env, timeout=300)
    assert not list(tmp_path.glob("dist/app/*/torch"))

    def run(**env):
        env = fresh_environment(env)
        return subprocess.run("dist/app/app", env=env, capture_output=True, text=True, timeout=PATIENCE)

    result = run()
    assert (result.stdout, result.stderr) == ("main block\n[0 1 2]\n42\n", "")
    assert "must call freeze_support()" in run(FORGET="1").stderr
