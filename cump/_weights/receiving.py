"""A receiver's side of one version."""

from __future__ import annotations

import array
import contextlib
import logging
import os
import pickle
import queue
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from cump import _core
from cump._errors import Error, ProducerDied, ShutDown
from cump._transport import devices
from cump._transport.interrupts import is_interruption
from cump._weights import buckets, state
from cump._weights.buckets import PIECE_WORDS, Deadline
from cump._weights.loading import Loading, Target
from cump._weights.route import Inbox
from cump._weights.state import Contents

_PAIRING = 0.001  # Seconds for which a full bucket on a GPU waits for the other.
_ABANDONED = "the sender of the weights died or gave up part-way"
_log = logging.getLogger("cump")


class _Abandoned(Exception):
    """The sender has given the version up, or has died."""


class _Version:
    """All that the sender waits on, and the buckets, are in `held` alone, where no traceback keeps them."""

    whole: bytes | None
    device = _core.HOST
    _serial = 0

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._streams = inbox, buckets.Streams()
        self._may_pair = self._is_lent = self.is_over = False
        self.held: dict[Any, Any] = {}

    def join(self, deadline: Deadline, gpus: Callable[[], set[int]] | None) -> None:
        """Wait for a version to begin. `gpus` are those that this receiver is ready to read from.

        A version is kept before it is announced, and its sender waits for all who get the announcement. So a
        kept one is taken only once it is known that no announcement is on its way here.
        """
        held, announcements = self.held, self._inbox.announcements
        held["kept"] = self._inbox.find_kept()
        if held["kept"] and _core.await_end(held["kept"][0], None) and self._inbox.is_quiet():
            self._serial, self.number, self.whole, held["loads"] = held.pop("kept")
            return
        del held["kept"]
        try:
            held["news"] = announcements.get(True, deadline.left)
        except queue.Empty as error:
            if isinstance(error, ProducerDied):
                raise ProducerDied("the sender of the weights has died. The target is unchanged") from error
            raise TimeoutError(f"no version of the weights was sent within {deadline.timeout} s") from None
        held["token"], held["replies"], held["way"], held["loads"] = held["news"][:4]
        self._serial, self.number, self.whole = held.pop("news")[4:]
        held["replies"].keep_private()
        held["token"].keep_private()
        if not held["way"]:
            return
        held["channel"], held["alive"], wants_host, gpu = held.pop("way")
        self.device = next((own for own in (gpus or set)() if buckets.gpu_name(own) == gpu), _core.HOST)
        if gpus and gpu and self.device == _core.HOST:
            wants_host.command(_core.SET)
        held["buckets"] = held.pop("channel").subscribe().keep_private()
        held["watches"] = _core.WaitSet()
        held["watches"].add(held["buckets"], 0, 0)
        held["watches"].add(held.pop("alive").keep_private(), _core.ITS_END, 1)
        if self._is_stale():
            raise _Abandoned
        del held["token"]

    def _is_stale(self) -> bool:
        return 1 in self.held["watches"].poll(0)

    def next(self) -> Contents:
        """Wait until `held["loads"]` has more pieces, and return the news that comes with them.

        Processes take turns on a GPU, and each change costs half as much as a bucket's copy. So two buckets
        that come close together are given back together, and the sender fills both in one turn. Not so where
        emptying one keeps this thread busy, since the sender can then fill the other meanwhile.
        """
        held = self.held
        if "buckets" not in held:
            self.is_over = True
            return Contents([], [], [])
        if self._may_pair and "token" in held and "earlier" not in held:
            held["earlier"] = held["token"]
        else:
            self.give_back()
        was_stale = False
        while True:
            try:
                turn = _PAIRING, None, False, False, None
                held["token"], held["loads"], news, self.is_over, self._is_lent = held["buckets"][turn]
                break
            except (queue.Empty, ShutDown):
                self.give_back()
                if was_stale:
                    raise _Abandoned from None
            was_stale = 1 in held["watches"].poll(None)
        if held["buckets"].read().dropped:  # A bucket was lost with its sender's GPU work.
            raise _Abandoned
        if held["loads"]:  # Letting go of a bucket between its turns would set a fence.
            held[held["loads"][0][0].id] = held["loads"]
        return Contents(*news)

    def list_pieces(self) -> list[bytes]:
        return [load[1] for load in self.held["loads"]]

    def empty(
        self, load: int, pieces: Any, tensors: list[Any], dtypes: list[str], converted: Mapping[int, Any]
    ) -> None:
        device, began = self.held["loads"][load][0].device, time.monotonic()
        self._streams.note_current(device)
        buckets.copy(self.held["loads"][load][0], pieces, tensors, dtypes, converted)
        self._may_pair = device != _core.HOST and time.monotonic() - began < _PAIRING

    def give_back(self) -> None:
        self._streams.drain()
        self.held.pop("token", None)
        self.held.pop("earlier", None)

    def check_read(self) -> None:
        """A sender that has given up may have changed the weights that it lent."""
        self._streams.drain()
        if self._is_lent and self._is_stale():
            raise _Abandoned

    def _reply(self, refusal: str) -> None:
        if "replies" in self.held:
            with contextlib.suppress(Error):
                self.held.pop("replies")[None, None, None, None] = os.getpid(), refusal

    def accept(self) -> None:
        self._inbox.serial, self._inbox.number = self._serial, self.number
        self._reply("")
        self.give_back()

    def close(self, error: BaseException | None) -> None:
        self._streams.drain()
        if error and self._serial:  # It is refused for good.
            self._inbox.serial = self._serial
        self._reply(f"{type(error).__name__}: {error}" if error else "it stopped reading")
        if "buckets" in self.held:
            with contextlib.suppress(Error):
                self.held["buckets"].command(_core.UNSUBSCRIBE)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error if isinstance(error, Exception) and not is_interruption(error) else None)


def _refuse_next(inbox: Inbox, deadline: Deadline, error: Exception) -> None:
    """Each load stands for one version, whose sender would otherwise wait for this receiver."""
    if deadline.left > 0 and not inbox.announcements.qsize():
        _log.warning("the next version of the weights will be refused: %r", str(error))
    while True:
        version = _Version(inbox)
        try:
            with contextlib.suppress(TimeoutError, Error, ValueError, queue.Empty):
                version.join(deadline, None)
            return version.close(error)
        except _Abandoned:
            version.close(None)
        finally:
            version.held.clear()


def load(inbox: Inbox, value: Any, timeout: float | None, *, strict: bool) -> int:
    deadline = Deadline(timeout)
    try:
        target = Target(value, inbox.layout)
    except Exception as error:
        if not is_interruption(error):
            _refuse_next(inbox, deadline, error)
        raise
    inbox.layout = target.layout
    while True:
        loading, version = Loading(target, strict=strict), _Version(inbox)
        try:
            with version:
                version.join(deadline, lambda: target.gpus)
                loading.begin(version.whole)
                while not version.is_over:
                    if (news := version.next()).names:
                        loading.match(news, [])
                    for number, pieces in enumerate(version.list_pieces()):
                        loading.has_written = True
                        version.empty(number, pieces, loading.tensors, loading.dtypes, loading.converted)
                version.check_read()
                loading.finish()
                version.accept()
                return int(version.number)
        except _Abandoned:
            if loading.has_written:
                raise ProducerDied(f"{_ABANDONED}. {loading.state}") from None
        except buckets.Resized as error:
            raise RuntimeError(f"{error}. {loading.state}") from None
        finally:
            version.held.clear()  # No Python code, so no signal's handler can come first.
            if loading.has_written:
                loading.note_writes()


def _assemble(version: _Version) -> Iterator[state.Row]:
    contents = Contents(*pickle.loads(version.whole)[0]) if version.whole else Contents([], [], [])
    made: list[Any] = []  # Only the one that is being filled is kept.
    device = torch.device(devices.name(version.device))

    def make_next() -> Any:
        shape, dtype = contents.shapes[len(made)], contents.dtypes[len(made)]
        made.append(None)
        if type(dtype) is bytes:
            return state.undump(dtype, version.device)
        return torch.empty(shape, dtype=state.dtype_named(dtype), device=device)

    def end_turn() -> None:
        """At once, since the caller may never ask for more."""
        version.check_read()
        if version.is_over:
            version.accept()
        version.give_back()

    while not version.is_over:
        contents.extend(version.next())
        tables = [array.array("q", pieces) for pieces in version.list_pieces()]
        if not tables:
            end_turn()
        for load, table in enumerate(tables):
            for at in range(0, len(table), PIECE_WORDS):
                number, size, start, nbytes, _ = piece = table[at : at + PIECE_WORDS]
                while len(made) < number:  # It is empty or pickled, so it has no piece.
                    yield contents.names[len(made)], make_next()
                if start == 0:
                    made[number] = make_next()
                version.empty(load, piece, made, contents.dtypes, {})
                if table is tables[-1] and at + PIECE_WORDS == len(table):
                    end_turn()
                if start + nbytes == size:
                    done, made[number] = [made[number]], None
                    yield contents.names[number], done.pop()
    while len(made) < len(contents.names):
        yield contents.names[len(made)], make_next()


def tensors(inbox: Inbox, timeout: float | None, ended: list[bool]) -> Generator[tuple[Any, Any], None, None]:
    """Adds to `ended` once it has yielded a whole version."""
    deadline, has_yielded = Deadline(timeout), False
    while True:
        version = _Version(inbox)
        try:
            with version:
                version.join(deadline, buckets.gpus_in_use)
                for pair in state.rebuild(_assemble(version)):
                    has_yielded = True
                    yield pair
                    del pair
                ended.append(True)
                return
        except _Abandoned:
            if has_yielded:
                raise ProducerDied(
                    f"{_ABANDONED}. Whatever took the tensors so far now mixes two versions"
                ) from None
        finally:
            version.held.clear()
