"""A soundness test for any attack, on small models with known answers."""

from ._check import AttackFailure, check_attack

__all__ = ["AttackFailure", "check_attack"]
