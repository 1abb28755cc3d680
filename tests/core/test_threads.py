import pytest


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_threads_that_put_forward_broadcast_and_trim_at_once_deliver_each_message_once(build, sanitizer):
    build(sanitizer).run("threads", 500)


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_threads_that_call_cancel_and_work_at_once_finish_each_task_once(build, sanitizer):
    build(sanitizer).run("pool-threads", 150)
