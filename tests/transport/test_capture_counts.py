"""Which calls of a framework count as the beginning or the end of a capture."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from cump._transport import captures


def new_stream_class():
    class Stream:
        def __init__(self, ptr):
            self.ptr = ptr

        def begin_capture(self):
            pass

        def end_capture(self):
            pass

    return Stream


@pytest.mark.parametrize(("handle", "count"), [(2, 2), (0x7000, 1)], ids=["per-thread", "ordinary"])
def test_two_threads_captures_on_one_handle_count_as_many_as_it_has_streams(handle, count):
    module = SimpleNamespace(Stream=new_stream_class(), ExternalStream=new_stream_class())
    captures._watch_cupy(module)
    stream = module.Stream(handle)
    with mock.patch.object(captures, "_core") as core, ThreadPoolExecutor(1) as other:
        stream.begin_capture()
        other.submit(stream.begin_capture).result()
        assert core.begin_capture.call_count == count
        other.submit(stream.end_capture).result()
        assert core.end_capture.call_count == 1
        stream.end_capture()
        assert core.end_capture.call_count == count
