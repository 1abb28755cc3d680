"""The parent puts a model on the GPU, then starts a process that does the same."""

import pytest

from tests.support.processes import run_script

pytest.importorskip("torch")

PROGRAM = """
    import multiprocessing, sys
    import torch
    from {library} import Process

    def predict(who, device):
        model = torch.nn.Linear(4, 1, bias=False, device=device)
        torch.nn.init.ones_(model.weight)
        output = model(torch.ones(4, device=device))
        print(who, output.item(), output.device.type, flush=True)

    if __name__ == "__main__":
        predict("parent", sys.argv[1])
        {prepare}
        child = Process(target=predict, args=("child", sys.argv[1]))
        child.start()
        child.join()
        print(child.exitcode, multiprocessing.get_start_method(allow_none=True))
"""


@pytest.mark.gpu
def test_with_torch_the_child_cannot_use_cuda():
    # Fork is Linux's default until Python 3.14.
    fork = "multiprocessing.set_start_method('fork')"
    result = run_script(PROGRAM.format(library="torch.multiprocessing", prepare=fork), "cuda")
    assert result.stdout == "parent 4.0 cuda\n1 fork\n"
    assert "Cannot re-initialize CUDA in forked subprocess" in result.stderr


def test_with_cump_the_child_runs_and_the_start_method_is_untouched(device):
    result = run_script(PROGRAM.format(library="cump", prepare=""), device)
    assert result.stdout == f"parent 4.0 {device}\nchild 4.0 {device}\n0 None\n"
