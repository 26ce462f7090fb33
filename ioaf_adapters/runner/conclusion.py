"""Ends a run: joins the reports of its processes, saves and shows them, and gives the exit status.

Only the run's first process has a `Conclusion`. Each child process leaves a part of the report in a
file (see `parts.py`). A program that fails keeps its exit status. If it succeeds, the status says
whether an attack was seen, whether --check has passed, and whether all was saved.

No other run's file is lost without a word (see `output.py`). A file that was there before us has
been set aside as `earlier`, and is deleted only if ours supersedes it. If another run takes the
name while we run, ours goes to a `spare` name.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..reporting import Evaluation, Finding, Report, ReportError, files, with_findings
from ..reporting.gate import why_check_fails
from ..reporting.notices import Stderr, explain, printable
from ..reporting.storage import refusing_if_out_of_memory
from . import parts
from .ending import ENDED_BY_MAX_SAMPLES
from .output import OutputFile
from .plan import Plan

# These are the exit statuses of a run whose program has succeeded.
CHECK_FAILED = 1
NOT_SAVED = 2
NOTHING_SEEN = 3

_HINT_IF_NOTHING_SEEN = (
    "if the program does attack a PyTorch model, name the attack with --watch FILE:FUNC, "
    "or give its results to ioaf.check_examples. A search that does not adapt to the model's "
    "answers is not found by itself, and in TensorFlow 2 and JAX none that takes no gradient"
)
_UNSEEN_END = "a child process was killed, or is still running"

# A scheduler signals the children together with us, and they need this long to write their parts.
_WAIT_FOR_CHILDREN_SECONDS = 1.0
_POLL_SECONDS = 0.1


@dataclass
class Conclusion:
    """Holds the files that a run writes.

    All fields are plain data. If the program calls `os.exec`, its successor gets them as text.
    """

    plan: Plan
    run_id: str
    report_file: OutputFile
    examples_file: OutputFile | None
    proof_file: OutputFile | None

    @classmethod
    def of(cls, plan: Plan, run_id: str) -> "Conclusion":
        """Return the conclusion of a run that is starting now."""
        examples_file = OutputFile.at(plan.examples, run_id) if plan.examples else None
        proof_file = OutputFile.at(plan.proof, run_id) if plan.proof else None
        return cls(plan, run_id, OutputFile.at(plan.output, run_id), examples_file, proof_file)

    def save_so_far(self, report: Report) -> None:
        """Save the report of a run that goes on. An earlier report stays while ours is empty."""
        is_worth_saving = report.evaluations or not self.report_file.holds_another
        if is_worth_saving and not files.is_special(self.report_file.path):
            _write(self.report_file, report.save)

    def conclude(self, report: Report, status: int) -> int:
        """End the run, and return the command's exit status.

        `report` is that of this process alone, and `status` is the program's exit status.
        """
        try:
            with refusing_if_out_of_memory("the report"):
                return self._save_and_show(report, status)
        except ReportError as error:
            Stderr().write(f"ioaf: {error}.\n")
            return status or NOT_SAVED

    def _save_and_show(self, our_part: Report, program_status: int) -> int:
        child_parts, part_files = self._gather_children(were_signalled=program_status < 0)
        all_parts = [our_part, *child_parts]
        report = Report.combine(_with_missing_follow_ups(part, self.plan) for part in all_parts)
        if report.run.partial and not report.run.ended_by:
            report.run = replace(report.run, ended_by=_UNSEEN_END)
        is_whole = not any(map(_was_cut_short, all_parts))

        notes, errors = self._save(report, is_whole=is_whole)
        if not errors:
            for path in part_files:
                with suppress(OSError):
                    path.unlink()
        failure = None
        if self.plan.check:
            failure = why_check_fails(report.evaluations) if is_whole else "the report is partial"
        if not program_status and not report.evaluations:
            notes.append(_HINT_IF_NOTHING_SEEN)
        elif not program_status and failure:
            notes.append(f"--check fails, since {failure}")
        _show(report, notes + errors)

        if program_status:
            return program_status
        if not report.evaluations:
            return NOTHING_SEEN
        if failure:
            return CHECK_FAILED
        return NOT_SAVED if errors else 0

    def _gather_children(self, *, were_signalled: bool) -> tuple[list[Report], list[Path]]:
        """Return the children's parts, and the files that those came from."""
        deadline = time.monotonic()
        if were_signalled:
            deadline += _WAIT_FOR_CHILDREN_SECONDS
        while True:
            child_parts, part_files = parts.gather(self.plan, self.run_id)
            if not any(map(_may_be_running, child_parts)) or time.monotonic() >= deadline:
                return child_parts, part_files
            time.sleep(_POLL_SECONDS)

    def _save(self, report: Report, *, is_whole: bool) -> tuple[list[str], list[str]]:
        """Save the report, the examples and the proof. Return the notes and the errors to tell."""
        saves: list[tuple[OutputFile, Callable[..., None], str]] = [
            (self.report_file, report.save, "the report was not saved")
        ]
        if self.examples_file:
            saves.append((self.examples_file, report.save_examples, "the examples were not saved"))
        if self.proof_file:
            saves.append((self.proof_file, report.save_proof, "the proof was not saved"))

        has_nothing_to_save = not is_whole and not report.evaluations
        notes: list[str] = []
        errors: list[str] = []
        for file, save, failure in saves:
            try:
                if has_nothing_to_save and file.holds_another:
                    notes.append(f"{file.path} is another run's, and was left as it is")
                else:
                    notes += _save_to(file, save)
            except (OSError, ValueError) as error:
                errors.append(f"{failure}: {explain(error)}")
            is_superseded = is_whole and not errors and bool(report.evaluations)
            notes += _keep_or_delete_earlier(file, is_superseded=is_superseded)
        return notes, errors


def _show(report: Report, messages: list[str]) -> None:
    # This is the command's own stderr. The program's may be gone, or lead to its stdout.
    stderr = Stderr()
    report.show(stderr)
    for message in messages:
        stderr.write(f"ioaf: {printable(message).removesuffix('.')}.\n")


def _was_cut_short(part: Report) -> bool:
    return part.run.partial and part.run.ended_by != ENDED_BY_MAX_SAMPLES


def _may_be_running(part: Report) -> bool:
    """Return whether the process that wrote this has not said how it ended."""
    return part.run.partial and not part.run.ended_by


def _with_missing_follow_ups(part: Report, plan: Plan) -> Report:
    """Note in a part that was cut short which of --repair, --checks and --search it lacks."""
    if _was_cut_short(part):
        why = part.run.ended_by or _UNSEEN_END
        part.evaluations = tuple(
            _noting_missing_follow_ups(evaluation, plan, why) for evaluation in part.evaluations
        )
    return part


def _noting_missing_follow_ups(evaluation: Evaluation, plan: Plan, why: str) -> Evaluation:
    if not evaluation.records or evaluation.is_ours:
        return evaluation
    results = {
        "repair": evaluation.accuracy.repaired,
        "checks": evaluation.checked_accuracy,
        "search": evaluation.search,
    }
    missing = []
    for option, result in results.items():
        not_done = f"--{option} was not done"
        is_noted = any(finding.message.startswith(not_done) for finding in evaluation.findings)
        if getattr(plan, option) and result is None and not is_noted:
            missing.append(Finding("not-measured", f"{not_done}: {why}.", "not_checked"))
    if not missing:
        return evaluation
    reason = evaluation.reason or "see the finding not-measured"
    return with_findings(evaluation, [*evaluation.findings, *missing], reason=reason)


def _write(file: OutputFile, save: Callable[..., None]) -> None:
    # The file is first saved under another name, where it must have its permissions already.
    file.write(partial(save, permissions_from=file.path))


def _save_to(file: OutputFile, save: Callable[..., None]) -> list[str]:
    """Write the file, and return the notes to tell the user."""
    _write(file, save)
    if file.is_taken:
        return [f"another run has written {file.path} meanwhile, so ours is in {file.spare}"]
    return []


def _keep_or_delete_earlier(file: OutputFile, *, is_superseded: bool) -> list[str]:
    """Delete the file that this run set aside, if it is superseded or of no use. Return notes."""
    if not file.earlier.exists():
        return []
    is_useless = False
    may_be_running = False
    with suppress(OSError, ReportError):  # The file may be no report.
        earlier = Report.load(file.earlier)
        is_useless = _was_cut_short(earlier) or not earlier.evaluations
        may_be_running = _may_be_running(earlier)

    name = file.path.name
    if not is_superseded and not is_useless:
        return [f"the earlier {name} is kept as {file.earlier}"]
    with suppress(OSError):
        file.earlier.unlink()
    if may_be_running:
        return [
            f"this replaced the partial {name} of a run that was killed or is still "
            "going. If it is, it will save under another name"
        ]
    if not is_superseded:
        return [f"this replaced an earlier {name}, which was partial or empty"]
    return []
