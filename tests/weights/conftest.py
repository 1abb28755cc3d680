import pytest


@pytest.fixture(autouse=True)
def _one_thread(torch):
    """A forked child can't use the OpenMP threads that its parent has started."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
