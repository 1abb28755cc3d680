import pytest

from tests.actors.models import Async, Gate, Plain


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture(params=[Plain, Async])
def cls(request):
    """A replica has one way of serving a class with an `async def`, and another for the rest."""
    return request.param
