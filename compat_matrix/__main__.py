"""`python -m compat_matrix` runs the chosen pins, records their results and renders the pages."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import environments, render, runner
from .environments import Pin, Unavailable
from .runner import Row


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
    options = parser.parse_args()
    pins = environments.pins()

    def names_beginning(start: str) -> list[str]:
        names = [name for name in pins if name.startswith(start)]
        if not names:
            parser.error(f"there is no pin {start!r}: choose from {', '.join(pins)}")
        return names

    sources: dict[str, str] = {}
    for source in options.source:
        start, separator, path = source.partition("=")
        if not separator:
            parser.error("--source takes PIN=PATH")
        sources |= dict.fromkeys(names_beginning(start), path)
    chosen_names = {name for start in options.pins or [""] for name in names_beginning(start)}
    chosen = [pin for pin in pins.values() if pin.name in chosen_names]
    if options.device == "cuda":  # The cells of TensorFlow and JAX are written for the CPU.
        chosen = [pin for pin in chosen if pin.framework == "torch"]

    is_sound = True
    if not options.render:
        import torch

        if options.device == "cuda" and not options.prepare and not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and torch sees none")
        is_sound = _run_pins(chosen, sources, options)
    render.write()
    return 0 if is_sound else 1


def _run_pins(pins: list[Pin], sources: dict[str, str], options: argparse.Namespace) -> bool:
    """Run and record the pins, and return whether all were installed and no cell failed."""
    from . import subject  # imports torch

    subject.prepare(options.cache)
    commit = environments.commit_of_checkout()  # The first record makes the checkout dirty.

    def run(pin: Pin) -> dict[str, Row]:
        environments.prepare(pin, options.cache, sources)
        if options.prepare:
            return {}
        return runner.run(pin, options.cache, options.device, options.only or "all")

    is_sound = True
    pool = ThreadPoolExecutor(options.jobs)
    try:
        futures = {pin.name: pool.submit(run, pin) for pin in pins}
        for name, future in futures.items():
            try:
                rows = future.result()
            except (Unavailable, RuntimeError) as error:
                print(f"{name}: not run: {error}", flush=True)
                is_sound = False
                continue
            if options.prepare:
                print(f"{name}: ready", flush=True)
                continue
            is_sound &= _show_cells(name, rows)
            if not options.only:
                stamped = {package: {"commit": commit} | row for package, row in rows.items()}
                runner.record(options.device, name, stamped)
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, no further pin may start.
    return is_sound


def _show_cells(name: str, rows: dict[str, Row]) -> bool:
    """Print the number of a pin's cells and each failed one, and return whether none failed."""
    cells = [item for row in rows.values() for item in row["cells"].items()]
    failed = [(attack, cell) for attack, cell in cells if cell["status"] == "failed"]
    print(f"{name}: {len(cells)} cells, {len(failed)} failed", flush=True)
    for attack, cell in failed:
        print(f"  {attack}: {cell}", flush=True)
    return not failed


if __name__ == "__main__":
    sys.exit(main())
