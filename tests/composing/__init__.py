"""Writes random hand-written evaluations, runs them under `ioaf run`, and judges its report.

A loop is composed from the parts that papers' code is made of, under random variable names. The
modules write it as lines of source text, in which `$name` stands for a variable that is named last.
None of them knows how `ioaf run` reads a program.
"""

from .judging import OUTCOMES, Judgement, judge, run
from .loops import Loop, compose, script

# These seeds measure how well `ioaf run` reads programs that it was not developed on. To work on a
# failure, find one like it with a seed below 100.
HELD_OUT_SEEDS = range(1001, 1011)
LOOPS_PER_SEED = 100

__all__ = [
    "HELD_OUT_SEEDS",
    "LOOPS_PER_SEED",
    "OUTCOMES",
    "Judgement",
    "Loop",
    "compose",
    "judge",
    "run",
    "script",
]
