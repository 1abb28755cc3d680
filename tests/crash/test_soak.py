import pytest

from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("device", "kills"),
    [("cpu", 300), pytest.param("cuda", 20, marks=[pytest.mark.gpu, pytest.mark.whole_gpu])],
)
def test_random_kills_leave_no_wrong_value_duplicate_hang_or_leak(device, kills):
    result = run_python("-m", "tests.crash.soak", "--kills", kills, "--device", device, timeout=100)
    assert f"passed: {kills} kills" in result.stdout
