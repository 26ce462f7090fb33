"""Describes the hardware and the versions that a run is made on.

`python -m compat_matrix.machine DEVICE FILE` writes the description as JSON.
"""

import json
import platform
import sys
from pathlib import Path
from typing import Any


def installed_version(package_name: str) -> str | None:
    """Return an attack library's version without importing it, or None if it is not installed."""
    from ioaf_adapters.adapters.registry import integrations  # needs rich and wrapt

    for integration in integrations().values():
        for package in integration.packages:
            if package.name == package_name and package.installed():
                return package.version() or "unknown"
    return None


def hardware(device: str) -> str:
    """Return the name of the GPU or of the processor."""
    import torch

    if device != "cpu":
        return torch.cuda.get_device_name(device)
    description = Path("/proc/cpuinfo")
    if description.exists():
        for line in description.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe(device: str) -> dict[str, Any]:
    import torch

    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU")
    torch.ones(1, device=device).add(1).item()  # a build of torch may have no kernel for this GPU
    return {
        "hardware": hardware(device),
        "gpus": torch.cuda.device_count() if on_gpu else 0,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(describe(sys.argv[1])))
