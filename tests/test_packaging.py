"""A wheel built from the sdist works away from the checkout, and an unbuilt checkout explains itself."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.processes import ROOT, fresh_environment

BUILD_OUTPUTS = shutil.ignore_patterns("*.so", "cump-keeper", "__pycache__")


def python(*argv, cwd, check=True):
    """Run an interpreter that finds nothing of the checkout through its folder or PYTHONPATH."""
    env = fresh_environment({"PYTHONPATH": "", "CFLAGS": "-g0"})
    result = subprocess.run([sys.executable, *argv], cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def build(kind, source):
    python("-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=source)
    (built,) = (source / "dist").iterdir()
    return built


def exported_names(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    linker_names = {"_init", "_fini", "_edata", "_end", "__bss_start"}
    return {line.split()[-1] for line in listing.splitlines()} - linker_names


@pytest.mark.timeout(400)
def test_a_wheel_built_from_the_sdist_runs_the_demo_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    pytest.importorskip("numpy", minversion="2")
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("cump", "csrc"):
        shutil.copytree(ROOT / folder, source / folder, ignore=BUILD_OUTPUTS)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    sdist = build("sdist", source)
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    wheel = build("wheel", tmp_path / sdist.name.removesuffix(".tar.gz"))

    with zipfile.ZipFile(wheel) as archive:
        shipped = set(archive.namelist())
    modules = {str(path.relative_to(source)) for path in (source / "cump").rglob("*.py")}
    assert modules | {"cump/py.typed", "cump/_core.pyi"} <= shipped

    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    assert os.access(site / "cump" / "cump-keeper", os.X_OK)
    (library,) = (site / "cump").glob("_core*.so")
    assert exported_names(library) == {"PyInit__core"}
    assert python("-c", "import cump; print(cump._core.__file__)", cwd=site).stdout.strip() == str(library)
    assert "Every value was right." in python("-m", "cump", "demo", "--device", "cpu", cwd=site).stdout


def test_importing_an_unbuilt_checkout_says_what_to_do(tmp_path):
    shutil.copytree(ROOT / "cump", tmp_path / "cump", ignore=BUILD_OUTPUTS)
    result = python("-S", "-c", "import cump", cwd=tmp_path, check=False)
    assert "ImportError: cump's C extension is not built" in result.stderr
    assert "pip install -e ." in result.stderr
