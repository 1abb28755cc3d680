import importlib.util
import os
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.sim.machine import Server
from tests.support.processes import ROOT


@pytest.fixture(scope="session")
def sim_driver(tmp_path_factory):
    """The folder in which the simulated driver was built."""
    folder = tmp_path_factory.mktemp("driver")
    sources = sorted(Path(__file__).with_name("driver").glob("*.c"))
    flags = ["-std=c11", "-D_GNU_SOURCE", "-g", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"]
    include = runpy.run_path(str(ROOT / "setup.py"))["cuda_include"]()
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, *flags, f"-I{include}", *sources, "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="package")
def sim_server(sim_driver):
    server = Server(sim_driver)
    yield server
    server.close()


@pytest.fixture
def no_cuda_in_torch():
    """For a test that imports torch, whose CUDA runtime can't start on the simulated driver."""
    if importlib.util.find_spec("torch") and importlib.import_module("torch").version.cuda:
        pytest.skip("torch is built for CUDA")
