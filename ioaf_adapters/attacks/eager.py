"""Compiled models, run eagerly so that we see their operations and they compile nothing anew."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch


def eagerly() -> AbstractContextManager[object]:
    is_possible = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")  # 2.6
    return torch.compiler.set_stance("force_eager") if is_possible else nullcontext()
