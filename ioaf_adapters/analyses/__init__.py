"""What we do when asked: repair, search, the checks, and a verdict on given examples."""

from collections.abc import Callable
from typing import Any, Literal

Norm = Literal["Linf", "L2", "L1", "L0"] | str | float
Reject = int | Callable[[Any], Any] | None
Bounds = tuple[Any, Any] | None
