"""Builds the C tests, and a keeper to match, from the sources of the core."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "csrc"
CORE_FOLDERS = ("ledger", "member", "memory", "memory/host", "channel", "pool", "pool/dispatch")
CORE = [source for folder in CORE_FOLDERS for source in sorted((SOURCES / folder).glob("*.c"))]
SKIPPED = 77

FLAGS = ["-std=gnu11", "-g1", "-pthread", "-D_GNU_SOURCE", "-DCUMP_TESTING", "-U_FORTIFY_SOURCE"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]
LOW_LIMITS = [
    "-DCUMP_MAX_PROCESSES=31U",
    "-DCUMP_MAX_QUEUES=2000U",
    "-DCUMP_MAX_BLOCKS=3000U",
    "-DCUMP_MAX_HOLDS=10000U",
    "-DCUMP_MAX_MESSAGES=2500U",
    "-DCUMP_MAX_SEGMENTS=900U",
    "-DCUMP_MAX_TASKS=1000U",
]
VARIANTS = {
    "plain": ["-O1"],
    "address": ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *LOW_LIMITS],
    "thread": ["-Og", "-fsanitize=thread", *LOW_LIMITS],
}
WRAPPED = re.findall(r"^WRAP\([^,]+, (\w+),", (HERE / "faults.c").read_text(), re.MULTILINE)


def _cc(*arguments):
    result = subprocess.run([os.environ.get("CC", "cc"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Build:
    def __init__(self, variant, folder):
        self._variant, self._folder = variant, folder
        self._flags = [*FLAGS, *WARNINGS, *VARIANTS[variant], f"-I{SOURCES}"]
        groups = [sorted(HERE.glob("*.c")), sorted(SOURCES.glob("keeper/*.c")), CORE]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            tests, keeper, core = [list(objects) for objects in [pool.map(self._compile, g) for g in groups]]
        self.harness = self._link("harness", *tests, *core)
        self.keeper = self._link("cump-keeper", *keeper, *core, self._object_of(HERE / "faults.c"))

    def _object_of(self, source):
        return self._folder / f"{source.parent.parent.name}-{source.parent.name}-{source.stem}.o"

    def _compile(self, source):
        is_counted = self._variant == "plain" and source in CORE
        counting = ["-fsanitize-coverage=trace-pc"] if is_counted else []
        _cc(*self._flags, *counting, "-c", source, "-o", self._object_of(source))
        return self._object_of(source)

    def _link(self, name, *objects):
        _cc(*self._flags, *(f"-Wl,--wrap={call}" for call in WRAPPED), *objects, "-o", self._folder / name)
        return self._folder / name

    def _launcher(self):
        """Older sanitizers can't cope with all the address randomisation of newer kernels."""
        command = ["setarch", platform.machine(), "-R"]
        works = (
            shutil.which("setarch")
            and subprocess.run([*command, "true"], capture_output=True).returncode == 0
        )
        return command if works and self._variant != "plain" else []

    def run(self, test, *arguments, keeper=None):
        """Run one C test, which has its own watchdog, and return the words that it printed."""
        command = [*self._launcher(), self.harness, keeper or self.keeper, test, *map(str, arguments)]
        with tempfile.TemporaryDirectory() as logs:  # A keeper has no standard error to report on.
            options = f"log_path={logs}/report:exitcode=99:print_stacktrace=1"
            env = os.environ | {f"{tool}SAN_OPTIONS": options for tool in ("A", "UB", "T")}
            result = subprocess.run(command, env=env, capture_output=True, text=True)
            reports = "".join(path.read_text() for path in Path(logs).iterdir())
        if result.returncode == SKIPPED:
            pytest.skip(result.stderr)
        assert result.returncode == 0 and not reports, result.stderr + reports
        return result.stdout.split()
