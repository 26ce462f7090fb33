"""Mended copies of a library's functions. The library itself is never changed."""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def with_globals(function: Function, code: types.CodeType | None = None, **names: Any) -> Function:
    """A copy of the function that finds these values under these global names."""
    copy = types.FunctionType(
        code or function.__code__,
        function.__globals__ | names,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def reassigned(code: types.CodeType, statement: str, target: str) -> types.CodeType | None:
    """The code with `statement` assigning to `target` instead, or None if it has no such line."""
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return None
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node) == statement
    ]
    if len(found) != 1:
        return None
    found[0].targets = [ast.copy_location(ast.Name(target, ast.Store()), found[0])]
    module = compile(tree, code.co_filename, "exec")
    return next(each for each in module.co_consts if getattr(each, "co_name", "") == code.co_name)
