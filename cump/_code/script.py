"""Whether a worker can import the parent's main script, and which of its names that import provides."""

from __future__ import annotations

import ast
import dataclasses
import dis
import importlib.util
import os
import tokenize
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

from cump._compat import cpython, processes


@dataclasses.dataclass(frozen=True)
class Script:
    """A main module that starts its workers under `if __name__ == "__main__"`."""

    path: str
    module_name: str | None  # Set if it was run by `python -m`.
    imported: frozenset[str]  # Names that importing it binds, and the guarded block leaves alone.
    late: frozenset[str]  # Names that the guarded block binds, or that only functions bind.

    def run_in(self, module: ModuleType) -> None:
        module.__file__ = self.path
        if self.module_name and (spec := importlib.util.find_spec(self.module_name)):
            module.__spec__, module.__package__, module.__loader__ = spec, spec.parent, spec.loader
        exec(_compile(_parse(self.path).body, self.path), vars(module))


def guarded_script(main: ModuleType) -> Script | None:
    """Describe `main`, or return None if it has no file or importing it would run the program again."""
    module_name = getattr(getattr(main, "__spec__", None), "name", None)
    file = getattr(main, "__file__", None)
    if not file or (module_name or "").rpartition(".")[2] == "__main__":
        return None
    path = os.path.normpath(os.path.join(processes.original_folder(), file))
    if not os.path.isfile(path):
        return None
    try:
        tree = _parse(path)
    except (OSError, SyntaxError, ValueError):
        return None

    guards = list(_guards(tree))
    line = _running_line(vars(main))
    if not any(line is None or _body_covers(guard, line) for guard in guards):
        return None

    inside = _bound_names([statement for guard in guards for statement in guard.body], path)
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    for guard in guards:
        guard.body = [ast.copy_location(ast.Pass(), guard)]
    outside = _bound_names(tree.body, path)
    return Script(path, module_name, frozenset(outside - inside), frozenset(inside | (declared - outside)))


def names_used(code: CodeType, operations: Collection[str]) -> set[str]:
    """The names on which `code` itself, without its nested functions, performs one of `operations`."""
    return {step.argval for step in dis.get_instructions(code) if step.opname in operations}


def _parse(path: str) -> ast.Module:
    with tokenize.open(path) as source:
        return ast.parse(source.read(), path)


def _compile(statements: list[ast.stmt], path: str) -> CodeType:
    return compile(ast.Module(statements, []), path, "exec", dont_inherit=True)


def _bound_names(statements: list[ast.stmt], path: str) -> set[str]:
    # The loop makes a `break` legal, for a guard that sat in one.
    loop = ast.fix_missing_locations(ast.While(ast.Name("_", ast.Load()), [ast.Pass()], []))
    loop.body += [s for s in statements if not (isinstance(s, ast.ImportFrom) and s.module == "__future__")]
    return names_used(_compile([loop], path), ("STORE_NAME", "STORE_GLOBAL"))


def _guards(node: ast.AST) -> Iterator[ast.If]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and _holds_only_in_main(child.test):
            yield child
        elif not isinstance(child, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _guards(child)


def _holds_only_in_main(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_holds_only_in_main, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _body_covers(guard: ast.If, line: int) -> bool:
    return guard.body[0].lineno <= line <= (guard.body[-1].end_lineno or line)


def _running_line(namespace: dict[str, Any]) -> int | None:
    """The line of the module's top level that the main thread is in; None once the module has ended."""
    frame = cpython.main_thread_frame()
    stack = list(traceback.walk_stack(frame)) if frame else []
    lines = [n for f, n in stack if f.f_globals is namespace and f.f_code.co_name == "<module>"]
    return lines[-1] if lines else None
