import pytest

from cump._process import preload
from tests.support.leaks import child_processes
from tests.support.processes import wait_until


@pytest.fixture
def preload_servers():
    """Ends the warm servers that a test leaves, which otherwise last as long as their parent."""
    yield
    preload.retire_all()
    wait_until(lambda: not preload.reap_retired(), f"the end of {child_processes()}")
