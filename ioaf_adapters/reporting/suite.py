"""This module words the summary that our pytest plugin prints after an attack library's tests.

Tests use tiny models and few steps, so most of their verdicts say nothing about the library. Its
maintainer needs only the *faults*: a known defect, an output that is no valid point, and an
adversarial example that the attack found and then lost.
"""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from . import terms
from .answer import counted
from .data import Evaluation
from .indicators import Indicator
from .notices import printable
from .wording import NOTHING_SEEN, general_meaning, spaced

EvaluationsByTest = Mapping[str, Sequence[Evaluation]]

# A fault is known by its code, and a known defect also by its message.
_Fault = tuple[str, str]
# This has, for each fault of one attack, the message that it got in each test that shows it.
_Sightings = dict[_Fault, dict[str, str]]

_KNOWN_DEFECT = "known-defect"
_WIDTH = 100


def faults(tests: EvaluationsByTest) -> Iterator[str]:
    """Yield the lines on each attack's faults, each with the first test that shows it."""
    sightings_by_attack = _sightings_by_attack(tests)
    for attack in sorted(sightings_by_attack):
        yield printable(attack)
        for (code, _), message_by_test in sightings_by_attack[attack].items():
            first_test, *other_tests = message_by_test
            words = printable(f"{code}: {message_by_test[first_test]}")
            yield from textwrap.wrap(words, _WIDTH, initial_indent="  ", subsequent_indent="    ")
            line = f"    {printable(first_test)}"
            if other_tests:
                line += f" (and {len(other_tests)} more)"
            yield line
    yield _total(tests, sightings_by_attack)


def _sightings_by_attack(tests: EvaluationsByTest) -> dict[str, _Sightings]:
    sightings_by_attack: dict[str, _Sightings] = {}
    for test, evaluations in tests.items():
        for evaluation in evaluations:
            if evaluation.is_ours:
                continue
            attack = f"{evaluation.library} {evaluation.attack}"
            for code, message in _faults_of(evaluation):
                # The messages of the other faults differ only in their counts.
                detail = message if code == _KNOWN_DEFECT else ""
                sightings = sightings_by_attack.setdefault(attack, {})
                sightings.setdefault((code, detail), {}).setdefault(test, message)
    return sightings_by_attack


def _faults_of(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Yield the code and the message of each of the evaluation's faults."""
    fault_codes = [_KNOWN_DEFECT, "non-finite"]
    # If a test's inputs lie outside the box, the attack is not to blame for where its results lie.
    if "input-out-of-range" not in evaluation.finding_codes:
        fault_codes += ["outside-ball", "outside-box"]
    for finding in evaluation.findings:
        if finding.code in fault_codes:
            yield finding.code, finding.message
    silent_success = Indicator.SILENT_SUCCESS
    if silent_success.code in evaluation.triggered:
        result = evaluation.indicators[silent_success.code]
        noun = terms.sample(evaluation)
        count = f"{silent_success.code}, on {result.count} of {result.of} {noun}s."
        meaning = general_meaning(silent_success.code, evaluation)
        yield "lost-success", f"{count} {meaning} {silent_success.mitigation}"


def _all_evaluations(tests: EvaluationsByTest) -> list[Evaluation]:
    return [evaluation for evaluations in tests.values() for evaluation in evaluations]


def _total(tests: EvaluationsByTest, sightings_by_attack: dict[str, _Sightings]) -> str:
    evaluations = _all_evaluations(tests)
    if not evaluations:
        return NOTHING_SEEN
    if sightings_by_attack:
        fault_count = sum(map(len, sightings_by_attack.values()))
        line = f"{counted(fault_count, 'fault')} in {counted(len(sightings_by_attack), 'attack')}"
    else:
        line = "no lost success, invalid output or known defect"
    line += f", in {counted(len(evaluations), 'evaluation')} of {counted(len(tests), 'test')}"
    unmeasured = sum(evaluation.received_accuracy is None for evaluation in evaluations)
    if unmeasured:
        line += f", of which {unmeasured} went unmeasured"
    return f"{line}. --ioaf-all lists every verdict."


def verdicts(tests: EvaluationsByTest) -> Iterator[str]:
    """Yield the lines on every evaluation's verdict, grouped by test, and then their counts."""
    for test, evaluations in tests.items():
        yield printable(test)
        for evaluation in evaluations:
            line = f"  {evaluation.library} {evaluation.attack}: {spaced(evaluation.verdict)}"
            causes = [*evaluation.triggered, *evaluation.finding_codes]
            if causes:
                line += f" ({' '.join(causes)})"
            yield printable(line)
    counts = Counter(evaluation.verdict for evaluation in _all_evaluations(tests))
    yield ", ".join(f"{count} {spaced(verdict)}" for verdict, count in counts.most_common())
