"""debugpy, the debugger of VS Code, stops at a breakpoint in a worker."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import PATIENCE, fresh_environment, wait_until

pytest.importorskip("debugpy")

JOB = """import cump
def work(rank):
    print("in the worker")
if __name__ == "__main__":
    cump.spawn(work)
"""


class Client:
    """An editor's side of the Debug Adapter Protocol, for one process."""

    def __init__(self, port, cleanup):
        link = cleanup.enter_context(wait_until(lambda: self._dial(port), "the debugger to listen"))
        self._stream = cleanup.enter_context(link.makefile("rwb"))
        self._numbers = itertools.count(1)

    @staticmethod
    def _dial(port):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), PATIENCE)

    def send(self, command, **arguments):
        request = {"seq": next(self._numbers), "type": "request", "command": command, "arguments": arguments}
        text = json.dumps(request)
        self._stream.write(f"Content-Length: {len(text)}\r\n\r\n{text}".encode())
        self._stream.flush()

    def expect(self, name):
        """The body of the next event or response of this name."""
        while header := self._stream.readline():
            self._stream.readline()
            message = json.loads(self._stream.read(int(header.partition(b":")[2])))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")
        pytest.fail(f"the debugger hung up before {name}")

    def attach(self, configuration, script):
        self.send("initialize", adapterID="debugpy")
        self.send("attach", **configuration)
        self.expect("initialized")
        self.send("setBreakpoints", source={"path": str(script)}, breakpoints=[{"line": 3}])
        self.send("configurationDone")


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_tree(job):
    if job.poll() is None:
        kill_all([*psutil.Process(job.pid).children(recursive=True), job])
        job.wait()


def test_a_breakpoint_in_a_worker_is_hit(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(JOB)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    debugger = ["-Xfrozen_modules=off", "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client"]
    with contextlib.ExitStack() as cleanup:
        job = subprocess.Popen([sys.executable, *debugger, script], env=fresh_environment())
        cleanup.callback(kill_tree, job)
        parent = Client(port, cleanup)
        parent.attach({"subProcess": True}, script)
        while True:  # The resource tracker is offered too.
            offer = parent.expect("debugpyAttach")
            worker = Client(port, cleanup)
            worker.attach(offer, script)
            if "cump._process" in " ".join(psutil.Process(offer["subProcessId"]).cmdline()):
                break
        thread = worker.expect("stopped")["threadId"]
        worker.send("stackTrace", threadId=thread)
        top = worker.expect("stackTrace")["stackFrames"][0]
        assert (top["name"], top["line"]) == ("work", 3)
        # A child to which no editor has attached would wait for one after the job has ended.
        cleanup.callback(kill_all, psutil.Process(job.pid).children(recursive=True))
        worker.send("continue", threadId=thread)
        assert job.wait(PATIENCE) == 0
