"""Code from a module that is loaded, but that a worker can't import by its name."""

import textwrap

import pytest

from tests.support.processes import run_python, run_script

PLUGIN = """
    import dataclasses, threading

    calls = []
    lock = threading.Lock()

    @dataclasses.dataclass
    class Item:
        value: int

    def double(item):
        calls.append(item)
        return Item(item.value * 2), len(calls)

    def locked():
        with lock:
            return len(calls)
"""

LOADERS = {
    "by its path": """
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = plugin = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
    """,
    "by exec": """
        sys.modules[name] = plugin = types.ModuleType(name)
        exec(open(path).read(), vars(plugin))
    """,
    "from a folder that has left the path": """
        sys.path.append(os.path.dirname(path))
        import plugin
        sys.path.pop()
    """,
}


def run_with_plugin(tmp_path, loader, name, body, *, worker_loads=False):
    (tmp_path / "plugin.py").write_text(textwrap.dedent(PLUGIN))
    start = "import importlib.util, os, sys, types\nimport cump\nname, path = sys.argv[1:]\n"
    load = f"if {worker_loads} or __name__ == '__main__':{LOADERS[loader]}\n"
    return run_script(f"{start}{load}if __name__ == '__main__':{body}", name, tmp_path / "plugin.py")


CALLS = """
    with cump.Pool(1) as pool:
        for count in (1, 2):
            assert pool.apply(plugin.double, (plugin.Item(count),)) == (plugin.Item(2 * count), count)
        print(pool.submit(plugin.locked).exception() or pool.apply(plugin.locked))
"""


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        *((loader, "plugin") for loader in LOADERS),
        ("by its path", "no.such.package"),
        ("by its path", "json.plugin"),
        ("by its path", "wave"),  # Importing this name gives another module.
    ],
)
def test_its_functions_and_classes_go_by_value(tmp_path, loader, name):
    assert "reads 'lock', which can't be pickled" in run_with_plugin(tmp_path, loader, name, CALLS).stdout


def test_a_worker_that_has_loaded_it_too_uses_its_own(tmp_path):
    assert run_with_plugin(tmp_path, "by its path", "plugin", CALLS, worker_loads=True).stdout == "2\n"


def test_under_pytests_importlib_mode_a_tests_function_is_a_target_and_its_class_a_message(tmp_path):
    source = """
        import dataclasses
        import cump.multiprocessing as mp

        @dataclasses.dataclass
        class Item:
            value: int

        def work(q):
            assert q.get() == Item(1)
            q.put(Item(2))

        def test_it():
            q = mp.Queue()
            q.put(Item(1))
            process = mp.Process(target=work, args=(q,))
            process.start()
            process.join()
            assert (process.exitcode, q.get(timeout=0)) == (0, Item(2))
    """
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "test_it.py").write_text(textwrap.dedent(source))
    arguments = ["--import-mode=importlib", f"--rootdir={tmp_path}", tmp_path / "checks"]
    assert "1 passed" in run_python("-m", "pytest", *arguments).stdout
