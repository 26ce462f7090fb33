"""Finds the user's line at which a gradient is taken, also in code that AutoGraph has rewritten."""

import sys
from collections.abc import Iterator
from types import FrameType

from ...core.bytecode.frames import stack_from
from ...core.origins import is_installed, is_plumbing
from ...evaluation.grouping import Source
from ...evaluation.identity import Site
from ..unaccounted import source_at

_REWRITTEN = "__autograph_generated_file"


def programs_source() -> Source:
    """Return the innermost line of the user's own, or else of the installed package that runs."""
    lines = list(_running_lines(stack_from(sys._getframe(1))))
    of_the_user = [line for line in lines if not is_installed(line[0])]
    path, number, function = (of_the_user or lines or [("<unknown>", 0, "unknown")])[0]
    if not function.isidentifier():  # It is a script's top level, or a lambda.
        function = "input gradient"
    return source_at(Site(path, number, route=0), function)


def _running_lines(frames: list[FrameType]) -> Iterator[tuple[str, int, str]]:
    """Yield the file, the line and the function of each frame that is not plumbing."""
    for depth, frame in enumerate(frames):
        if is_plumbing(str(frame.f_globals.get("__name__"))):
            continue
        path = frame.f_code.co_filename
        if _REWRITTEN in path:
            yield from _as_written(path, frame.f_lineno, frames[depth:])
        else:
            yield path, frame.f_lineno, frame.f_code.co_name


def _as_written(path: str, line: int, callers: list[FrameType]) -> Iterator[tuple[str, int, str]]:
    """Yield the origin of a rewritten line. AutoGraph's caller holds the function with its map."""
    for caller in callers:
        if caller.f_code.co_name == "converted_call":
            source_map = getattr(caller.f_locals.get("converted_f"), "ag_source_map", {})
            origin = source_map.get((path, line))
            if origin:
                yield origin.loc.filename, origin.loc.lineno, origin.function_name or "<lambda>"
                return
