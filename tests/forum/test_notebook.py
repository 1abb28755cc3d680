"""A speech service runs several independent models side by side, from functions defined in notebook cells.

With torch.multiprocessing, a forked child can't use CUDA and a spawned one can't find the function. Every
test here runs its cells in a real Jupyter kernel.
"""

import json
import os
import textwrap

import pytest

from tests.support.processes import PATIENCE, run_function

SERVICE = """
    import sys

    if DEVICE == "cpu":
        from numpy import ones
    else:
        import torch

        def ones(size):
            return torch.ones(size, device=DEVICE)

    class Model:
        def __init__(self, gain):
            self.weight = gain * ones(4)

        def __call__(self, audio):
            return audio * self.weight

    def transcribe(name, gain, audio):
        print(f"{name} heard {float(Model(gain)(audio).sum())}")
        print(f"{name} warns", file=sys.stderr)

    def broken_model():
        raise ValueError("the checkpoint is " + "corrupt")

    audio = ones(4)
"""


def _execute(path, capture_descriptors):
    import nbclient
    import nbformat
    from traitlets.config import Config

    # ipykernel captures no descriptors when it sees this.
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    notebook = nbformat.read(path, as_version=4)
    config = Config({"KernelManager": {"transport": "ipc", "ip": f"{path}-kernel"}})
    arguments = [f"--IPKernelApp.capture_fd_output={capture_descriptors}", "--HistoryManager.enabled=False"]
    nbclient.execute(
        notebook, kernel_name="python3", timeout=PATIENCE, config=config, extra_arguments=arguments
    )
    nbformat.write(notebook, path)


def run_notebook(cells, folder, capture_descriptors=True):
    """Run these code cells in a fresh kernel, and return the text that each one shows."""
    pytest.importorskip("ipykernel")
    pytest.importorskip("nbclient")
    from nbformat import v4, write

    path = folder / "nb"
    write(v4.new_notebook(cells=[v4.new_code_cell(textwrap.dedent(cell)) for cell in cells]), path)
    run_function(_execute, str(path), capture_descriptors, timeout=100)
    executed = json.loads(path.read_text())["cells"]
    return [
        "".join(line for output in cell["outputs"] for line in output.get("text", [])) for cell in executed
    ]


def run_service(device, cells, folder, capture_descriptors=False):
    return run_notebook([f"DEVICE = {device!r}", SERVICE, *cells], folder, capture_descriptors)[2:]


def with_torch(method):
    return f"""
        import torch.multiprocessing as mp

        process = mp.get_context({method!r}).Process(target=transcribe, args=("small", 2, audio))
        process.start()
        process.join()
        print("exit code", process.exitcode)
    """


def test_with_torch_spawn_cannot_find_the_function_and_the_cell_shows_no_error(tmp_path, torch):
    assert run_service("cpu", [with_torch("spawn")], tmp_path) == ["exit code 1\n"]


@pytest.mark.gpu
def test_with_torch_a_forked_child_cannot_use_cuda(tmp_path):
    (shown,) = run_service("cuda", [with_torch("fork")], tmp_path)
    assert "Cannot re-initialize CUDA in forked subprocess" in shown
    assert "exit code 1" in shown


PROCESSES = """
    import cump

    gains = {"small": 2, "large": 3}
    processes = [cump.Process(target=transcribe, args=(name, gain, audio)) for name, gain in gains.items()]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print("exit codes", [process.exitcode for process in processes])
"""
FAILING_PROCESS = """
    process = cump.Process(target=broken_model)
    process.start()
    process.join()
    print("exit code", process.exitcode)
"""
POOL = """
    def load():
        global model
        model = Model(gain=2 + cump.worker_info().index)

    def infer(audio):
        print("worker", cump.worker_info().index, "is busy")
        return model(audio)

    with cump.Pool(2, load, devices=[DEVICE if DEVICE == "cpu" else "cuda:0"]) as pool:
        results = [pool.submit_to(index, infer, audio).result() for index in range(2)]
        error = pool.submit(broken_model).exception()
    print([float(result.sum()) for result in results], all(type(result) is type(audio) for result in results))
    print(repr(error))
"""


@pytest.mark.parametrize("capture_descriptors", [False, True], ids=["plain kernel", "capturing kernel"])
def test_models_from_cells_run_and_their_prints_and_tracebacks_appear_once_in_the_cell(
    device, tmp_path, capture_descriptors
):
    cells = [PROCESSES, FAILING_PROCESS, POOL]
    processes, failure, pool = run_service(device, cells, tmp_path, capture_descriptors)

    for text in ["small heard 8.0", "large heard 12.0", "small warns", "large warns", "exit codes [0, 0]"]:
        assert processes.count(text) == 1, processes
    for text in ["in broken_model", "ValueError: the checkpoint is corrupt", "exit code 1"]:
        assert failure.count(text) == 1, failure
    for text in [
        "worker 0 is busy",
        "worker 1 is busy",
        "[8.0, 12.0] True",
        "ValueError('the checkpoint is corrupt')",
    ]:
        assert pool.count(text) == 1, pool
