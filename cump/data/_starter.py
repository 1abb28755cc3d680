"""Starting a loader's workers, and their replacements."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from cump import _core
from cump._code.pickler import TO_WORKER
from cump._errors import Error
from cump._latch import Latch
from cump._process import settings, signals
from cump._process.process import SupervisedProcess
from cump._tasks import life
from cump._tasks.crew import Crew
from cump._tasks.failures import died
from cump._tasks.start import Start
from cump._tasks.worker import Role
from cump._torch import torch_loader
from cump._transport import domain
from cump._transport.interrupts import is_interruption
from cump.data import _worker
from cump.multiprocessing.pool import start_worker

POLICY = TO_WORKER._replace(is_drop_in=True)


class Starter:
    """The supervisor asks it for each worker, but only the loop's own thread starts one.

    On any other, a fork could copy a lock that the training step holds, such as a random generator's.
    """

    crew: weakref.ref[Crew]
    find_start: weakref.WeakMethod[Callable[[int], tuple[Any, ...]]]  # The rest of a worker's arguments.

    def __init__(
        self, recipe: torch_loader.Recipe, method: str, role: Role, *, retries: int, can_retry: bool
    ) -> None:
        domain.ensure()
        self._recipe, self._method, self._role = recipe, method, role
        self._retries, self._can_retry = retries, can_retry
        self._start = Start(recipe, POLICY, [False] * recipe.num_workers) if method == "spawn" else None
        self.starts = 0
        self.asked, self._taken = _core.new_flag(True), _core.new_flag(True)
        self._requests: list[Callable[[], SupervisedProcess]] = []
        self._answers: list[SupervisedProcess | Exception] = []
        self._answered = Latch()

    def __call__(self, place: settings.Settings, handle: _core.Worker, version: int) -> SupervisedProcess:
        if self.starts < place.count:
            return self._launch(place, handle)
        crew = self.crew()
        assert crew and crew.last_death
        name, death, *_ = crew.last_death
        if not self._can_retry:
            raise died(f"{name} {death}{self.advice}", death)
        watches = _core.WaitSet()
        self._answered.clear()
        self._taken.command(_core.CLEAR)
        watches.add(self._taken, 0, 0)
        watches.add(crew.pool, 0, 0)
        self._requests.append(functools.partial(self._launch, place, handle))
        self.asked.command(_core.SET)
        watches.poll(None)
        try:
            self._requests.pop()
        except IndexError:  # The loop has taken the request, and only the crew can end what it starts.
            self._answered.wait()
            if isinstance(answer := self._answers.pop(), Exception):
                raise answer from None
            return answer
        raise Error("the loader has ended")

    @property
    def is_asked(self) -> bool:
        """The supervisor is waiting for a replacement, and meanwhile sees no other death."""
        return bool(self._requests)

    def serve(self) -> None:
        """Start the replacement that is wanted, if any."""
        taken: list[Callable[[], SupervisedProcess]] = []
        answer: SupervisedProcess | Exception = Error(
            "the loader was interrupted as it replaced a worker; start a new epoch"
        )
        try:
            self.asked.command(_core.CLEAR)
            taken += map(list.pop, [self._requests] if self._requests else [])
            if taken:
                answer = taken[0]()
        except Exception as error:
            if is_interruption(error):
                raise
            answer = error
        finally:
            if taken:
                self._answers += [answer]
                self._answered.set()
                self._taken.command(_core.SET)

    def _launch(self, place: settings.Settings, handle: _core.Worker) -> SupervisedProcess:
        find_start = self.find_start()
        assert find_start
        recipe = self._start.for_worker(False) if self._start else self._recipe
        work = (handle, False, self._role, _worker.Loading, recipe, place.index, *find_start(place.index))
        with signals.held(signals.OF_JOB if self._method == "fork" else ()):
            process = start_worker(self._method, place, life.serve, work)
        self.starts += 1
        if self.starts == place.count and not self._can_retry:
            self._start = None
        return process

    @property
    def advice(self) -> str:
        if self._retries and not self._can_retry:
            return "\nThis iterable dataset has no exact state to resume from, so retries= does not apply."
        is_helped = not self._retries and not self._recipe.is_iterable
        return "\nWith retries=1, cump.data.DataLoader would replace it, and go on." if is_helped else ""
