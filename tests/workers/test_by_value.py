"""How long classes that go by value are kept, and what makes a global count as changed."""

import gc
import pickle
import weakref
from unittest import mock

import pytest

import cump
from cump._code import fingerprint, pickler
from cump._process import settings
from cump._process.process import SupervisedProcess
from tests.workers.harness import running, server


def new_class():
    class Local(Exception):
        pass

    return Local


def raise_one(kind):
    raise kind


def test_a_class_lives_as_long_as_the_process_that_took_it():
    kind = new_class()
    watch = weakref.ref(kind)
    with running(SupervisedProcess(settings.Settings(), raise_one, (kind,))) as process:
        del kind
        gc.collect()
        assert type(process.death().error.unpack()) is watch()
    gc.collect()
    assert watch() is None


def store(value):
    store.value = value


def test_an_instance_that_outlived_its_class_raises_and_names_it():
    with server() as run:
        with pickler.claiming_classes() as classes:
            run(store, new_class())
        gc.collect()
        assert {run(lambda: store.value)} == classes
        del classes
        gc.collect()
        with pytest.raises(pickle.UnpicklingError, match=r"Local.*keep a reference"):
            run(lambda: store.value)


def test_a_shared_tensor_is_not_read_and_changes_only_with_its_place_or_shape(torch):
    table = cump.empty((2, 2), torch.float32).zero_()
    with mock.patch.object(fingerprint, "_tensor_contents", side_effect=AssertionError):
        digests = [fingerprint.fingerprint({"table": table})]
        table += 1
        assert fingerprint.fingerprint({"table": table}) == digests[0]
        table.t_()
        digests.append(fingerprint.fingerprint({"table": table}))
        table.data = cump.empty((2, 2), torch.float32).t()
        digests.append(fingerprint.fingerprint({"table": table}))
    assert len(set(digests) - {None}) == 3


def return_when_set(event, instance):
    event.wait()
    return instance


def count_local_classes():
    gc.collect()
    return sum(kind.__name__ == "Local" for kind in Exception.__subclasses__())


def test_a_class_lives_as_long_as_its_task_in_both_processes():
    event, instance = cump.Event(), new_class()()
    watch = weakref.ref(type(instance))
    with cump.Pool(1) as pool:
        future = pool.submit(return_when_set, event, instance)
        del instance
        gc.collect()
        event.set()
        assert type(future.result()) is watch()
        del future
        assert pool.apply(count_local_classes) == 0
        gc.collect()
        assert watch() is None
