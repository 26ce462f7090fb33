"""Carries out `ioaf run`, which watches a whole program and its child processes without editing it.

`launch.py` runs the program, `process.py` watches each of its processes, and `conclusion.py` joins,
saves and shows what they have seen. `scorings.py` finds out how the program scores its results.
"""
