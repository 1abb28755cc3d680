"""Child processes and fresh interpreters for tests, each under a deadline."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil

ROOT = Path(__file__).resolve().parents[2]

# Seconds to wait for something that must happen. Only a failing test waits this long.
PATIENCE = 60


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.005)
    return value


def is_gone(pid):
    """Whether the process has ended. A zombie has: a container's init may never reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sleep_forever():
    while True:
        time.sleep(3600)


def die():
    """End this process with no chance to clean up."""
    os.kill(os.getpid(), signal.SIGKILL)


def fresh_environment(extra=None):
    """The environment of an interpreter that can import `tests` and has a domain of its own."""
    env = {name: value for name, value in os.environ.items() if name != "CUMP_DOMAIN"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return env | (extra or {})


def run_python(*argv, env=None, timeout=PATIENCE, check=True):
    """Run a fresh interpreter in its own domain and process group, and return a CompletedProcess.

    Output goes to files, so a descendant that outlives the interpreter can't hold the call up.
    """
    command = [sys.executable, *map(str, argv)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            command,
            env=fresh_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        hung = False
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            if hung := process.poll() is None:
                process.send_signal(signal.SIGPWR)  # A test's body then prints where it is.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        finally:
            if hung := hung or process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0)
        err.seek(0)
        result = subprocess.CompletedProcess(command, process.returncode, out.read(), err.read())
    output = f"\n--- stdout\n{result.stdout}\n--- stderr\n{result.stderr}"
    assert not hung, f"still running after {timeout} s{output}"
    assert not check or result.returncode == 0, f"exit code {result.returncode}{output}"
    return result


def run_script(source, *argv, **options):
    """Run `source` as the main script of a fresh interpreter. Options are those of `run_python`."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        return run_python(script, *argv, **options)


def run_function(function, *args, **options):
    """Call a module-level function with literal arguments in a fresh interpreter."""
    name = function.__name__
    return run_python("-c", f"from {function.__module__} import {name}; {name}(*{args!r})", **options)


def in_fresh_interpreter(test=None, /, **env):
    """Decorate a test whose body needs a process and a domain of its own. Its arguments must be literals."""
    if test is None:
        return functools.partial(in_fresh_interpreter, **env)

    @functools.wraps(test)
    def wrapper(**arguments):
        name = test.__name__
        show_stacks = "import faulthandler, signal; faulthandler.register(signal.SIGPWR)"
        body = f"from {test.__module__} import {name}; {name}.__wrapped__(**{arguments!r})"
        run_python("-c", f"{show_stacks}; {body}", env=env)

    return wrapper


class Children:
    """Starts standard library processes, and kills those still running when the block ends."""

    def __init__(self):
        self._started = []
        self._pipes = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self._started:
            process.kill()
            process.join()
            process.close()
        for pipe in self._pipes:
            pipe.close()

    def start(self, target, *args, method="spawn", env=None):
        process = multiprocessing.get_context(method).Process(target=target, args=args)
        with mock.patch.dict(os.environ, env) if env else contextlib.nullcontext():
            process.start()
        self._started.append(process)
        return process

    def converse(self, target, *args, **options):
        """Start `target(pipe, *args)`, and return the process and the other end of the pipe.

        The pipe orders a test's steps without the library under test, and raises EOFError if the child dies.
        """
        ours, theirs = multiprocessing.Pipe()
        self._pipes.append(ours)
        with theirs:
            return self.start(target, theirs, *args, **options), ours

    def join(self, *processes, exitcode=0):
        for process in processes:
            process.join(PATIENCE)
            assert process.exitcode == exitcode, f"{process} should have ended with {exitcode}"

    def run(self, target, *args, exitcode=0, **options):
        """Start a child and wait for its end."""
        process = self.start(target, *args, **options)
        self.join(process, exitcode=exitcode)
        return process

    def kill(self, process):
        process.kill()
        self.join(process, exitcode=-signal.SIGKILL)
