"""Makes a corrected copy of a library's code, for a defect that lies in the middle of a function.

The copy is compiled from the installed source, so the library itself is never changed. A release
that does not have the faulty statement gets no copy.
"""

import ast
import functools
import inspect
import textwrap
import types


@functools.cache
def reassigned(code: types.CodeType, statement: str, target: str) -> types.CodeType | None:
    """Return the code with the assignment `statement` changed so that it assigns to `target`.

    The result is None unless the source is at hand, and has that statement exactly once.
    """
    try:
        lines, first_line = inspect.getsourcelines(code)
    except OSError:
        return None
    tree = ast.parse(textwrap.dedent("".join(lines)))
    ast.increment_lineno(tree, first_line - 1)  # Tracebacks then point into the library's file.
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
    matches = [node for node in assignments if ast.unparse(node) == statement]
    if len(matches) != 1:
        return None
    (assignment,) = matches
    assignment.targets = [ast.copy_location(ast.Name(target, ast.Store()), assignment)]
    constants = compile(tree, code.co_filename, "exec").co_consts
    return next(value for value in constants if getattr(value, "co_name", "") == code.co_name)
