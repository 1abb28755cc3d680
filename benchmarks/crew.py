"""Long-lived worker processes that every row and contender of a group shares.

By default they are forked from a server that has imported torch and never touched CUDA, so they start in
milliseconds.
"""

import faulthandler
import multiprocessing
import os
import threading
from multiprocessing import connection, forkserver

CONTEXT = multiprocessing.get_context("forkserver")


def warm_up():
    """Start the server, which imports torch while the caller does the same."""
    CONTEXT.set_forkserver_preload(["torch"])
    forkserver.ensure_running()


def serve(pipe, links):
    faulthandler.enable()
    pipe.send("started")
    while order := pipe.recv():
        pipe.send(order[0](links, *order[1:]))
        del order


class Crew:
    """`size` processes that run `function(links, *args)` on request.

    `links` is a dict of the queues to measure. They are given at the start because the standard library's
    can't be sent later. Each process has its own copy of the dict, and may keep more in it.
    """

    def __init__(self, size, links, method="forkserver"):
        self.links = links
        self.pipes, self.processes = [], []
        self.leaving = False
        for _ in range(size):
            ours, theirs = CONTEXT.Pipe()
            process = multiprocessing.get_context(method).Process(target=serve, args=(theirs, links))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        threading.Thread(target=self.end_with_first_death, daemon=True).start()
        self.finish(size)  # Nothing is timed while a process is still starting.

    def end_with_first_death(self):
        """The main thread would wait for ever on a dead process's queue."""
        connection.wait([process.sentinel for process in self.processes])
        if not self.leaving:
            os._exit(1)

    def begin(self, function, *args, size=1):
        for pipe in self.pipes[:size]:
            pipe.send((function, *args))

    def finish(self, size=1):
        return [pipe.recv() for pipe in self.pipes[:size]]

    def call(self, function, *args, size=1):
        self.begin(function, *args, size=size)
        return self.finish(size)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self.leaving = True
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            if error:
                process.kill()
            else:
                pipe.send(None)
        for process in self.processes:
            process.join()
