"""GPU selection, the fixtures that every suite shares, and the leak check that follows each test."""

import os
import signal

import pytest

# Before cump is imported: each pytest process gets a domain of its own, so its counts are its own.
os.environ.pop("CUMP_DOMAIN", None)
# JAX would otherwise take most of the card at its first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")

from tests.support.gpu import why_no_gpu  # noqa: E402
from tests.support.leaks import Census  # noqa: E402
from tests.support.processes import Children  # noqa: E402

PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail a GPU test that would be skipped")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids this skip: {call.excinfo.value}"
    if report.when == "call":
        item.stash[PASSED] = report.passed
    return report


@pytest.fixture(autouse=True)
def _nothing_leaks(request):
    census = Census(uses_gpu=request.node.get_closest_marker("gpu") is not None)
    yield
    # A failed test's traceback keeps its variables alive.
    if request.node.stash.get(PASSED, False):
        request.node.funcargs.clear()
        census.assert_nothing_leaked()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test once for each kind of memory."""
    return request.param


@pytest.fixture
def children():
    with Children() as started:
        yield started


@pytest.fixture(scope="session")
def torch():
    """The torch module. As a fixture, it isn't imported by children that import the test's module."""
    return pytest.importorskip("torch")
