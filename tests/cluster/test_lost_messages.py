"""A named domain that ends with undelivered messages says so, once."""

import os
import subprocess
import sys
import uuid

import pytest

import cump
from tests.support.processes import PATIENCE, fresh_environment, run_python


@pytest.fixture
def connect():
    return f"import cump; cump.connect('test {uuid.uuid4()}'); "


@pytest.fixture
def start():
    """Runs a program to its end, and then keeps the process until its input is closed."""

    def start(program):
        command = [sys.executable, "-c", f"{program}; print(flush=True); import sys; sys.stdin.read()"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(command, env=fresh_environment(), text=True, **pipes)
        assert process.stdout.readline()
        return process

    return start


def last_words(process):
    return process.communicate(timeout=PATIENCE)[1]


PUT = "cump.Queue(name='clips').put_many([1, 2])"


def test_one_line_gives_each_queue_its_count_and_the_remedy(connect):
    more = "cump.Queue(name='a\\x1b[2J\\nb').put(1); empty = cump.Queue(name='empty')"
    (line,) = run_python("-c", f"{connect}{PUT}; {more}").stderr.splitlines()
    assert "2 in 'clips'" in line
    assert "1 in 'a\\x1b[2J\\nb'" in line
    assert "empty" not in line
    assert "python -m cump hold" in line


@pytest.mark.parametrize(
    "program",
    [
        f"{PUT}; cump.Queue(name='clips').get_many(2)",
        "unnamed = cump.Queue(); unnamed.put(1)",
        "news = cump.Broadcast(name='news'); news.put(1)",
    ],
)
def test_nothing_is_said_unless_a_named_queue_has_messages(connect, program):
    assert run_python("-c", connect + program).stderr == ""


@pytest.mark.usefixtures("torch")
def test_the_version_that_a_stream_keeps_is_no_lost_message(connect):
    program = (
        "import torch; stream = cump.WeightStream(name='w', keep=True); stream.send({'w': torch.ones(1)})"
    )
    assert run_python("-c", connect + program).stderr == ""


def test_a_process_trees_own_domain_says_nothing():
    assert run_python("-c", f"import cump; {PUT}").stderr == ""


def test_only_the_last_to_leave_says_it(connect, start):
    holder = start(connect + "pass")
    assert run_python("-c", connect + PUT).stderr == ""
    assert "2 in 'clips'" in last_words(holder)


def test_of_those_that_leave_together_exactly_one_says_it(connect, start):
    processes = [start(connect + PUT) for _ in range(4)]
    for process in processes:
        process.stdin.close()
        process.stdin = None
    assert "".join(map(last_words, processes)).count("8 in 'clips'") == 1


def put_in_children():
    import multiprocessing

    for kind in (cump.Process, multiprocessing.get_context("fork").Process):
        child = kind(target=cump.Queue(name="clips").put, args=(os.getpid(),))
        child.start()
        child.join()


def test_children_leave_it_to_the_parent_that_outlasts_them(connect):
    program = f"{connect}from {__name__} import put_in_children; put_in_children()"
    (line,) = run_python("-c", program).stderr.splitlines()
    assert "2 in 'clips'" in line


@pytest.mark.parametrize("writer_is_killed", [False, True])
def test_an_observer_neither_counts_nor_says_it(start, writer_is_killed):
    name = f"test {uuid.uuid4()}"
    writer = start(f"import cump; cump.connect({name!r}); {PUT}")
    observer = start(f"from cump._transport.domain import *; observe(address_of({name!r}))")
    if writer_is_killed:
        writer.kill()
    assert ("2 in 'clips'" in last_words(writer)) != writer_is_killed
    assert last_words(observer) == ""
