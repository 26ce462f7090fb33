"""Parses and checks the kinds of arguments that several subcommands take."""

import argparse
import math
import os
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

from ..reporting import files


def why_not_written(
    outputs: Mapping[str, files.FilePath | None], inputs: Mapping[str, str]
) -> str | None:
    """Say if an output cannot be written, or would overwrite an input or another output.

    `outputs` maps what a message calls each file to its path, and `inputs` does the reverse.
    """
    purposes = {os.path.realpath(path): purpose for path, purpose in inputs.items()}
    for purpose, path in outputs.items():
        if path is None:
            continue
        reason = files.why_unwritable(Path(path))
        if reason:
            return f"{path} cannot be written: {reason}"
        real_path = os.path.realpath(path)
        if real_path in purposes:
            return f"{path} is {purposes[real_path]}, and would be overwritten"
        purposes[real_path] = purpose
    return None


# Each of these functions parses the value of one kind of option.


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        message = f"{text!r} is not a number, such as 0.3 or 8/255"
        raise argparse.ArgumentTypeError(message) from None


def positive(text: str) -> float:
    value = number(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def bounds(text: str) -> list[float]:
    edges = [number(edge) for edge in text.split(",")]
    if len(edges) != 2 or edges[0] >= edges[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not LOW,HIGH, such as 0,1")
    return edges


def name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text
