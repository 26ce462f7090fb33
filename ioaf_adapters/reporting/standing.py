"""This module says which verdicts stand in a report, so that all its views tell one story.

A row's verdict is that on its strongest attack. A weaker attack in the row may have failed, as
FGSM does beside a sound PGD, or as the program's attack does beside its repair. It is then
*superseded*: every view says by how much it was too weak, and which figure takes its place. Its own
verdict stays in its cell and its details, and does not decide the headline.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import advice, names, terms
from .answer import in_points, is_below_our_mean, points
from .data import Evaluation, Verdict
from .rows import BEST_FIRST, REPAIRED, Cell, Row
from .table import Overview
from .verdicts import is_too_high
from .wording import FIRST_ATTACK

MOST_CORRECTIONS = 4  # A view words so many. The table's marks show the rest.
_PLAIN_OPENINGS = ("the", "a", "this", "it", "its", "we", "some", "no", "queries")

# Each verdict has a phrase that follows the name of an attack.
VERDICT_PHRASES: dict[Verdict, str] = {
    "no_known_failure": "shows no known failure",
    "not_checked": "could not be fully checked",
    "unreliable": "is unreliable",
    "invalid": "is invalid",
}


def is_superseded(evaluation: Evaluation, overview: Overview) -> bool:
    """Return whether the evaluation did not pass, and a repair or a sounder attack replaces it.

    Nothing replaces an accuracy that is invalid or too low, since its attack was not too weak.
    """
    row = overview.row_of(evaluation)
    if row is None or evaluation.verdict in ("no_known_failure", "invalid"):
        return False
    attack, strongest = row.strongest
    if evaluation.understatement or attack == overview.attack_of(evaluation):
        return False
    is_sounder = BEST_FIRST.index(strongest.verdict) < BEST_FIRST.index(evaluation.verdict)
    return is_sounder or strongest.is_repair


def with_needed_advice(message: str, evaluation: Evaluation, overview: Overview) -> str:
    """Drop a message's advice to repair if the row has a repair, or a stronger attack passes."""
    row = overview.row_of(evaluation)
    if row is None:
        return message
    has_sound_attack = row.verdict == "no_known_failure" and is_superseded(evaluation, overview)
    if row.has_repair or has_sound_attack:
        return advice.without_repair(message)
    return message


def strongest_attack(row: Row) -> str:
    """Return the subject of a sentence on the row's strongest attack, such as "the repair"."""
    attack, cell = row.strongest
    if attack == REPAIRED:
        return "the search" if cell.evaluation.search else "the repair"
    return subject(attack, cell.evaluation)


def subject(attack: str, evaluation: Evaluation) -> str:
    """Return the name of an attack's column as the subject of a sentence."""
    if evaluation.is_of_examples:
        return "the attack behind the precomputed examples"
    if evaluation.is_ours and terms.was_repaired(evaluation):  # Its own cell has that attack.
        return f"the {FIRST_ATTACK} that the repair began with"
    if evaluation.is_ours and attack.startswith(("repair", "search")):
        return f"the {names.bracketed(attack)}"
    if evaluation.is_ours:
        return f"the result of the {names.bracketed(attack)}"
    return names.bracketed(attack)


def as_sentence(words: str) -> str:
    """Begin the words with a capital, unless they begin with a name, and end them with a stop."""
    if words.partition(" ")[0] in _PLAIN_OPENINGS:
        words = words[0].upper() + words[1:]
    return f"{words}."


def figure_of(cell: Cell) -> str:
    """Return a cell's accuracy, and in segmentation also its mIoU."""
    if cell.miou is None:
        return f"{cell.accuracy:.1%}"
    return f"a pixel accuracy of {cell.accuracy:.1%} and an mIoU of {cell.miou:.1%}"


def excess(evaluations: Sequence[Evaluation], determiner: str = "its") -> str:
    """Return a clause on how far the accuracies of one attack's evaluations are too high."""
    overstatements = [evaluation.overstatement for evaluation in evaluations]
    proved = [overstatement.proved for overstatement in overstatements if overstatement]
    if all(evaluation.is_segmentation for evaluation in evaluations):
        of_miou = [evaluation.miou_overstatement or 0 for evaluation in evaluations]
        if any(proved + of_miou):
            return (
                f"{determiner} results are too high by at least {_range(proved)} of pixel "
                f"accuracy and {_range(of_miou)} of mIoU"
            )
    accuracy = f"{determiner} accuracy"
    # Examples lower the mean over many passes, which the program's own draws may be below.
    if any(map(is_below_our_mean, evaluations)):
        accuracy = f"{determiner} mean accuracy over many passes"
    elif len(evaluations) == 1:
        accuracy += f" of {evaluations[0].received_accuracy:.1%}"
    if all(proved):
        return f"{accuracy} is at least {_range(proved)} too high"
    lower_ends = [overstatement.interval[0] for overstatement in overstatements if overstatement]
    return f"{accuracy} is very likely at least {_range(lower_ends)} too high"


def _range(shares: Sequence[float]) -> str:
    if points(min(shares)) == points(max(shares)):
        return in_points(max(shares))
    return f"{points(min(shares))} to {points(max(shares))} points"


@dataclass(frozen=True)
class Correction:
    """One `attack` failed in the same way in these `rows` of one model, and was superseded.

    `evaluations` has its evaluation in each row.
    """

    attack: str
    rows: list[Row]
    evaluations: list[Evaluation]

    @property
    def fault(self) -> str:
        """A clause on the superseded attack."""
        first = self.evaluations[0]
        attack = subject(self.attack, first)
        if is_too_high(first):
            return f"{attack} was too weak: {excess(self.evaluations)}"
        if first.verdict == "unreliable":
            return f"{attack} showed signs of failure"
        return f"{attack} could not be fully checked"

    @property
    def replacement(self) -> str:
        """A sentence on the figure that takes its place."""
        row = self.rows[0]
        _, cell = row.strongest
        verdict = VERDICT_PHRASES[cell.verdict]
        if len(self.rows) > 1:
            return f"There the strongest attack is {strongest_attack(row)}, which {verdict}."
        return as_sentence(f"{strongest_attack(row)} gives {figure_of(cell)}, and {verdict}")


def corrections(overview: Overview) -> list[Correction]:
    """Return all that was superseded. Of a training run, only the last epoch counts."""
    by_kind: dict[tuple[object, ...], Correction] = {}
    last_epochs = {id(row) for table in overview.tables for row in table.last_rows}
    for evaluation in overview.evaluations:
        row = overview.row_of(evaluation)
        if row and id(row) in last_epochs and is_superseded(evaluation, overview):
            attack = overview.attack_of(evaluation)
            fault = (evaluation.verdict, is_too_high(evaluation))
            kind = (row.model, row.epoch, attack, fault, strongest_attack(row), row.verdict)
            correction = by_kind.setdefault(kind, Correction(attack, [], []))
            correction.rows.append(row)
            correction.evaluations.append(evaluation)
    return list(by_kind.values())


def corrections_in_words(overview: Overview) -> Iterator[str]:
    """Yield what was superseded and by what, with one text for the same rows."""
    by_replacement: defaultdict[tuple[str, str], list[Correction]] = defaultdict(list)
    rows = overview.rows
    threats_differ = len({row.threat for row in rows}) > 1
    for correction in corrections(overview):
        row = correction.rows[0]
        place = row.model
        if threats_differ:
            place += f" under {names.threats(correction.evaluations)}"
        by_replacement[place, correction.replacement].append(correction)
    for (place, replacement), alike in list(by_replacement.items())[:MOST_CORRECTIONS]:
        faults = [correction.fault for correction in alike[:MOST_CORRECTIONS]]
        if len(rows) > 1:
            faults[0] = f"Against {place}, {faults[0]}"
        yield " ".join([*map(as_sentence, faults), replacement])
    if len(by_replacement) > MOST_CORRECTIONS:
        yield "A stronger attack takes the place of a weak one in further rows too."
