"""What a library's test suite has shown: the faults that its maintainer must act on."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .answer import counted
from .data import Evaluation
from .indicators import Indicator
from .notices import printable
from .wording import NOTHING_SEEN, spaced

Tests = Mapping[str, Sequence[Evaluation]]

# Any other finding is about the test's set-up, or the attack's strength on the test's model.
_INVALID_OUTPUTS = ("outside-ball", "outside-box", "non-finite")
_LOST, _DEFECT = "lost-success", "known-defect"
_WIDTH = 100


def _faults(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Each one's code and message."""
    codes = {each.code for each in evaluation.findings}
    for each in evaluation.findings:
        is_inherited = each.code != "non-finite" and "input-out-of-range" in codes
        if each.code == _DEFECT or (each.code in _INVALID_OUTPUTS and not is_inherited):
            yield each.code, each.message
    silent = Indicator.SILENT_SUCCESS
    if silent.code in evaluation.triggered:
        result = evaluation.indicators[silent.code]
        count = f"{silent.code}, on {result.count} of {result.of} samples."
        yield _LOST, f"{count} {silent.meaning} {silent.mitigation}"


def faults(tests: Tests) -> Iterator[str]:
    """Lines, grouped by attack. Each fault has its message, and the first test that shows it."""
    found: defaultdict[str, dict[tuple[str, str], dict[str, str]]] = defaultdict(dict)
    for test, each in ((test, it) for test, its in tests.items() for it in its if not it.is_ours):
        for code, message in _faults(each):
            kind = code, message * (code == _DEFECT)  # the others' messages differ in their counts
            found[f"{each.library} {each.attack}"].setdefault(kind, {}).setdefault(test, message)
    for attack in sorted(found):
        yield printable(attack)
        for (code, _), showing in found[attack].items():
            (test, message), *others = showing.items()
            words = printable(f"{code}: {message}")
            yield from textwrap.wrap(words, _WIDTH, initial_indent="  ", subsequent_indent="    ")
            yield f"    {printable(test)}" + f" (and {len(others)} more)" * bool(others)
    yield _total(tests, sum(map(len, found.values())), len(found))


def _total(tests: Tests, faults: int, attacks: int) -> str:
    evaluations = [each for its in tests.values() for each in its]
    if not evaluations:
        return NOTHING_SEEN
    found = f"{counted(faults, 'fault')} in {counted(attacks, 'attack')}"
    found = found if faults else "no lost success, invalid output or known defect"
    unmeasured = sum(each.received_accuracy is None for each in evaluations)
    seen = f"{counted(len(evaluations), 'evaluation')} of {counted(len(tests), 'test')}"
    gap = f", of which {unmeasured} went unmeasured" * bool(unmeasured)
    return f"{found}, in {seen}{gap}. --ioaf-all lists every verdict."


def verdicts(tests: Tests) -> Iterator[str]:
    """Lines, grouped by test."""
    for test, evaluations in tests.items():
        yield printable(test)
        for each in evaluations:
            causes = " ".join([*each.triggered, *(finding.code for finding in each.findings)])
            line = f"  {each.library} {each.attack}: {spaced(each.verdict)}"
            yield printable(f"{line} ({causes})" if causes else line)
    counts = Counter(spaced(each.verdict) for its in tests.values() for each in its)
    yield ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
