"""Wait sets, the line of senders, tasks and the supervisor, with no fault injected."""

import re

import pytest

from tests.core.build import HERE

CASES = re.findall(r"^    CASE\((\w+)\),", (HERE / "cases.c").read_text(), re.MULTILINE)


@pytest.mark.parametrize("case", CASES)
def test_case(build, case):
    build("plain").run("case", case)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_calls_at_random_keep_the_ledger_sound_and_finish_each_task_once(build, seed):
    returned, cancelled, died, ended = map(int, build("address").run("random-calls", seed, 8000))
    assert min(returned, cancelled, died, ended) > 0


@pytest.mark.parametrize(
    "story", ["deaths", "overrun", "endless limit", "succession", "exit at start", "kill at start"]
)
def test_the_supervisor_replaces_a_worker_or_gives_up_as_its_end_deserves(build, story):
    build("plain").run("supervisor", story)


@pytest.mark.parametrize("what", ["loans", "shared parts", "handles", "watches", "tasks", "senders"])
def test_an_operation_costs_much_the_same_beside_ten_times_as_many(build, what):
    """The cost is the number of basic blocks run. The margin is for searches of a tree."""
    (few,), (many,) = (build("plain").run("cost", what, count) for count in (2_000, 20_000))
    assert 0 < int(many) <= 1.5 * int(few)
