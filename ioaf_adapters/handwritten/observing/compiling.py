"""Tells whether `torch.compile` is at work, so that our hooks stand aside.

The compiler would otherwise trace our observation of the program into the program's graph. From
torch 2.4 on, PyTorch answers that question itself. Older releases need private interfaces, and must
also be told to skip our packages.
"""

from typing import Any

import torch
import wrapt

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_HOOKED_PACKAGES = ("ioaf_adapters.handwritten", "ioaf_adapters.patching")


def _is_compiling_on_old_torch() -> bool:
    """Also return True inside a compiled function, and while one is run on fake tensors."""
    if torch._utils.is_compiling():
        return True
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
    callback = set_callback(None)
    set_callback(callback)
    return callback is not None or getattr(torch._guards._TLS, "tracing_context", None) is not None


def _exempt_our_hooks(skipped_files: Any) -> None:
    """Keep the compiler from compiling our hook on `nn.Module.__call__`, again and again."""
    for package in _HOOKED_PACKAGES:
        skipped_files.add(package)


if _RELEASE >= (2, 4):
    is_compiling = torch.compiler.is_compiling
else:
    is_compiling = _is_compiling_on_old_torch
    _RULES = "trace_rules" if _RELEASE >= (2, 3) else "skipfiles"
    wrapt.register_post_import_hook(_exempt_our_hooks, f"torch._dynamo.{_RULES}")
