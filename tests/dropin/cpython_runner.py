"""Runs CPython's multiprocessing tests on cump's classes: `python -m` this, a start method, then test names.

Every spawned child imports this module as its main one, and so has the same classes in place.
"""

import multiprocessing
import sys
import unittest

import cump.multiprocessing

for _name in ("Queue", "SimpleQueue", "JoinableQueue", "Pool", "Process", "Event"):
    setattr(multiprocessing, _name, getattr(cump.multiprocessing, _name))

from test import _test_multiprocessing  # noqa: E402

SUITES = (
    "WithProcessesTestProcess",
    "WithProcessesTestSubclassingProcess",
    "WithProcessesTestQueue",
    "TestSimpleQueue",
    "WithProcessesTestEvent",
    "WithProcessesTestPool",
    "WithProcessesTestPoolWorkerErrors",
    "WithProcessesTestPoolWorkerLifetime",
)

# No start method is set for a child, which has its parent's.
_test_multiprocessing.install_tests_in_module_dict(globals(), multiprocessing.get_start_method(True))


def main(method, part, parts, *excluded):
    """Run every `parts`-th test, from number `part`."""
    global setUpModule, tearDownModule
    del setUpModule, tearDownModule  # They would set the standard library's start method alone.
    cump.multiprocessing.set_start_method(method)
    tests = [
        globals()[suite](name)
        for suite in SUITES
        for name in unittest.defaultTestLoader.getTestCaseNames(globals()[suite])
        if f"{suite.removeprefix('WithProcesses')}.{name}" not in excluded
    ]
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests[int(part) :: int(parts)]))
    print(result.testsRun - len(result.skipped))
    return not result.wasSuccessful()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
