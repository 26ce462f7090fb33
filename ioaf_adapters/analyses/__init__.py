"""The analyses that a user asks for: repair, search, the checks, curves, and a verdict on examples.

Each has a folder, whose `__init__` holds its public function. That function makes a `Task` of its
arguments and a `Problem` of the task (arguments.py), spends its queries on the problem, and adds
the result to the open reports (evaluations.py). It imports what needs torch only when it is
called, so that importing the package does not import torch.

The types below are those of the public functions' arguments.
"""

from typing import Any, Literal

Norm = Literal["Linf", "L2", "L1", "L0"] | str | float
Bounds = tuple[Any, Any] | None
