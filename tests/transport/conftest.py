import pytest

from tests.support.usage import Usage


@pytest.fixture
def usage():
    return Usage()
