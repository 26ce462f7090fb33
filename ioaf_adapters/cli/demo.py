"""`ioaf demo`: five everyday evaluations, and how far each accuracy is too high."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import torch
from rich.console import Console
from rich.table import Column, Table

from .. import zoo
from ..mitigations import Rescaled
from ..patching.api import audit, status
from ..reporting import Evaluation, Report
from ..reporting.advice import split
from ..reporting.answer import points
from ..reporting.terminal import show_details
from ..reporting.wording import spaced
from .demo_attacks import ATTACKS

_SAMPLES = 200
_WIDTH = 100


def run() -> Report:
    libraries = [name for name in ATTACKS if status()[name] != "absent"]
    if not libraries:
        raise ModuleNotFoundError(
            "the demo needs an attack library: pip install foolbox, or this package's [all] extra"
        )
    # Models this small gain nothing from threads, which on a busy machine wait for each other.
    torch.set_num_threads(1)
    x, y = (part[:_SAMPLES] for part in zoo.mnist("test"))
    robust, distilled = zoo.load("adversarial"), zoo.load("distilled")
    cases = [
        ("adversarial", robust, 0.16, 1),
        ("adversarial", robust, 0.16, 10),
        ("adversarial", robust, 0.08, 20),
        ("distilled", distilled, 0.1, 20),
        ("Rescaled(distilled)", Rescaled(distilled), 0.1, 100),
    ]
    headings = "model", "eps", "attack", "accuracy", "points too high", "verdict"
    columns = (Column(each, overflow="fold") for each in headings)  # an ellipsis is not ASCII
    table, evaluations = Table(*columns, box=None, pad_edge=False), list[Evaluation]()
    for (name, model, eps, steps), library in zip(cases, itertools.cycle(libraries)):
        torch.manual_seed(0)
        np.random.seed(0)
        with audit(name=name, pictures=True) as seen, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the libraries' notes about their other back ends
            ATTACKS[library](model, x, y, eps, steps)
        evaluations += seen.report.evaluations
        attack = "FGSM" if steps == 1 else f"PGD-{steps}"
        attack = f"APGD-{steps}" if library == "autoattack" else attack
        table.add_row(name, f"{eps:g}", f"{library} {attack}", *_cells(evaluations[-1]))
    console = Console(width=None if Console().is_terminal else _WIDTH, highlight=False)
    console.print(
        f"Five evaluations on {_SAMPLES} MNIST digits under Linf, and a counter-attack on each:\n"
    )
    console.print(table, "")
    for finding in evaluations[3].findings:
        if code := split(finding.message)[1]:
            console.print(
                f"The fourth has the finding {finding.code}. The fifth follows its advice:"
            )
            console.print(f"  {code}\n")
    first = evaluations[0]
    triggered = {code: first.indicators[code] for code in first.triggered}
    shortened = replace(first, indicators=triggered, scored_by=None)  # to fit one screen
    show_details(shortened, "the first in detail")
    return Report(evaluations)


def _cells(evaluation: Evaluation) -> tuple[str, str, str]:
    least = evaluation.overstatement.interval[0] if evaluation.overstatement else 0
    size = f"at least {points(least)}" if least else "none found"
    return f"{evaluation.accuracy.best_point:.1%}", size, spaced(evaluation.verdict)
