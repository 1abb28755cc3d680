"""Keeps a pool's workers running: replaces the ones that end, and kills the ones that overrun."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any

from cump import _core
from cump._errors import WorkerDied
from cump._pool import pool_worker
from cump._pool.pool_dispatch import Dispatcher
from cump._pool.pool_task import PoolEnded, TaskTimeout
from cump._pool.pool_worker import Post, Rules
from cump._process import output, tree
from cump._process.death import Death
from cump._process.process import SupervisedProcess
from cump._process.settings import HOST, Settings

StartWorker = Callable[[Settings, Callable[..., None], tuple[Any, ...]], SupervisedProcess]

_STARTS = 3  # A worker that is killed this many times in a row before it is ready will never be.
_RECHECK = 0.5  # Seconds between looks at whether the pool has failed.
_TIME_TO_LEAVE = 5.0  # Seconds that an idle worker gets to exit by itself.


@dataclasses.dataclass
class Worker:
    settings: Settings
    post: Post
    process: SupervisedProcess
    attempt: int
    overrun: int = 0  # The tag of the task for which it was killed.

    def __str__(self) -> str:
        return f"worker {self.settings.index} (pid {self.process.pid})"


def _died(text: str, death: Death, kind: type[WorkerDied] = WorkerDied) -> WorkerDied:
    error = kind(text)
    error.exitcode = death.exitcode
    error.__cause__ = death.error.unpack() if death.error else None
    return error


class Supervisor:
    def __init__(
        self, dispatcher: Dispatcher, rules: Rules, initargs: tuple[Any, ...], start_worker: StartWorker
    ) -> None:
        self.workers: list[Worker] = []
        self._dispatcher = dispatcher
        self._rules = rules
        self._initargs = initargs
        self._start_worker = start_worker
        self._patience = 0.0
        self._alarm = os.eventfd(0, os.EFD_CLOEXEC)
        self._alarm_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="cump-pool-supervisor", daemon=True)

    def start(self, plan: Sequence[Settings], when_ended: Callable[[], None]) -> None:
        self._when_ended = when_ended
        try:
            for settings in plan:
                self.workers.append(self._start(settings, 1))
            self._dispatcher.collector.start()
            self._thread.start()
        except BaseException:
            self._wind_up()
            raise

    def _start(self, settings: Settings, attempt: int) -> Worker:
        post = Post(settings.index + 1, settings.device == HOST, _core.new_flag(), _core.new_flag())
        arguments = (self._dispatcher.lines, post, self._initargs, self._rules)
        self._dispatcher.desks[post.lane] = post.desk
        return Worker(settings, post, self._start_worker(settings, pool_worker.serve, arguments), attempt)

    def terminate(self, *, gently: bool = False) -> None:
        """End the workers; `gently` lets idle ones run their exit handlers."""
        if gently and self._dispatcher.is_idle and not self._dispatcher.failure and self.is_ready():
            self._patience = _TIME_TO_LEAVE
            self._dispatcher.close()
        self._dispatcher.refuse(PoolEnded("the pool was terminated before this task had finished"))
        with self._alarm_lock:
            if self._alarm >= 0:
                os.eventfd_write(self._alarm, 1)
        self.join()

    def join(self) -> None:
        if threading.current_thread() not in (self._thread, self._dispatcher.collector):
            self._thread.join()

    def is_ready(self, timeout: float = 0) -> bool:
        """Whether every worker has run the initializer. It waits for the first that has not."""
        waiting = [worker for worker in list(self.workers) if not worker.post.ready.wait(0)]
        return not waiting or (waiting[0].post.ready.wait(timeout) and len(waiting) == 1)

    def _run(self) -> None:
        try:
            while self.workers and not self._dispatcher.failure:
                sentinels = {worker.process.sentinel: worker for worker in self.workers}
                fired = connection.wait([self._alarm, *sentinels], self._kill_overruns())
                for sentinel, worker in sentinels.items():
                    if sentinel in fired and not self._dispatcher.failure:
                        self._succeed(worker)
        except BaseException as error:
            self._dispatcher.refuse(error)
        finally:
            self._wind_up()

    def _kill_overruns(self) -> float:
        """Return how long until another task can have overrun."""
        limit = self._rules.task_timeout
        if not limit:
            return _RECHECK
        wait = min(limit, _RECHECK)
        for worker in self.workers:
            now = time.monotonic_ns()  # Before the look, so that the task was surely running then.
            tag, since, _ = worker.post.desk.read()
            left = limit - (now - since) / 1e9
            if tag and left > 0:
                wait = min(wait, left)
            elif tag and not worker.overrun and worker.process.pid and worker.process.is_alive():
                worker.overrun = tag
                _core.kill_tree(worker.process.pid)
        return wait

    def _succeed(self, worker: Worker) -> None:
        """Settle what a worker that has ended leaves behind, and start its replacement."""
        dispatcher = self._dispatcher
        death = worker.process.death()
        tag, last_taken, _ = worker.post.desk.read()
        was_ready = worker.post.ready.wait(0)
        output.drain()
        if tag and tag == worker.overrun:
            limit = f"the task_timeout of {self._rules.task_timeout:g} s"
            text = f"{dispatcher.describe(tag)} ran past {limit}, so {worker} was killed"
            dispatcher.fail(tag, _died(text, death, TaskTimeout))
        elif tag:
            dispatcher.retry_or_fail(
                tag, _died(f"while running {dispatcher.describe(tag)}, {worker} {death}", death)
            )
        elif death.error and not last_taken:  # Its replacement would get no further.
            dispatcher.refuse(death.error.unpack())
        elif not was_ready and (death.exitcode >= 0 or worker.attempt == _STARTS):
            dispatcher.refuse(_died(f"before it was ready, {worker} {death}", death))

        position = self.workers.index(worker)
        if dispatcher.failure or dispatcher.is_done:
            del self.workers[position]
        else:
            self.workers[position] = self._start(worker.settings, 1 if was_ready else worker.attempt + 1)
        worker.process.release()

    def _wind_up(self) -> None:
        try:
            tree.end([worker.process for worker in self.workers], patience=self._patience)
        finally:
            self._dispatcher.finish()
            for worker in self.workers:
                with contextlib.suppress(ValueError):
                    worker.process.release()
            self.workers = []
            self._initargs = ()
            with self._alarm_lock:
                os.close(self._alarm)
                self._alarm = -1
            self._when_ended()
