"""`python -m cump top`, pointed at this process."""

import os
import re

import cump
from cump._cli import top
from tests.actors.models import Plain
from tests.support.processes import PATIENCE, die, run_python


def test_top_shows_actors_pools_and_resident_models(torch, gate):
    cump.resident("embeddings", lambda: torch.zeros(3 << 20, dtype=torch.uint8))
    with cump.Actor(Plain, (gate,), name="speech") as actor, cump.Pool(2) as pool:
        assert isinstance(pool.submit(die).exception(PATIENCE), cump.WorkerDied)
        pool.ready()
        _calls = [*map(actor.remote.in_fours, range(4)), *map(actor.remote.stop, range(3))]
        gate.await_arrival()
        text = run_python("-m", "cump", "top", os.getpid(), "--count", 1, "--interval", 0.05).stdout
        gate.open()
    cump.evict("embeddings")
    for row in (
        r"speech actor 1/1 2 1 0 4 2\.5 0",
        r"\S+ pool 2/2 0 0 0 1 1\.0 1",
        r"embeddings 3(\.\d)? MiB",
    ):
        assert re.search(f"^{row.replace(' ', ' +')}$", text, re.MULTILINE), text


def test_the_rate_and_the_batch_size_are_those_since_the_last_view():
    with cump.Actor(Plain, name="speech") as actor:
        actor.remote.echo().result(PATIENCE)
        before = cump.stats() | {"time": 10}
        for future in list(map(actor.remote.in_fours, range(8))):
            future.result(PATIENCE)
        view = top._with_rates(cump.stats() | {"time": 12}, before)
    (figures,) = (pool for pool in view["pools"] if pool["name"] == "speech")
    assert (figures["finished_per_s"], figures["batch_size"]) == (4, 4)
