"""Adds up the calls of one evaluation, and turns them into the `Evaluation` that a report shows.

`measure.py` adds each measured call to its `Totals`. They keep what one call needs to know of the
earlier ones: the numbers of each sample, the indicators' counts, the findings, and our budget of
queries. A row is one sample in one call.

A report may be made at any time, and `Totals.evaluation` leaves the totals as they are.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ..core import Cost
from ..indicators import causes, precedence, setup
from ..indicators.budget import QueryBudget
from ..indicators.counter_attack import CounterAttack
from ..indicators.counter_attack.by_pixel import PixelCounterAttack
from ..indicators.counter_attack.threat import threat_of
from ..indicators.defects import Defect, defect_finding
from ..indicators.negligible_eps import Distances
from ..indicators.rule import Evidence, rule_of
from ..indicators.unjudged import LossPath, UnjudgedSigns
from ..recording import Call, Recording
from ..reporting import BY_CODE, Indicator, Thresholds, advice, tell, with_findings
from ..reporting.answer import counted
from ..reporting.data import (
    NOT_JUDGED,
    SEGMENTATION,
    Accuracy,
    Evaluation,
    Finding,
    IndicatorResult,
    ScoredBy,
    Verdict,
)
from ..reporting.overstatement import HARD_PARTS
from ..reporting.same_samples import keys_in
from ..reporting.wording import TRAINING
from .fixes import FixLog
from .illustrations import Illustrations, with_most_telling
from .indicator_totals import Counts, IndicatorTotals
from .ledger import Ledger
from .mistakes import Mistakes
from .samples import Samples
from .task_traits import task_fields

_FAULTS_OF_STEPS = frozenset({"budget-unreachable", "step-exceeds-ball"})
_FIXED_BEFORE_TRAINING = "fixed-before-training"

_ROWS_MISSED = "an exception interrupted us before we had noted which samples a call attacked"
_HOW_TO_UNDO = "To train as without us, pass fix=False, or leave out --fix."
_HOW_TO_FIX = "To get the best points, run the attack where no training follows."

Amendment = Callable[[Evaluation], Evaluation]
"""This adds the result of a later analysis, such as a repair, to an evaluation."""


def threat_fields(call: Call) -> dict[str, Any]:
    """Return the fields of an `Evaluation` that state this call's ball."""
    threat = call.threat
    norm = None
    eps = None
    if call.has_ball:
        norm = threat.norm
        if math.isfinite(threat.largest_eps):
            eps = threat.largest_eps
    return {"norm": norm, "eps": eps, "minimum_norm": threat.minimal}


class Totals:
    """The running totals of one evaluation. Its `heading` has all but the results."""

    def __init__(self, heading: Evaluation, thresholds: Thresholds) -> None:
        self.heading = replace(heading, thresholds=asdict(thresholds))
        self.thresholds = thresholds
        self.samples = Samples()
        self.illustrations = Illustrations()
        self.indicators = IndicatorTotals(thresholds)
        self.distances = Distances()
        self.ledger: Ledger | None = None  # There is one if we follow how the program scores.
        # This evaluation scores the results of these others in another way, as in a transfer.
        self.sources: dict[Totals, None] = {}

        # Measuring a call reads and updates these.
        self.budget = QueryBudget(thresholds)
        self.counter_attack = CounterAttack(self.budget)
        self.pixel_counter_attack = PixelCounterAttack(self.budget)
        self.tested_backward = False  # The model's backward pass has been tested once.
        self.noise: float | None = None  # The model that decides success has this rounding noise.
        self.mixes_rows: bool | None = None  # A sample's scores depend on the rest of its batch.
        self.is_stateful = False  # The model changes, so scores on the attack's path do not last.
        # After Ctrl-C, these parts of our work are left out: see `interrupted.py`.
        self.skips_checks = False
        self.skips_scoring = False

        self._calls = 0
        self._attack_cost = Cost()
        self._unmatched_queries = 0
        self._rows_scored_by_library = 0
        self._skipped_samples = 0
        self._valid_successes = 0.0
        self._latest_rows = range(0)
        self._mistakes = Mistakes()
        self._fixes = FixLog()
        self._faults: dict[str, setup.Fault] = {}
        self._defects: dict[Defect, bool] = {}
        self._findings_by_topic: dict[str, Finding] = {}
        self._unjudged: UnjudgedSigns | None = None
        self._why_skipped: str | None = None
        # Each amendment comes with the number of samples that it describes.
        self._amendments: list[tuple[int, Amendment]] = []

    @property
    def calls(self) -> int:
        """Return the number of calls so far, measured or not."""
        return self._calls

    @property
    def is_invalid(self) -> bool:
        """Return whether a finding says that the evaluation's set-up is at fault."""
        return any(finding.effect == "invalid" for finding in self.findings())

    @property
    def has_telling_margins(self) -> bool:
        """Return whether the margins show how far the attack got, and are not spoiled by a fault.

        Results outside the box make the accuracy invalid, and still lie within eps.
        """
        faults = {finding.code for finding in self.findings() if finding.effect == "invalid"}
        return faults <= {"outside-box"} and self.has_useful_gradient

    @property
    def has_useful_gradient(self) -> bool:
        """Return whether nothing says that the model's gradient is missing or misleads."""
        return not (
            self.triggers(Indicator.UNAVAILABLE_GRADIENTS)
            or self.triggers(Indicator.UNSTABLE_PREDICTIONS)
            or self.has("wrong-backward", "obstacle", *HARD_PARTS)
        )

    def triggers(self, indicator: Indicator) -> bool:
        """Return whether the indicator triggers on the calls so far."""
        return self.indicators.triggers(indicator)

    def has(self, *codes: str) -> bool:
        """Return whether a finding with any of these codes has been noted."""
        return any(finding.code in codes for finding in self._findings_by_topic.values())

    # These methods add calls.

    def expect(self, call: Call, has_target: bool) -> None:
        """Prepare for a call that is about to be measured."""
        # A hand-written attack may show only after some calls that it minimises the norm.
        turns_out_minimal = call.threat.minimal and not self.heading.minimum_norm
        self.indicators.expect(call, has_target, anew=turns_out_minimal)
        if call.more_steps and not self.heading.more_steps:
            self.heading = replace(self.heading, more_steps=call.more_steps)
        if not len(self.samples):
            bounds = setup.with_evident_box(call.threat).plain_bounds
            self.heading = replace(self.heading, bounds=bounds)

    def add(self, evidence: Evidence, counts: Counts, valid_successes: float) -> range:
        """Add a measured call, and return the rows of its samples.

        `counts` has what each indicator found on the attack's path. `valid_successes` says how many
        of its results are adversarial and within the threat model.
        """
        recording = evidence.recording
        first_row = len(self.samples)
        rows = range(first_row, first_row + len(recording.call.threat.clean))
        self.samples.add(recording, evidence.outcome, counts[Indicator.SILENT_SUCCESS].flags)
        self._latest_rows = rows
        self.indicators.add(counts, rows)
        self._calls += 1
        if evidence.is_scored_by_library:
            self._rows_scored_by_library += len(rows)
        self._attack_cost += recording.cost
        self._unmatched_queries += recording.unmatched
        self._valid_successes += valid_successes
        self._update_heading(evidence)
        self._mistakes.add(evidence, rows, is_our_attack=self.heading.is_our_attack)
        return rows

    def illustrate(self, evidence: Evidence, rows: range) -> None:
        """Keep curves and pictures of the latest call's samples, once it has been checked."""
        flags = self.indicators.flags_of_triggered()
        records = self.samples.columns
        self.illustrations.add_call(evidence.recording, evidence.outcome, rows, records, flags)

    def skip(self, samples: int, code: str, reason: str) -> None:
        """Add a call on this many samples that was not measured, with a finding that says why."""
        self._calls += 1
        self._skipped_samples += samples
        if not self._why_skipped:
            self._why_skipped = reason
        self.note(Finding(code, reason, "not_checked" if code == NOT_JUDGED else None))

    def add_unjudged(self, path: LossPath, call: Call | None) -> None:
        """Add what a call that was skipped has shown without any judgment of success."""
        if self._unjudged is None:
            self._unjudged = UnjudgedSigns(self.thresholds)
        self._unjudged.add(path)
        if call:
            self.heading = replace(self.heading, more_steps=call.more_steps, **threat_fields(call))
            faults = setup.before(call)
            self.note_setup({code: faults[code] for code in _FAULTS_OF_STEPS & faults.keys()}, {})

    def absorb(self, withdrawn: Sequence["Totals"]) -> None:
        """Add the calls that were measured before they turned out to be part of this training."""
        evaluations = [totals.evaluation() for totals in withdrawn]
        self._calls += sum(evaluation.calls for evaluation in evaluations)
        self._skipped_samples += sum(evaluation.samples for evaluation in evaluations)

        scored = [earlier for earlier in evaluations if earlier.received_accuracy is not None]
        if scored:
            calls = counted(sum(earlier.calls for earlier in scored), "call")
            accuracies = ", ".join(f"{earlier.received_accuracy:.1%}" for earlier in scored)
            was_fixed = any(totals._fixes.fixed_calls for totals in withdrawn)
            done = "measured and fixed" if was_fixed else "measured"
            message = f"Before that showed, we {done} {calls}, with an accuracy of {accuracies}."
            self.note(Finding(TRAINING, message), topic=message)

        changed_calls = sum(totals._fixes.changed_calls for totals in withdrawn)
        if changed_calls:
            self._tell_of_changed_training(
                f"Our fix had changed the results of {counted(changed_calls, 'call')} by then, "
                f"so this training differs from one without us. {_HOW_TO_UNDO}"
            )

    def _update_heading(self, evidence: Evidence) -> None:
        """Make the heading true of the latest call as well."""
        recording = evidence.recording
        call = recording.call
        eps = self.heading.eps
        if eps:
            eps = max(eps, call.threat.largest_eps)
        bounds = _plain_bounds(recording)
        if bounds != self.heading.bounds:
            bounds = None
        deciding_model = evidence.target or call.model

        fields: dict[str, Any] = {"eps": eps, "random_model": evidence.random, "bounds": bounds}
        fields |= task_fields(call.threat, recording.goal, deciding_model.readout)
        if call.stage is not None:  # Each call of a hand-written attack tells more of its ball.
            fields |= threat_fields(call)
        if any(getattr(self.heading, name) != value for name, value in fields.items()):
            self.heading = replace(self.heading, **fields)

    # These methods serve those who follow how the program scores the results.

    @property
    def is_ahead_of_ledger(self) -> bool:
        """Return whether a call has been added whose rows the ledger lacks."""
        ledger_rows = self.ledger.rows if self.ledger else 0
        return len(self.samples) > ledger_rows

    def open_ledger(self, keys: Iterable[Hashable] | None = None) -> Ledger:
        """Return the ledger, after adding the latest call's rows to it if it lacks them.

        `keys` tell that call's samples apart. By default their ids do.
        """
        if self.ledger is None:
            self.ledger = Ledger()
        ledger = self.ledger
        columns = self.samples.columns
        missed_rows = range(ledger.rows, self._latest_rows.start)
        if keys is None:
            keys = columns["id"][ledger.rows :]
        elif missed_rows:
            ledger.why_no_accuracy = _ROWS_MISSED
            ledger.add(missed_rows)
        ledger.add(zip(keys, columns["label"][ledger.rows :], strict=True))
        return ledger

    # These methods note what the program got.

    def count_fixed(self) -> None:
        """Note that the program got the latest call's best points."""
        self._fixes.fixed_rows.append(self._latest_rows)

    def count_changed(self) -> None:
        """Note that the latest call has returned other points than it would have without us."""
        self._fixes.changed_calls += 1

    def note_unfixed(self, reason: str, *, is_probed: bool = True) -> None:
        """Note that the latest call was not fixed, so as not to change a training."""
        if not self._fixes.why_unfixed:
            left_out = "not fixed" if is_probed else "neither fixed nor probed"
            self._fixes.why_unfixed = f"{left_out}, because {reason}"

    def admit_change(self) -> None:
        """Tell the user, if our fix has changed results, that an optimiser has now stepped."""
        changed_calls = self._fixes.changed_calls
        if changed_calls and not self.has(_FIXED_BEFORE_TRAINING):
            self._tell_of_changed_training(
                f"An optimiser stepped after our fix had changed the results of "
                f"{counted(changed_calls, 'call')}. If it trains on them, that training differs "
                f"from one without us. {_HOW_TO_UNDO}"
            )

    def _tell_of_changed_training(self, message: str) -> None:
        self.note(Finding(_FIXED_BEFORE_TRAINING, message))
        tell(f"{self.heading.site}: {message}")

    # These methods keep the findings.

    def note(self, finding: Finding, topic: str | None = None) -> None:
        """Keep the finding, if it is the first on its topic. The default topic is its code."""
        self._findings_by_topic.setdefault(topic or finding.code, finding)

    def revise(self, code: str, message: str | None, effect: Verdict | None = None) -> None:
        """Replace the finding with this code. Without a message, withdraw it."""
        self._findings_by_topic.pop(code, None)
        if message:
            self.note(Finding(code, message, effect))

    def note_setup(self, faults: Mapping[str, setup.Fault], defects: Mapping[Defect, bool]) -> None:
        """Add a call's faults of set-up, by their codes, and the library's defects that it met."""
        for code, fault in faults.items():
            self._faults[code] = self._faults.get(code, setup.Fault(0)) + fault
        self._defects |= defects

    def findings(self) -> list[Finding]:
        """Return the findings that hold whatever further calls may show."""
        measured = len(self.samples)
        skipped = self._skipped_samples
        valid_accuracy = None
        if SEGMENTATION not in self.heading.task:  # There the successes are pixels.
            valid_accuracy = 1 - self._valid_successes / max(1, measured)
        findings = [
            setup.finding(code, fault, measured + skipped, valid_accuracy)
            for code, fault in self._faults.items()
        ]
        # We measure the steps of a hand-written attack, which are short if it has no gradient.
        if self.heading.library == "handwritten" and self._is_stuck:
            findings = [finding for finding in findings if finding.code != "budget-unreachable"]
        if measured and skipped:
            message = f"The accuracies leave out {skipped} further samples."
            findings.append(Finding("partial", message))
        findings += self._findings_by_topic.values()
        findings += self._mistakes.findings(measured)

        results_fixed = self._fixes.fixed_calls > 0
        for defect, ran_fixed in self._defects.items():
            findings.append(defect_finding(defect, ran_fixed, results_fixed))
        return precedence.without_consequences(findings)

    @property
    def _is_stuck(self) -> bool:
        """Return whether the attack has barely moved, for want of a gradient."""
        return "budget-unused" in self._faults and self.triggers(Indicator.UNAVAILABLE_GRADIENTS)

    def _findings_of_last_resort(self) -> list[Finding]:
        """Return the findings that hold only if nothing else explains what they see."""
        mistakes = self._mistakes
        candidates = []
        if self.has_telling_margins:
            wrong_direction = mistakes.direction.findings()
            if wrong_direction:
                return wrong_direction
            candidates.append(self.distances.finding(self.heading.norm, self.heading.eps))
        if not self.is_invalid:
            candidates.append(mistakes.labels.unattacked())
            gradient_test = self.indicators.result(Indicator.UNAVAILABLE_GRADIENTS)
            returned_inputs = mistakes.returned_inputs.finding(
                self.samples.columns,
                has_useful_gradient=self.has_useful_gradient,
                is_gradient_tested=gradient_test.status != "not_measured",
            )
            candidates.append(returned_inputs)
        return [finding for finding in candidates if finding]

    # These methods make the report.

    def amend(self, amendment: Amendment) -> None:
        """Apply the amendment in each report, until the evaluation gets further samples."""
        self._amendments.append((len(self.samples), amendment))

    def evaluation(self) -> Evaluation:
        """Return the evaluation so far, with its samples counted as the program counts them."""
        evaluation = self.evaluation_of_rows()
        if self.ledger:
            return self.ledger.applied(evaluation)
        return evaluation

    def evaluation_of_rows(self) -> Evaluation:
        """Return the evaluation so far, with a record for each row and with our own scoring."""
        findings = precedence.without_consequences(
            [*self.findings(), *self._findings_of_last_resort()]
        )
        findings += self._fixes.findings(self.calls, len(self.samples))
        records = {column: list(values) for column, values in self.samples.columns.items()}
        if self._fixes.is_partial(self.calls):
            records = self._fixes.as_received(records)
        evaluation = with_findings(
            self._heading_with_indicators(findings),
            findings,
            samples=len(self.samples) or self._skipped_samples,
            accuracy=Accuracy.of(records),
            scored_by=self._scored_by(),
            fixed=self.calls > 0 and self._fixes.fixed_calls == self.calls,
            curves=list(self.illustrations.curves.values()),
            pictures=list(self.illustrations.pictures.values()),
            examples=self.samples.examples.by_sample(keys_in(records) if records else []),
            records=records | self.indicators.columns(len(self.samples)),
            own_queries=self.budget.ours.queries,
            own_passes=self.budget.ours.passes,
            calls=self._calls,
            queries=self._attack_cost.queries,
            passes=self._attack_cost.passes,
            unmatched=self._unmatched_queries,
        )
        if self._unjudged and not len(self.samples):
            evaluation = self._unjudged.applied(evaluation)
        evaluation = self._with_advice(evaluation)
        if evaluation.verdict == "not_checked":
            reason = self._why_skipped or _why_not_checked(evaluation)
            evaluation = replace(evaluation, reason=reason)
        for samples, amendment in self._amendments:
            if evaluation.samples == samples:
                evaluation = amendment(evaluation)
        return with_most_telling(evaluation)

    def _heading_with_indicators(self, findings: list[Finding]) -> Evaluation:
        explaining_codes = precedence.explained_indicators(findings)

        # The evaluation shares `results`, so each rule sees the results of the rules before it.
        results: dict[str, IndicatorResult] = {}
        evaluation = replace(self.heading, indicators=results, fixed=self._fixes.fixed_calls > 0)
        for indicator in Indicator:
            result = self.indicators.result(indicator, self._why_skipped)
            if result.status == "triggered" and indicator in explaining_codes:
                reason = f"{explaining_codes[indicator]} explains it"
                result = IndicatorResult("not_applicable", reason=reason)
            results[indicator.code] = rule_of(indicator).explain(result, evaluation)
        return evaluation

    def _scored_by(self) -> ScoredBy | None:
        if not len(self.samples):
            return None
        is_all_librarys = self._rows_scored_by_library == len(self.samples)
        if is_all_librarys and not self._fixes.is_partial(self.calls):
            return "library"
        return "ioaf"

    def _with_advice(self, evaluation: Evaluation) -> Evaluation:
        """Add the code that answers each failure, and drop possible causes if nothing failed."""
        has_failed = evaluation.verdict == "unreliable" or self.has("wrong-backward")
        findings = [
            advice.completed(finding, evaluation)
            for finding in evaluation.findings
            if has_failed or finding.code not in causes.SUGGESTIVE
        ]
        # The remedy for a silent success is the fix that we held back, unless the evaluation is
        # the validation of a training epoch.
        was_fix_held_back = self._fixes.why_unfixed and not evaluation.epoch
        indicators = dict(evaluation.indicators)
        for code in evaluation.triggered:
            words = advice.for_indicator(BY_CODE[code], evaluation)
            if code == Indicator.SILENT_SUCCESS.code and was_fix_held_back:
                words = _HOW_TO_FIX
            indicators[code] = replace(indicators[code], advice=words)
        return replace(evaluation, findings=findings, indicators=indicators)


def _plain_bounds(recording: Recording) -> list[float | None] | None:
    """Return the edges of the call's box, or None if it has more limits, such as a mask."""
    threat = recording.call.threat
    evident_threat = threat_of(recording)  # The attack's path may show a mask that nobody stated.
    if evident_threat and evident_threat.mask is not threat.mask:
        threat = replace(threat, mask=evident_threat.mask)
    return setup.with_evident_box(threat).plain_bounds


def _why_not_checked(evaluation: Evaluation) -> str | None:
    """Return why the verdict is `not_checked`, or None if `evaluation.overstatement` says it."""
    unmeasured = [
        code for code, result in evaluation.indicators.items() if result.status == "not_measured"
    ]
    if unmeasured:
        return f"{', '.join(unmeasured)} went unmeasured"
    for finding in evaluation.findings:
        if finding.effect == "not_checked":
            return f"see the finding {finding.code}"
    return None
