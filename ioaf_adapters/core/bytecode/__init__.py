"""Reads what a function of the user's may do from its bytecode, without running it.

We read bytecode because the source is not reliable: `python -c` has none, and a file may be edited
while it runs.

- `instructions` lists a function's instructions in one form for Python 3.10 to 3.14. No other
  module of ours imports `dis`.
- `names` says which attributes and variables a function uses, and whether it returns a result.
- `writes` says which objects a function may change in place.
- `frames` reads the stack of a thread, and the variables of a function that is running.

The model walker (`core/walker`) uses these to find a model's state. `evaluation/outlook` uses the
instructions to tell whether a program is about to train on an attack's results.
"""
