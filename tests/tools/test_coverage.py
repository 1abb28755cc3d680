"""coverage.py measures cump's workers."""

import textwrap

import pytest

from tests.support.processes import run_python

pytest.importorskip("coverage")

JOB = """
    import multiprocessing

    import cump
    import cump.multiprocessing as mp

    def in_process():
        return 1

    def in_rank(rank):
        return 2

    def in_pool():
        return 3

    def in_preloaded_pool():
        return 4

    if __name__ == "__main__":
        process = mp.Process(target=in_process)
        process.start()
        process.join()
        assert multiprocessing.get_start_method(allow_none=True) is None
        cump.spawn(in_rank)
        for task, preload in (in_pool, []), (in_preloaded_pool, ["json"]):
            pool = cump.Pool(1, preload=preload)
            pool.apply(task)
            pool.close()
            pool.join()
"""


def test_every_line_that_runs_in_a_worker_is_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".coveragerc").write_text("[run]\nconcurrency = multiprocessing\ninclude = job.py\n")
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    for step in ("run job.py", "combine"):
        run_python("-m", "coverage", *step.split())
    assert run_python("-m", "coverage", "report", "--format=total").stdout == "100\n"
