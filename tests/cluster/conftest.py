import pytest

pytest.register_assert_rewrite("tests.cluster.jobs")

from tests.cluster.jobs import launcher  # noqa: E402


@pytest.fixture(scope="package")
def job(torch):
    with launcher() as run:
        yield run
