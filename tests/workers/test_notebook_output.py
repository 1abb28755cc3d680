"""What a worker prints, under a real Jupyter kernel."""

import textwrap

import pytest

from tests.support.processes import PATIENCE, run_function

pytest.importorskip("ipykernel")
pytest.importorskip("nbclient")

DEFINE = """
    import os, cump
    from cump._process import settings
    from cump._process.process import SupervisedProcess

    def speak(words):
        print("naïve", words)
        os.write(1, b"from C\\n")
        raise ValueError(f"no {words}")

    def run(worker):
        worker.start()
        worker.join()
        print("joined")
"""
FRESH = "run(cump.Process(target=speak, args=('fresh',)))"
FORKED = "run(SupervisedProcess(settings.plan(1, preload=['json'])[0], speak, ('forked',)))"
FLOOD = "run(cump.Process(target=print, args=('é' * 200_000,)))"


def check_cells():
    import nbclient
    import nbformat

    cells = [nbformat.v4.new_code_cell(textwrap.dedent(code)) for code in (DEFINE, FRESH, FORKED, FLOOD)]
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=PATIENCE).execute()
    _, fresh, forked, flood = (
        {name: "".join(out.text for out in cell.outputs if out.name == name) for name in ("stdout", "stderr")}
        for cell in cells
    )
    assert fresh["stdout"] == "naïve fresh\nfrom C\njoined\n", fresh
    assert 'raise ValueError(f"no {words}")' in fresh["stderr"], fresh
    assert fresh["stderr"].endswith("ValueError: no fresh\n"), fresh
    assert forked["stdout"] == "naïve forked\nfrom C\njoined\n", forked
    assert flood["stdout"] == "é" * 200_000 + "\njoined\n"


def test_prints_and_tracebacks_reach_the_cell_before_join_returns():
    run_function(check_cells)
