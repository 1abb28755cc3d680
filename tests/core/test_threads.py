import pytest


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_threads_that_put_forward_broadcast_and_trim_at_once_deliver_each_message_once(build, sanitizer):
    build(sanitizer).run("threads", 500)
