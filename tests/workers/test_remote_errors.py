"""Exceptions on their way from a worker to its parent."""

import dataclasses
import errno
import pickle
import subprocess
import threading

import pytest

import cump
from cump._process import remote, settings
from cump._process.process import SupervisedProcess
from tests.support.processes import PATIENCE
from tests.workers.harness import death_of, exitcode_of


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class FormatsItsMessage(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")


class HoldsALock(OSError):
    def __init__(self):
        super().__init__(errno.EBUSY, "busy")
        self.lock = threading.Lock()
        self.tries = 3


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def send(error):
    try:
        raise error
    except BaseException as caught:
        return pickle.loads(pickle.dumps(remote.pack(caught))).unpack()


@pytest.mark.parametrize(
    "error",
    [
        KeyError("name"),
        FileNotFoundError(errno.ENOENT, "No such file", "weights.pt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        subprocess.CalledProcessError(2, ["make"]),
        SystemExit(3),
        TwoArguments("a.py", 7),
        FormatsItsMessage(5),
        HoldsALock(),
        ValueError(threading.Lock()),
        Frozen(code=4),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_message_and_traceback(error):
    arrived = send(error)
    assert (type(arrived), str(arrived)) == (type(error), str(error))
    assert "raise error" in str(arrived.__cause__)


def test_attributes_arrive_and_one_that_cannot_becomes_its_repr():
    arrived = send(HoldsALock())
    assert (arrived.errno, arrived.tries) == (errno.EBUSY, 3)
    assert "_thread.lock" in arrived.lock
    assert send(TwoArguments("a.py", 7)).line == 7


def test_an_exception_that_cannot_be_printed_still_arrives():
    assert type(send(Unprintable())) is Unprintable


def test_the_traceback_includes_the_chain_of_causes():
    error = RuntimeError("outer")
    error.__cause__ = KeyError("inner")
    assert "KeyError: 'inner'" in str(send(error).__cause__)


def test_a_class_that_went_by_value_is_caught_as_itself():
    class Local(Exception):
        pass

    def fail():
        raise Local("from afar")

    with pytest.raises(Local, match="from afar"):
        raise death_of(fail).error.unpack()


def raise_from_a_private_module(folder):
    import sys

    sys.path.insert(0, folder)
    raise __import__("only_in_the_worker").Missing("gone")


def test_a_class_that_the_parent_cannot_import_arrives_under_its_name_and_builtin_base(tmp_path):
    (tmp_path / "only_in_the_worker.py").write_text("class Missing(LookupError): pass")
    arrived = death_of(raise_from_a_private_module, str(tmp_path)).error.unpack()
    assert (type(arrived).__name__, str(arrived)) == ("Missing", "gone")
    assert isinstance(arrived, LookupError)


def raise_with(*values):
    error = HoldsALock()
    error.values = values
    raise error


def assert_still_shared(error, queue, event, tensor):
    error.values[0].put("through")
    error.values[1].set()
    error.values[2].fill_(7)
    assert (queue.get(timeout=PATIENCE), event.is_set(), tensor.tolist()) == ("through", True, [7, 7])
    assert cump.stats()["tickets"] == 0


def test_queues_events_and_shared_tensors_in_a_tasks_exception_still_work(torch):
    values = (cump.Queue(), cump.Event(), cump.empty(2, torch.int32).zero_())
    broadcast = cump.Broadcast()
    with cump.Pool(1) as pool:
        error = pool.submit(raise_with, *values, broadcast.subscribe()).exception()
    assert_still_shared(error, *values)
    broadcast.put("news")
    assert error.values[3].get(timeout=PATIENCE) == "news"


def test_they_also_work_in_the_exception_that_ended_a_worker(torch):
    values = (cump.Queue(), cump.Event(), cump.empty(2, torch.int32).zero_())
    assert_still_shared(death_of(raise_with, *values).error.unpack(), *values)


def test_an_exception_that_nobody_unpacks_leaves_no_ticket():
    remote.pack(ValueError(cump.Queue()))
    assert exitcode_of(SupervisedProcess(settings.Settings(), raise_with, (cump.Queue(),))) == 1
    assert cump.stats()["tickets"] == 0
