"""What a run is made on. `python -m compat_matrix.machine DEVICE FILE` writes it as JSON."""

import json
import platform
import sys
from pathlib import Path
from typing import Any


def hardware(device: str) -> str:
    import torch

    if device != "cpu":
        return torch.cuda.get_device_name(device)
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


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
