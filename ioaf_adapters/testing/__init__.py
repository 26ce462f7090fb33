"""Offers a soundness test for any attack, on small models with known answers.

`check_attack` is meant for the test suite of an attack's author. It needs no data and no training,
and raises `AttackFailure` with each fault that it finds.
"""

from ._check import AttackFailure, check_attack

__all__ = ["AttackFailure", "check_attack"]
