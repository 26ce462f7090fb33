"""The command line of the matrix."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import environments, render, runner
from .environments import Unavailable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m compat_matrix", description="Runs the pins, records them and renders the table."
    )
    parser.add_argument("pins", nargs="*", help="names or beginnings of names; by default, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cache", type=Path, default=environments.default_cache())
    parser.add_argument("--jobs", type=int, default=2, help="pins that run at once")
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        metavar="PIN=PATH",
        help="a local folder to install the pin from, or the interpreter of a pin that needs one",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--prepare", action="store_true", help="only install, for use offline")
    mode.add_argument("--render", action="store_true", help="only render the recorded results")
    mode.add_argument("--only", metavar="ATTACK", help='run one attack, or "quick"; record nothing')
    return parser


def main() -> int:
    parser = _parser()
    options, pins = parser.parse_args(), environments.pins()
    if any("=" not in each for each in options.source):
        parser.error("--source takes PIN=PATH")
    sources = dict(each.split("=", 1) for each in options.source)
    for wanted in [*options.pins, *sources]:
        if not any(name.startswith(wanted) for name in pins):
            parser.error(f"there is no pin {wanted!r}: choose from {', '.join(pins)}")
    chosen = [pins[name] for name in pins if name.startswith(tuple(options.pins) or "")]
    sources = {name: sources[key] for key in sources for name in pins if name.startswith(key)}
    if not options.render:
        import torch

        from . import subject

        if options.device == "cuda" and not options.prepare and not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and torch sees none")
        subject.prepare(options.cache)

    def work(pin: environments.Pin) -> Any:
        try:
            environments.prepare(pin, options.cache, sources)
            if not options.prepare:
                return runner.run(pin, options.cache, options.device, options.only or "all")
        except (Unavailable, RuntimeError) as error:
            return error
        return {}

    sound = True
    with ThreadPoolExecutor(options.jobs) as pool:
        chosen = [] if options.render else chosen
        for pin, result in zip(chosen, pool.map(work, chosen), strict=True):
            sound &= _tell(pin.name, result)
            if isinstance(result, dict) and result and not options.only:
                runner.record(options.device, pin.name, result)
    render.write()
    return 0 if sound else 1


def _tell(name: str, result: Any) -> bool:
    if isinstance(result, Exception):
        print(f"{name}: not run: {result}", flush=True)
        return False
    cells = [item for row in result.values() for item in row["cells"].items()]
    failed = [(attack, cell) for attack, cell in cells if cell["status"] == "failed"]
    print(f"{name}: " + (f"{len(cells)} cells, {len(failed)} failed" if result else "ready"))
    for attack, cell in failed:
        print(f"  {attack}: {cell}")
    sys.stdout.flush()
    return not failed


if __name__ == "__main__":
    sys.exit(main())
