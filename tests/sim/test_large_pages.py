"""A kernel with 64 KiB pages."""

import contextlib
import os
import subprocess
from pathlib import Path

import numpy as np

import cump
from tests.sim.machine import PATIENCE, Peer, Server
from tests.sim.messages import put_numbered, take_numbered


def exchange():
    assert os.sysconf("SC_PAGESIZE") == 65536
    q = cump.Queue()
    for number in (1, 2, 3):  # These senders' ready words lie in one page.
        put_numbered(q, number) if number == 2 else Peer(put_numbered, q, number).join()
    take_numbered(q, 1, 2, 3)
    q.put(np.arange(70_001))
    assert np.array_equal(q.get(), np.arange(70_001))


def test_messages_pass_and_every_call_takes_whole_pages(sim_driver, tmp_path, monkeypatch):
    source, library = Path(__file__).with_name("large_pages.c"), tmp_path / "large_pages.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with contextlib.closing(Server(sim_driver)) as server:
        server.run(exchange, {}, 3 * PATIENCE)
