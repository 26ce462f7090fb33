"""`ioaf verify` scores a proof's adversarial examples again, on the reviewer's model and data.

This module has the command line and prints the outcome. The package `verification` decides it.
"""

import argparse
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import sources
from ..reporting import names, tell
from ..reporting.answer import counted
from ..reporting.notices import encodable, printable
from ..sources.errors import explained

if TYPE_CHECKING:  # These import torch.
    from ..sources.subject import Subject
    from ..verification.check import Check
    from ..verification.proof import Claim, Proof

_DOES_NOT_HOLD = 1
_BAD_FILE = 2
_LISTED_SAMPLES = 10
_WIDTH = 100
_IF_NONE_IS_FOUND = (
    "DATA must have the very inputs that were attacked, in the units and the range above. Those "
    "are normalised only if eps was: otherwise give the pixels, and let MODEL normalise them. See "
    "also --layout and --divide-by."
)


def add_command(commands: Any) -> None:
    """Declare the subcommand and its arguments."""
    parser = commands.add_parser(
        "verify",
        help="check a proof on your own model and data",
        description="Score the adversarial examples of a proof again, and print the accuracy that "
        "they establish.",
        epilog="The status is 0 if every claim holds, 1 if one does not, and 2 for a bad file.",
    )
    parser.add_argument("proof", metavar="PROOF", help="a file from --proof or save_proof")
    sources.add_arguments(parser)
    group = parser.add_argument_group("what is checked")
    group.add_argument("--name", help="the model to check, if the proof is about several")
    group.add_argument("--reject", metavar="FILE:FUNC", help="the detector, if the task has one")
    group.add_argument("--margin", metavar="FILE:FUNC", help="the margin, if the task has one")
    group.add_argument(
        "--draws",
        type=int,
        default=100,
        metavar="N",
        help="the passes over each sample, if the model is random (default: %(default)s)",
    )
    group.add_argument("--all", action="store_true", help="list every sample that fails")
    parser.set_defaults(command=verify, usage_error=parser.error)


def verify(options: argparse.Namespace) -> int:
    """Run the subcommand, and return its exit status."""
    from ..sources.frameworks import on_tensors
    from ..verification.check import LEAST_DRAWS, checked
    from ..verification.proof import BadProof, Proof
    from ..verification.scoring import Scorer

    if options.draws < LEAST_DRAWS:
        options.usage_error(f"--draws must be {LEAST_DRAWS} or more")
    try:
        proof = Proof(Path(options.proof))
    except BadProof as error:
        tell(str(error))
        return _BAD_FILE
    claims = _chosen_claims(proof, options)
    detector = _function(options, "reject", [claim.reject for claim in claims])
    margin = _function(options, "margin", [claim.margin for claim in claims])
    subject = sources.opened(options, y_as_stored=margin is not None)
    for note in subject.notes:
        tell(note)
    detector = detector and on_tensors(detector, subject.framework)
    margin = margin and on_tensors(margin, subject.framework)
    scorer = Scorer(subject.model, detector, margin)
    batches = ((x.to(subject.device), y.to(subject.device)) for x, y in subject.batches())
    with explained("the proof could not be scored"):  # Status 1 would say that the claim is false.
        checks = checked(proof, claims, scorer, batches, options.draws)

    for check in checks:
        _print(_title(check.claim))
        for heading, text in _lines(check, subject, lists_all=options.all):
            _print(text, indent=f"  {heading:<9}")
        print()
    for row in proof.left_out:
        _print(f"Not checked: the proof leaves out {row}.")
    return 0 if all(check.holds for check in checks) else _DOES_NOT_HOLD


def _chosen_claims(proof: "Proof", options: argparse.Namespace) -> list["Claim"]:
    claims = [claim for claim in proof.claims if options.name in (None, claim.name)]
    models = {(claim.model, claim.name) for claim in claims}
    if len(models) != 1 and not (options.name and claims):
        known = ", ".join(dict.fromkeys(repr(claim.name) for claim in proof.claims))
        options.usage_error(f"the proof is about {known}: say with --name which one MODEL is")
    return claims


def _function(
    options: argparse.Namespace, option: str, stated: list[Any]
) -> Callable[..., Any] | None:
    """Return the function that this option names. A proof has only the names of those it needs."""
    needed = [name for name in stated if isinstance(name, str)]
    given = getattr(options, option)
    if needed and not given:
        options.usage_error(
            f"the proof's task has the function {needed[0]!r}: give it as --{option} FILE:FUNC"
        )
    if given and not needed:
        options.usage_error(f"the proof's task has no such function, so leave --{option} out")
    return sources.function_named(given) if given else None


def _title(claim: "Claim") -> str:
    """Name the model, and the threat model that the examples were held to."""
    limits = {name for sample in claim.samples for name in sample.limits}
    ball = f"minimum {claim.norm}"
    if claim.eps is not None:
        relation = " up to " if "eps" in limits else "="
        ball = f"{claim.norm} eps{relation}{names.distance(claim.eps)}"
    facts = [claim.name, ball, f"inputs in [{claim.low:.4g}, {claim.high:.4g}]"]
    traits = {
        "targeted": claim.targeted,
        "multi-label": isinstance(claim.samples[0].label, str),
        "with a mask": "mask" in limits,
        "with integer features": "integer" in limits,
        f"rejection by {claim.reject}": isinstance(claim.reject, str),
        f"reject class {claim.reject}": isinstance(claim.reject, int),
        f"margin {claim.margin}": claim.margin,
    }
    return ", ".join([*facts, *(trait for trait, holds in traits.items() if holds)])


def _lines(check: "Check", subject: "Subject", *, lists_all: bool) -> Iterator[tuple[str, str]]:
    """Yield a heading and a text for each thing that there is to say of one claim."""
    samples = len(check.samples)
    yield "samples", f"{counted(samples, 'sample')}, of {len(subject):,} in DATA"
    clean = f"clean accuracy {check.clean.claimed / samples:.1%}"
    yield "claimed", f"{clean}, {_on_robust(check.robust.claimed / samples, check.claim)}"
    yield "found", _found(check)
    if check.claim.eps is None and check.holds:
        median = f"{check.median_distance:.4g}"
        yield "curve", f"each example is held to its own distance. The median is at most {median}"
    for note in _notes(check):
        yield "note", note
    for reason, failed in check.failures.items():
        shown = failed if lists_all else failed[:_LISTED_SAMPLES]
        which = [subject.name_of(sample) if isinstance(sample, int) else sample for sample in shown]
        if len(shown) < len(failed):
            which.append(f"and {len(failed) - len(shown):,} more")
        yield "fails", f"{reason}: {', '.join(which)}" if which else reason
    yield "result", "the claim holds" if check.holds else "the claim does not hold"


def _on_robust(share: float, claim: "Claim") -> str:
    words = f"robust accuracy at most {share:.1%}"
    return f"{words} at the largest distance" if claim.eps is None else words


def _found(check: "Check") -> str:
    samples = len(check.samples)
    if check.missing == samples and "DATA has another label" not in check.failures:
        return f"none of the samples. {_IF_NONE_IS_FOUND}"
    robust = _on_robust(check.robust.found / samples, check.claim)
    if check.missing:
        return f"{robust}, if the {check.missing:,} that DATA lacks or labels otherwise are robust"
    if check.claim.random:
        error = 100 * check.standard_error(check.robust) / samples
        robust += f" +/-{error:.1f}, as a mean over {check.draws} passes"
    return f"clean accuracy {check.clean.found / samples:.1%}, {robust}"


def _notes(check: "Check") -> Iterator[str]:
    """Yield what the accuracies mean if that is unusual, and what was left out or excused."""
    claim = check.claim
    if claim.targeted:
        yield "both accuracies count the samples that miss their targets, whatever their labels"
    if isinstance(claim.samples[0].label, str):
        yield "each output is a tag of its own, and is decided apart from the others"
    repeats = len(claim.samples) - len(check.samples)
    if repeats:
        yield f"{repeats:,} repeats are left out: a sample counts only as often as DATA has it"
    if claim.random:
        points = 100 * check.allowance(check.robust) / len(check.samples)
        yield f"chance may put the robust accuracy up to {points:.1f} points above the claim"
    if check.ties:
        yield f"{counted(check.ties, 'example')} missed by no more than rounding"


def _print(text: str, indent: str = "") -> None:
    """Print a text that may come from a stranger's file."""
    lines = textwrap.fill(
        printable(text), _WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent)
    )
    print(encodable(lines, sys.stdout))
