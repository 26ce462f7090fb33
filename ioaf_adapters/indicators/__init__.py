"""Looks for signs that an attack failed for another reason than the model's robustness.

Each of Pintor et al.'s indicators of attack failure, I1 to I6, has a module with a `RULE` (see
`rule.py`). The other modules make findings about an evaluation's set-up and about the cause of a
failure, and run our counter-attack. None of them knows an attack library.
"""
