"""Makes up the evaluations of large studies, and lists what a user does with their reports.

The evaluations are plain data, so thousands take a moment to make. The test of linear time and
benchmarks/large_reports.py both use them.
"""

import contextlib
import io
import random
from dataclasses import replace
from pathlib import Path

from ioaf_adapters.cli import main
from ioaf_adapters.reporting import Accuracy, Report, with_findings

_STORED = Report.load(Path(__file__).parent / "formats" / "report-1-scored-by.json").evaluations[0]
_EPS = 0.1


def evaluation(samples, *, run=0, scores=0, first_sample=0, eps=_EPS, steps=10, **fields):
    """Return an evaluation of PGD, which breaks more of its samples as eps grows.

    `scores` seeds the model's clean margins, and `run` seeds the attack's luck. `fields` replace
    those of the evaluation.
    """
    numbers = range(first_sample, first_sample + samples)
    model_draws = random.Random(f"scores {scores} {first_sample}")
    attack_draws = random.Random(f"run {run}")
    clean_margins = [round(model_draws.uniform(0.1, 5), 4) for _ in numbers]
    margins = [round(clean - eps * attack_draws.uniform(15, 25), 4) for clean in clean_margins]
    survived = [float(margin > 0) for margin in margins]
    records = {
        "id": [f"{number:012x}" for number in numbers],
        "label": [row % 10 for row in range(samples)],
        "clean": [1.0] * samples,
        "reported": survived,
        "best_point": survived,
        "margin": margins,
        "clean_margin": clean_margins,
        "distance": [eps] * samples,
    }
    made_up = replace(
        _STORED,
        attack="PGD",
        settings={"eps": eps, "alpha": eps / 4, "steps": steps},
        eps=eps,
        samples=samples,
        records=records,
        accuracy=Accuracy.of(records),
        curves=[],
    )
    return with_findings(made_up, [], **fields)


def _on_own_model(index, samples, **fields):
    return evaluation(samples, run=index, scores=index, model=f"{index:08x}", **fields)


def _growing_eps(index):
    return _EPS + index / 10_000


# Each study has a function of an evaluation's index and its number of samples.
STUDIES = {
    "models": _on_own_model,
    "values of eps": lambda index, samples: evaluation(samples, run=index, eps=_growing_eps(index)),
    "nearest examples": lambda index, samples: _on_own_model(index, samples, minimum_norm=True),
    "attacks": lambda index, samples: evaluation(samples, run=index, steps=index + 2),
    "seeds": lambda index, samples: evaluation(samples, run=index),
    "reruns": lambda index, samples: evaluation(samples, own_queries=index),
    "shards": lambda index, samples: evaluation(samples, run=index, first_sample=index * samples),
    "model settings": lambda index, samples: evaluation(
        samples, run=index, scores=index, model_settings=f"{index:08x}"
    ),
    "unseen model settings": lambda index, samples: evaluation(samples, run=index, scores=index),
    "models with their own attacks": lambda index, samples: _on_own_model(
        index, samples, steps=index + 2
    ),
    "epochs with their own eps": lambda index, samples: _on_own_model(
        index, samples, eps=_growing_eps(index), epoch=index + 1, training_run="training"
    ),
}


def evaluations_of(study, count, samples):
    """Return so many evaluations of one of the `STUDIES`."""
    return [STUDIES[study](index, samples) for index in range(count)]


def operations(evaluations, folder):
    """Return a function for each thing that is done with a report of these evaluations."""
    report = Report(evaluations)
    path = folder / "report.json"
    report.save(path)
    single_reports = [Report([single]) for single in evaluations]

    def compare():
        with contextlib.redirect_stdout(io.StringIO()):
            main(["compare", str(path), str(path)])

    return {
        "make": lambda: Report(evaluations),
        "save": lambda: report.save(path),
        "load": lambda: Report.load(path),
        "combine": lambda: Report.combine(single_reports),
        "combine with itself": lambda: Report.combine([report, report]),
        "compare": compare,
        "text": lambda: str(report),
        "Markdown": report.to_markdown,
        "LaTeX": report.to_latex,
        "CSV": report.to_csv,
        "page": report.to_html,
    }
