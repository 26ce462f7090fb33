"""The report for a terminal or a pipe."""

import io
import sys
from collections.abc import Iterator, Sequence
from typing import IO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .data import INDICATORS, Evaluation, Indicator

_PLAIN_WIDTH = 100

_MEANINGS = {
    "I1": "The gradient of the attack's loss is zero, not finite or cannot be computed, so the "
    "attack has no direction to follow.",
    "I2": "The model's output jumps between nearby inputs or from pass to pass, so its gradient "
    "misleads the attack.",
    "I3": "The attack found an adversarial example on its way, then returned a point that is not "
    "one.",
    "I4": "On samples that it did not break, the attack was still making progress when it stopped.",
    "I5": "The result fools the model that was attacked, but no point fools the target.",
    "I6": "The attack fails even when it may change the input without limit, where it should "
    "always succeed.",
}
_MITIGATIONS = {
    "I1": "Attack the logits with a loss that does not saturate, and give each layer that has no "
    "gradient an approximate one (BPDA).",
    "I2": "Average the gradient over the model's randomness, or over input noise (EOT).",
    "I3": "Keep the best point on the path.",
    "I4": "Run more steps, or tune the step size.",
    "I5": "Attack the target itself, or a surrogate that includes its defence.",
    "I6": "Change the loss or the attack, and check that the steps can cross the ball.",
}
_VERDICTS = {
    "invalid": ("bold red", "the figure does not describe the stated threat model"),
    "unreliable": ("bold red", "the reported accuracy is probably too high"),
    "no_known_failure": ("bold green", "a stronger attack may still do better"),
    "not_checked": ("bold yellow", "the figure is neither confirmed nor refuted"),
}


def plain(evaluations: Sequence[Evaluation]) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=_PLAIN_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    _print(console, evaluations)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(evaluations: Sequence[Evaluation], file: IO[str] | None) -> None:
    file = file or sys.stdout
    if file.isatty():
        _print(Console(file=file), evaluations)
    else:
        encoding = getattr(file, "encoding", None) or "utf-8"
        print(plain(evaluations).encode(encoding, "replace").decode(encoding), file=file)


def _text(words: str, style: str = "") -> Text:
    """Names and messages come from the user's program: no markup, no control codes."""
    return Text("".join(char if char.isprintable() else " " for char in words), style=style)


def _print(console: Console, evaluations: Sequence[Evaluation]) -> None:
    if not evaluations:
        console.print(_text("ioaf: no attack was seen, so nothing was checked."))
    for number, evaluation in enumerate(evaluations):
        if number:
            console.print()
        console.print(_text(_title(evaluation), "bold"))
        rows = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        rows.add_column(no_wrap=True)
        rows.add_column(overflow="fold")
        for label, body in _rows(evaluation):
            rows.add_row(_text(label, "cyan"), body)
        console.print(rows)


def _title(evaluation: Evaluation) -> str:
    name = " ".join(
        filter(None, [evaluation.library, evaluation.library_version, evaluation.attack])
    )
    facts = ["targeted"] if evaluation.targeted else []
    if evaluation.norm:
        budget = "" if evaluation.eps is None else f" eps={evaluation.eps:.4g}"
        facts.append(evaluation.norm + budget)
    facts.append(f"{evaluation.samples} sample" + "s" * (evaluation.samples != 1))
    return f"ioaf: {name} at {evaluation.site} ({', '.join(facts)})"


def _rows(evaluation: Evaluation) -> Iterator[tuple[str, Text]]:
    figures = [
        f"{name.replace('_', ' ')} {share:.1%}"
        for name, share in vars(evaluation.accuracy).items()
        if share is not None
    ]
    if figures:
        yield "accuracy", _text("   ".join(figures), "bold")
        for remark in _remarks(evaluation):
            yield "", _text(remark, "dim")
    style, gloss = _VERDICTS[evaluation.verdict]
    verdict = _text(evaluation.verdict.replace("_", " "), style)
    yield "verdict", Text.assemble(verdict, _text(f": {evaluation.reason or gloss}"))
    for finding in evaluation.findings:
        if finding.message != evaluation.reason:
            yield (
                "finding",
                Text.assemble(_text(finding.code, "bold"), _text(f": {finding.message}")),
            )
    for code, indicator in evaluation.indicators.items():
        if indicator.status == "triggered":
            yield from _triggered(code, indicator)
    yield from _untriggered(evaluation)


def _remarks(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.on_target:
        yield "Measured on the target, not on the model that was attacked."
    if evaluation.targeted:
        yield "Targeted attack: each figure is the share that is not in its target class."
    if evaluation.inferred:
        yield f"Inferred from what the attack did: {', '.join(evaluation.inferred)}."
    if evaluation.random_model:
        yield "The model is random: each figure is a mean over fresh draws."


def _triggered(code: str, indicator: Indicator) -> Iterator[tuple[str, Text]]:
    yield (
        code,
        _text(f"{INDICATORS.get(code, code)}: {indicator.count} of {indicator.of} samples", "red"),
    )
    remark = indicator.reason and f"{indicator.reason[0].upper()}{indicator.reason[1:]}."
    yield "", _text(" ".join(filter(None, [_MEANINGS.get(code), remark])))
    cure = " ".join(filter(None, [_MITIGATIONS.get(code), indicator.advice]))
    yield "", Text.assemble(_text(f"Fix (M{code[1:]}): ", "bold"), _text(cure))


def _untriggered(evaluation: Evaluation) -> Iterator[tuple[str, Text]]:
    groups: dict[tuple[str, str | None], list[str]] = {}
    for code, indicator in evaluation.indicators.items():
        if indicator.status != "triggered":
            reason = None if indicator.status == "clear" else indicator.reason
            groups.setdefault((indicator.status, reason), []).append(code)
    labels = {"clear": "clear", "not_applicable": "n/a", "not_measured": "unmeasured"}
    for (status, reason), codes in sorted(groups.items(), key=lambda group: group[0][0]):
        if len(codes) < len(INDICATORS):  # otherwise the verdict has said it
            why = f" ({reason})" if reason else ""
            yield labels[status], _text(", ".join(codes) + why, "dim")
