"""The end of a run: its parts are joined, saved and shown, and decide the exit status."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..reporting import Evaluation, Finding, Report, ReportError, files, with_findings
from ..reporting.notices import Stderr, explain, printable
from ..reporting.storage import refusing_if_out_of_memory
from ..reporting.wording import is_only_metrics
from . import parts
from .ending import ENOUGH
from .output import Output
from .plan import Plan

NOT_SAVED, NOTHING_SEEN = 2, 3

_HINT = (
    "if the program does attack a PyTorch classifier, name the attack with --watch FILE:FUNC, "
    "or give its results to ioaf.check_examples. A search that does not adapt to the model's "
    "answers is not found by itself"
)
_UNSEEN_END = "a child process was killed, or is still running"
_SIGNALLED_CHILDREN_SECONDS = 1.0  # a scheduler signals them with us, and they write their parts


@dataclass
class Conclusion:
    plan: Plan
    run: str
    output: Output
    examples: Output | None

    @classmethod
    def of(cls, plan: Plan, run: str) -> "Conclusion":
        examples = Output.at(plan.examples, run) if plan.examples else None
        return cls(plan, run, Output.at(plan.output, run), examples)

    def save_so_far(self, report: Report) -> None:
        """An earlier report stays until there is something to put in its place."""
        is_worth_it = report.evaluations or not self.output.holds_another
        if is_worth_it and not files.is_special(self.output.path):
            _write(self.output, report.save)

    def reach(self, report: Report, status: int) -> int:
        """Returns the command's exit status. `status` is the program's."""
        try:
            with refusing_if_out_of_memory("the report"):
                return self._save_and_show(report, status)
        except ReportError as error:
            Stderr().write(f"ioaf: {error}.\n")
            return status or NOT_SAVED

    def _save_and_show(self, own: Report, status: int) -> int:
        children, needless = self._children(patient=status < 0)
        report = Report.combine(_with_gaps_noted(each, self.plan) for each in (own, *children))
        if report.run.partial and not report.run.ended_by:
            report.run = replace(report.run, ended_by=_UNSEEN_END)
        is_whole = not any(map(_was_cut_short, (own, *children)))
        notes, errors = list[str](), list[str]()
        wanted = (self.output, report.save), (self.examples, report.save_examples)
        for output, save in wanted:
            try:
                notes += _saved(output, save, report, is_whole) if output else ()
            except (OSError, ReportError) as error:
                what = "report was" if output is self.output else "examples were"
                errors.append(f"the {what} not saved: {explain(error)}")
            notes += _settled(output, is_whole and not errors, report) if output else ()
        for path in () if errors else needless:
            with suppress(OSError):
                path.unlink()
        if not status and not report.evaluations:
            notes.append(_HINT)
        elif not status and self.plan.check and not is_whole:
            notes.append("--check fails, since the report is partial")
        # The command's own stderr: the program's may be gone, or lead to its stdout.
        report.show(stderr := Stderr())
        for line in (*notes, *errors):
            stderr.write(f"ioaf: {printable(line).removesuffix('.')}.\n")
        if status or not report.evaluations:
            return status or NOTHING_SEEN
        judged = [it for it in report.evaluations if not is_only_metrics(it)] or report.evaluations
        passed = is_whole and all(each.verdict == "no_known_failure" for each in judged)
        return 1 if self.plan.check and not passed else NOT_SAVED * bool(errors)

    def _children(self, patient: bool) -> tuple[list[Report], list[Path]]:
        deadline = time.monotonic() + _SIGNALLED_CHILDREN_SECONDS * patient
        while True:
            children, needless = parts.gather(self.plan, self.run)
            is_final = all(each.run.ended_by or not each.run.partial for each in children)
            if is_final or time.monotonic() >= deadline:
                return children, needless
            time.sleep(_SIGNALLED_CHILDREN_SECONDS / 10)


def _was_cut_short(part: Report) -> bool:
    return part.run.partial and part.run.ended_by != ENOUGH


def _with_gaps_noted(part: Report, plan: Plan) -> Report:
    """A process that was cut short may not have come to --repair, --checks or --search."""

    def noted(each: Evaluation) -> Evaluation:
        results = {"repair": each.accuracy.repaired, "checks": each.checked_accuracy}
        gaps, is_due = [], each.records and not each.is_ours
        for name, result in (results | {"search": each.search}).items():
            lead = f"--{name} was not done"
            is_noted = any(finding.message.startswith(lead) for finding in each.findings)
            if getattr(plan, name) and result is None and is_due and not is_noted:
                why = part.run.ended_by or _UNSEEN_END
                gaps.append(Finding("not-measured", f"{lead}: {why}.", "not_checked"))
        reason = each.reason or "see the finding not-measured"
        return with_findings(each, [*each.findings, *gaps], reason=reason) if gaps else each

    if _was_cut_short(part):
        part.evaluations = tuple(map(noted, part.evaluations))
    return part


def _write(output: Output, save: Callable[..., None]) -> None:
    """An output is first saved under another name, where it must have its permissions already."""
    output.write(partial(save, permissions_from=output.path))


def _saved(
    output: Output, save: Callable[..., None], report: Report, is_whole: bool
) -> Iterator[str]:
    if not is_whole and not report.evaluations and output.holds_another:
        yield f"{output.path} is another run's, and was left as it is"
        return
    _write(output, save)
    if output.is_taken:
        yield f"another run has written {output.path} meanwhile, so ours is in {output.spare}"


def _settled(output: Output, ended_well: bool, report: Report) -> Iterator[str]:
    """The file that this run set aside goes if it is superseded, and else stays."""
    if not output.earlier.exists():
        return
    is_scrap = is_live = False
    with suppress(OSError, ReportError):  # it may be no report
        earlier = Report.load(output.earlier)
        is_scrap = _was_cut_short(earlier) or not earlier.evaluations
        is_live = earlier.run.partial and not earlier.run.ended_by
    is_superseded = ended_well and bool(report.evaluations)
    if not is_superseded and not is_scrap:
        yield f"the earlier {output.path.name} is kept as {output.earlier}"
        return
    with suppress(OSError):
        output.earlier.unlink()
    if is_live:
        yield (
            f"this replaced the partial {output.path.name} of a run that was killed or is still "
            "going. If it is, it will save under another name"
        )
    elif not is_superseded:
        yield f"this replaced an earlier {output.path.name}, which was partial or empty"
