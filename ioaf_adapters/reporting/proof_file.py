"""This module writes a proof: the claims of a report's table, with the examples behind them.

Each row of the table makes one *claim*, which is its best known accuracy. So does each robustness
curve. A claim lists its samples by their digests, with the result of each and its example. The
package `verification` checks claims, and shares no code with this. docs/proofs.md has the format.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import array_file, files, names
from .best_known import lowest_shares, upper_bounds
from .data import SEGMENTATION, Evaluation
from .distances import has_distances
from .examples import Examples
from .notices import warn
from .overstatement import BATCH_DEPENDENT
from .rows import Row
from .same_samples import keys_in
from .table import Overview

FORMAT = 1

# A proof cannot state a task that has one of these traits.
_UNCOVERED_TRAITS = {
    SEGMENTATION: "it is a segmentation",
    "manipulation": "its inputs pass through a manipulation",
    "further inputs": "its model takes further inputs",
}
_UNCOVERED_FINDINGS = {
    BATCH_DEPENDENT: "its model's scores depend on the batch",
    "stateful-model": "its model changes as it is queried",
}
_TO_KEEP_ALL = (
    "To keep them all, pass proof=True to audit or patch_all, or save the proof from the report of "
    "an analysis's own result."
)


def write(overview: Overview, path: Path, permissions_from: files.FilePath | None) -> None:
    """Write the proof to `path`, as `files.write` does, and warn of whatever it lacks.

    Raise a ValueError if it would hold no claim.
    """
    claims = []
    left_out = []
    for name, evaluation in _claimants(overview):
        title = ", ".join(filter(None, [name, names.threat(evaluation)]))
        reason = _why_left_out(evaluation)
        if reason:
            left_out.append(f"{title}, because {reason}")
        else:
            claims.append(_claim(name, title, evaluation))
    if not claims:
        why = f"It leaves out {'; '.join(left_out)}" if left_out else "The report has no accuracy"
        raise ValueError(f"the proof would be empty. {why}")
    for row in left_out:
        warn(f"the proof leaves out {row}")
    proof = {"proof_format": FORMAT, "claims": claims, "left_out": left_out}
    array_file.write(proof, path, permissions_from)


def _claimants(overview: Overview) -> Iterator[tuple[str, Evaluation]]:
    """Yield the model's name and the strongest evaluation of each row, and of each curve."""
    for row in overview.rows:
        name = f"{row.model}, epoch {row.epoch}" if row.epoch else row.model
        yield name, _strongest(row)
    for evaluation in filter(_is_curve, overview.unlisted):
        yield overview.model_of(evaluation) or "model", evaluation


def _strongest(row: Row) -> Evaluation:
    """Each evaluation has been given the others' examples, so one holds all of the row's."""

    def strongest_first(evaluation: Evaluation) -> tuple[bool, float]:
        return evaluation.verdict == "invalid", min(upper_bounds(evaluation), default=2)

    return min(row.evaluations, key=strongest_first)


def _is_curve(evaluation: Evaluation) -> bool:
    return evaluation.eps is None and has_distances(evaluation)


def _why_left_out(evaluation: Evaluation) -> str | None:
    examples = evaluation.examples
    if evaluation.verdict == "invalid":
        return "its accuracy is invalid"
    if not examples or not (evaluation.records or examples.records):
        return "we did not measure its samples"
    if evaluation.norm is None or (evaluation.eps is None and not _is_curve(evaluation)):
        return "its threat model is no known ball"
    for trait in evaluation.task:
        if trait in _UNCOVERED_TRAITS:
            return _UNCOVERED_TRAITS[trait]
    for code in evaluation.finding_codes:
        if code in _UNCOVERED_FINDINGS:
            return _UNCOVERED_FINDINGS[code]
    return examples.why_no_proof


def _claim(name: str, title: str, evaluation: Evaluation) -> dict[str, Any]:
    examples = evaluation.examples or Examples()
    widest_box = [edge if math.isfinite(edge) else None for edge in examples.box]
    errors = vars(evaluation.standard_error).values() if evaluation.standard_error else []
    samples = list(_samples(evaluation, examples))
    lost = sum(map(_lacks_example, samples))
    if lost and not evaluation.random_model:
        warn(
            f"the proof lacks {lost} examples of {title}, so it will not confirm that accuracy. "
            f"{_TO_KEEP_ALL}"
        )
    return {
        "name": name,
        "model": evaluation.model,
        "norm": evaluation.norm,
        "eps": evaluation.eps,
        "bounds": evaluation.bounds or widest_box,
        "targeted": evaluation.targeted,
        "reject": evaluation.reject,
        "margin": evaluation.margin,
        "random": bool(evaluation.random_model),
        "standard_error": max(filter(None, errors), default=0.0),
        "samples": samples,
    }


def _samples(evaluation: Evaluation, examples: Examples) -> Iterator[dict[str, Any]]:
    records: Any = evaluation.records or examples.records
    shares = lowest_shares(evaluation) if evaluation.sample_records else records["robust"]
    is_checked_in_full = evaluation.checked_samples == evaluation.samples
    for key, clean, robust in zip(keys_in(records), records["clean"], shares, strict=True):
        digest, label = key
        sample = {"digest": digest, "label": label, "clean": clean, "robust": robust}
        example = examples.best.get(key)
        if example and is_checked_in_full:  # The sanity checks have no column in the records.
            sample["robust"] = min(robust, example.robust)
        if example and sample["robust"] < 1:
            sample["point"] = example.point
            if example.limits:
                sample["limits"] = example.limits
            if evaluation.eps is None:
                sample["distance"] = example.distance
        yield sample


def _lacks_example(sample: dict[str, Any]) -> bool:
    return sample["robust"] < sample["clean"] and "point" not in sample
