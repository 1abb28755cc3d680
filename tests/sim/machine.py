"""Processes that see the simulated driver.

The dynamic loader reads LD_LIBRARY_PATH only when a program starts, and a fresh interpreter is slow to import
NumPy. So one interpreter starts with the path set, loads neither cump nor the driver, and forks on request:

    pytest ----request----> server --fork--> the test's body
    the test's body --request--^   `-fork--> a peer, which the body drives step by step

Every process ends as an interpreter normally does. With SIM_QUICK_EXIT set, it runs its exit handlers and
skips the teardown after them, which is most of a short process's cost.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import inspect
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil

from tests.support.processes import fresh_environment, wait_until

PATIENCE = 20
PR_SET_CHILD_SUBREAPER = 36
PRELOADED = (
    "numpy",
    "numpy.testing",
    "pytest",
    "asyncio",
    "multiprocessing.resource_tracker",
    "queue",
    "cupy",
)


class PeerFailed(AssertionError):
    """A peer raised, died or hung."""


def _pickled(function, args):
    """cloudpickle takes any `.data` for a use of cump.data, if that is loaded, and so would import torch."""
    hidden = {name: sys.modules.pop(name) for name in ["cump.data"] if name in sys.modules}
    try:
        return cloudpickle.dumps((function, args))
    finally:
        sys.modules.update(hidden)


class Peer:
    """Runs a function in another process of the machine.

    A generator function runs to its next `yield` at each `step`. Any other runs whole, at `join`.
    """

    def __init__(self, function, *args, env=None, _base_env=os.environ):
        env = {**_base_env, **(env or {})}
        self._server = Path(env["SIM_SERVER"])
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(self._server / "socket"))
            self._connection = Connection(client.detach())
        self._connection.send(env)
        self.pid = self._connection.recv()
        self._connection.send_bytes(_pickled(function, args))

    def begin_step(self, value=None):
        """Resume the function, whose `yield` evaluates to `value`."""
        self._connection.send(value)

    def finish_step(self, timeout=PATIENCE):
        """What the function yields or returns next."""
        if not self._connection.poll(timeout):
            os.kill(self.pid, signal.SIGUSR2)
            raise PeerFailed(f"process {self.pid} is still running after {timeout} s")
        try:
            succeeded, outcome = self._connection.recv()
        except (EOFError, ConnectionError):
            raise PeerFailed(f"process {self.pid} ended with {self.wait()}") from None
        if not succeeded:
            raise PeerFailed(f"process {self.pid} raised:\n{outcome}")
        return outcome

    def step(self, value=None):
        self.begin_step(value)
        return self.finish_step()

    def leave(self):
        """Let the process exit normally, and don't wait for it."""
        self._connection.close()

    def wait(self):
        """The process's exit code."""
        status = self._server / f"exit-{self.pid}"
        return int(wait_until(lambda: status.exists() and status.read_text(), "a process to end", PATIENCE))

    def join(self, timeout=PATIENCE):
        """Take the last step, let the process exit, and return the function's result."""
        self.begin_step()
        result = self.finish_step(timeout)
        self.leave()
        assert self.wait() == 0
        return result

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert self.wait() == -signal.SIGKILL
        self.leave()


class Server:
    """pytest's end of the fork server."""

    def __init__(self, driver_folder):
        # A socket's path must be short, which pytest's folders are not.
        self._folder = Path(tempfile.mkdtemp(prefix="cump-sim-"))
        self._env = fresh_environment(
            {
                "LD_LIBRARY_PATH": os.pathsep.join(
                    filter(None, [str(driver_folder), os.environ.get("LD_LIBRARY_PATH")])
                ),
                "SIM_SERVER": str(self._folder),
                "OPENBLAS_NUM_THREADS": "1",
            }
        )
        self._env["PYTHONPATH"] += os.pathsep + str(Path(__file__).with_name("site"))
        self._env.pop("CUDA_VISIBLE_DEVICES", None)
        with socket.create_server(str(self._folder / "socket"), family=socket.AF_UNIX) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as machine; machine.serve({listener.fileno()})"],
                env=self._env,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )

    def close(self):
        self._process.communicate()
        shutil.rmtree(self._folder)

    def _survivors(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def run(self, function, env, timeout):
        """Run a function on a new machine. Nothing may misuse the driver, write to stderr or stay behind."""
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            machine = Path(name)
            for folder in ("gates", "memory"):
                (machine / folder).mkdir()
            try:
                body = Peer(function, env={"SIM_MACHINE": name, **env}, _base_env=self._env)
                with contextlib.closing(body._connection):
                    result = body.join(timeout)
                wait_until(lambda: not self._survivors(), "every process to end", PATIENCE)
            finally:
                for survivor in self._survivors():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        survivor.kill()
                output = (machine / "stderr").read_text()
                print(output, end="", file=sys.stderr)
            assert not output, "a process wrote to stderr"
            return result


def simulated(test=None, /, *, timeout=3 * PATIENCE, **env):
    """Run a test's body on a machine of its own, with these environment variables."""
    if test is None:
        return functools.partial(simulated, timeout=timeout, **env)
    # By value, the body keeps pytest's rewritten assertions.
    cloudpickle.register_pickle_by_value(sys.modules[test.__module__])

    @functools.wraps(test)
    def run(sim_server, **parameters):
        sim_server.run(functools.partial(test, **parameters), env, timeout)

    fixture = inspect.Parameter("sim_server", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([fixture, *inspect.signature(test).parameters.values()])
    return run


def _record_exits(*signal_info):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            Path(os.environ["SIM_SERVER"], f"exit-{pid}").write_text(str(os.waitstatus_to_exitcode(status)))


def serve(listener_fd):
    """Fork for each connection, until pytest closes this process's standard input."""
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    if sys.dont_write_bytecode:  # Every child imports cump, which must not be compiled each time.
        sys.pycache_prefix, sys.dont_write_bytecode = os.environ["SIM_SERVER"], False
    # Orphans, the keeper among them, stay below this process, where a test's end can find them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, _record_exits)
    with socket.socket(fileno=listener_fd) as listener:
        while True:
            # A signal that comes just before the call is handled only after it.
            if not (ready := select.select([listener, sys.stdin], [], [], 0.1)[0]):
                continue
            if sys.stdin in ready:
                return
            connection = Connection(listener.accept()[0].detach())
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection, contextlib.suppress(EOFError, ConnectionError):
        _become_peer(connection)
        _obey(connection)


def _become_peer(connection):
    env = connection.recv()
    os.environ.clear()
    os.environ.update(env)
    with Path(env["SIM_MACHINE"], "stderr").open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    if "SIM_QUICK_EXIT" in env:
        atexit.register(os._exit, 0)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    Path(env["SIM_SERVER"], f"exit-{os.getpid()}").unlink(missing_ok=True)
    connection.send(os.getpid())


def _steps(request):
    function, args = pickle.loads(request)
    result = function(*args)
    if inspect.isgenerator(result):
        result = yield from result
    yield result


def _obey(connection):
    steps = _steps(connection.recv_bytes())
    while True:
        value = connection.recv()
        try:
            reply = True, steps.send(value)
        except BaseException:
            reply = False, traceback.format_exc()
        connection.send(reply)
