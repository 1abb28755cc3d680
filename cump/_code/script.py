"""Whether a worker can import the parent's main script, and which of its names that import provides."""

from __future__ import annotations

import ast
import dataclasses
import dis
import importlib.util
import os
import sys
import tokenize
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, ModuleType

from cump._compat import cpython, processes


@dataclasses.dataclass(frozen=True)
class Script:
    """A main module that starts its workers under `if __name__ == "__main__"`."""

    path: str
    module_name: str | None  # Set if it was run by `python -m`.
    imported: frozenset[str]  # Names that importing it binds, and the guarded block leaves alone.
    late: frozenset[str]  # Names that the guarded block binds, or that only functions bind.
    is_frozen: bool = False  # A frozen program's worker has run it already, as far as `freeze_support`.

    def run_in(self, module: ModuleType) -> None:
        if self.is_frozen:
            return
        module.__file__ = self.path
        if self.module_name and (spec := importlib.util.find_spec(self.module_name)):
            module.__spec__, module.__package__, module.__loader__ = spec, spec.parent, spec.loader
        exec(_compile(_parse(self.path).body, self.path), vars(module))


def guarded_script(main: ModuleType) -> Script | None:
    """Describe `main`, or return None if it has no file or importing it would run the program again."""
    if getattr(sys, "frozen", False):
        return _frozen_script(main)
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
    frame = _running_frame(main)
    if not any(frame is None or _body_covers(guard, frame.f_lineno) for guard in guards):
        return None

    inside = _bound_names([statement for guard in guards for statement in guard.body], path)
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    for guard in guards:
        guard.body = [ast.copy_location(ast.Pass(), guard)]
    outside = _bound_names(tree.body, path)
    return Script(path, module_name, frozenset(outside - inside), frozenset(inside | (declared - outside)))


def _frozen_script(main: ModuleType) -> Script | None:
    """With no source, the bytecode tells what is bound before the guard, or before `freeze_support`."""
    if not (frame := _running_frame(main)):
        return None
    before: set[str] = set()
    after: set[str] = set()
    bound = before
    for step in dis.get_instructions(frame.f_code):
        if step.opname.startswith("LOAD") and step.argval in ("__main__", "freeze_support"):
            bound = after
        elif step.opname in ("STORE_NAME", "STORE_GLOBAL"):
            bound.add(step.argval)
    imported = frozenset(before - after if bound is after else ())
    late = frozenset(before | after | {name for name in vars(main) if not name.startswith("__")}) - imported
    return Script(frame.f_code.co_filename, None, imported, late, is_frozen=True)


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


def _running_frame(main: ModuleType) -> FrameType | None:
    """The main thread's frame for the module's top level; None once the module has ended."""
    frame = cpython.main_thread_frame()
    stack = list(traceback.walk_stack(frame)) if frame else []
    frames = [f for f, _ in stack if f.f_globals is vars(main) and f.f_code.co_name == "<module>"]
    return frames[-1] if frames else None
