"""Keeps the numbers that a program prints, logs or returns, and looks for an accuracy among them.

`TRANSCRIPT` is told of all that the program writes and returns. For each scoring of an attack's
results, it fills a `Statements` with what follows. `counting.py` then asks those statements whether
they hold a given accuracy.

An accuracy that we have reconstructed counts only if the program states it. A number may equal it
by chance, so every rule here narrows what counts as a statement:

- It comes after the scoring, and before an attack on a new model. Once a number is stated, any
  attack or new model ends that time.
- It is printed precisely enough to tell one sample more or less, or to three digits.
- The words before it do not call it something else, such as eps or the clean accuracy.
- A returned number comes from a function that was running during all of the scoring.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import zip_longest
from operator import methodcaller
from weakref import WeakSet

_KEPT_EVENTS = 400  # A scoring that we recognise late can still claim this many events.
_MOST_CHARACTERS = 20_000  # We read this many characters after one scoring.
_SINGLE_PRECISION = 2e-7  # A share that was computed in float32 has this error.
_ENOUGH_DIGITS = 3
_MANY_SAMPLES = 20  # Among this many, a number is seldom the complement of a count by chance.
_SCALES = (1, 100)  # An accuracy is stated as a share or as a percentage.

# The groups are the whole part, the fraction with its point, and the percent sign.
_NUMBER = re.compile(r"(?<![\w.-])(\d+)(\.\d*)?(?!\w|\.\d)\s*(%?)")

# These patterns are for the words before a number.
_SOMETHING_ELSE = re.compile(
    r"(eps\w*|radius|norm|l_?(2|inf)|alpha|lr|loss|time)\W*$|clean|natural|benign|standard",
    re.IGNORECASE,
)
_ACCURACY = re.compile(r"acc|correct", re.IGNORECASE)
_FAILURE_RATE = re.compile(r"err|succ|asr|fool|misclass|wrong|broken", re.IGNORECASE)
_CONTINUATION = re.compile(r"\s*([/(\[]|(out )?of)\s*")  # An example is "clean: 9/12 (75%)".


class Match(IntEnum):
    """Says how a program has stated an accuracy. A higher member is better evidence."""

    NONE = 0
    COMPLEMENT = 1  # It is one minus the accuracy, with no word that says so. It confirms nothing.
    FIRST_COMPLEMENT = 2  # That complement is the very first number, and there are many samples.
    FAILURE_RATE = 3  # That complement is called an error rate or a success rate.
    ACCURACY = 4


@dataclass(frozen=True)
class Moment:
    """A moment in the program's run."""

    position: int  # The transcript had this many events.
    frames: frozenset[int]  # The functions with these keys were running.


@dataclass(frozen=True)
class _StatedNumber:
    value: float
    last_digit: float  # One unit in its last digit has this value, which is 0 if it is exact.
    may_be_share: bool
    may_be_count: bool
    is_failure_rate: bool = False
    is_accuracy: bool = False

    def equals(self, count: float, samples: int, *, coarsely: bool = False) -> bool:
        """Return whether it is this count of the samples, or their share, or their percentage.

        A share that is printed with too few digits must be exact, unless it is taken `coarsely`.
        """
        if self.may_be_count and self.value == count:
            return True
        if not self.may_be_share:
            return False
        for scale in _SCALES:
            tolerance = _SINGLE_PRECISION * scale
            if coarsely or self._is_precise(samples, scale):
                tolerance += self.last_digit / 2
            if abs(self.value - scale * count / samples) <= tolerance:
                return True
        return False

    def _is_precise(self, samples: int, scale: int) -> bool:
        tells_samples_apart = self.last_digit * samples <= scale
        has_enough_digits = self.value >= self.last_digit * 10 ** (_ENOUGH_DIGITS - 1)
        return tells_samples_apart or has_enough_digits


class Statements:
    """What the program has stated since one scoring. The transcript calls its `note_` methods."""

    def __init__(self, frames: Iterable[int]) -> None:
        self.frames = set(frames)  # These are the keys of the functions whose results count.
        self.is_open = True  # What the program states next may still be about this scoring.
        self.text = ""
        self.returned: list[float] = []
        self._has_met_other_model = False
        self._before_next_attack: Statements | None = None

    @property
    def before_next_attack(self) -> "Statements":
        """Return the part that is surely about this scoring."""
        return self._before_next_attack or self

    def note_written(self, text: str) -> None:
        self.text += text
        self.is_open = len(self.text) <= _MOST_CHARACTERS

    def note_returned(self, frame: int, numbers: list[float], text: str) -> None:
        if frame in self.frames:
            self.frames.discard(frame)
            self.returned += numbers
            self.text += text

    def note_attack(self) -> None:
        if self._before_next_attack is None:
            self._before_next_attack = Statements(frames=())
            self._before_next_attack.text = self.text
            self._before_next_attack.returned = list(self.returned)
        self.is_open = not self._has_met_other_model and not self._has_number()

    def note_other_model(self) -> None:
        self._has_met_other_model = True
        self.is_open = not self._has_number()

    def _has_number(self) -> bool:
        has_returned_float = any(isinstance(value, float) for value in self.returned)
        return has_returned_float or bool(_NUMBER.search(self.text))

    def match(self, robust: float, samples: int) -> Match:
        """Return how the program has stated that this many of the samples are robust."""
        returned = _without_clean_accuracy(self.returned, samples)
        numbers = [*_printed_numbers(self.text, samples), *map(_returned_number, returned)]
        best = Match.NONE
        for position, number in enumerate(numbers):
            if number.equals(robust, samples) and not number.is_failure_rate:
                return Match.ACCURACY
            if number.equals(samples - robust, samples) and not number.is_accuracy:
                if number.is_failure_rate:
                    best = Match.FAILURE_RATE
                elif position == 0 and samples >= _MANY_SAMPLES:
                    best = Match.FIRST_COMPLEMENT
                else:
                    best = max(best, Match.COMPLEMENT)
        return best

    def may_be(self, robust: float, samples: int) -> bool:
        """Return whether some number, however coarse, may be this accuracy or its complement."""
        numbers = [*_printed_numbers(self.text, samples), *map(_returned_number, self.returned)]
        for number in numbers:
            for count in (robust, samples - robust):
                if number.equals(count, samples, coarsely=True):
                    return True
        return False

    def has_accuracy(self, samples: int) -> bool:
        """Return whether the program has printed any accuracy, or has returned what may be one."""
        for number in _printed_numbers(self.text, samples):
            if number.is_accuracy or number.is_failure_rate:
                return True
        return any(_may_be_share(value, samples) for value in self.returned)


def _returned_number(value: float) -> _StatedNumber:
    is_integer = isinstance(value, int)
    return _StatedNumber(
        value, last_digit=0, may_be_share=not is_integer, may_be_count=value > 1 or is_integer
    )


def _without_clean_accuracy(returned: list[float], samples: int) -> list[float]:
    """Drop the highest of several numbers that may be accuracies, since they have no names."""
    shares = {value for value in returned if _may_be_share(value, samples)}
    if len(shares) < 2:
        return returned
    clean_accuracy = max(shares)
    return [value for value in returned if value != clean_accuracy]


def _may_be_share(value: float, samples: int) -> bool:
    """Return whether the value is the share or the percentage of a whole number of the samples."""
    if not isinstance(value, float):
        return False
    counts = [value * samples / scale for scale in _SCALES if 0 <= value <= scale]
    return any(abs(count - round(count)) <= _SINGLE_PRECISION * samples for count in counts)


def _printed_numbers(text: str, samples: int) -> Iterator[_StatedNumber]:
    """Yield the numbers in the text that may be a share or a count of the samples."""
    for line in text.splitlines():
        for number in _numbers_in_line(line, samples):
            if number.may_be_share or number.may_be_count:
                yield number


def _numbers_in_line(line: str, samples: int) -> Iterator[_StatedNumber]:
    """Yield each number that the words before it do not call something else.

    A printed number may be a count only if the number of samples follows it, as in "45 of 60".
    """
    tokens = list(_NUMBER.finditer(line))
    previous_end = 0
    words = ""
    for token, next_token in zip_longest(tokens, tokens[1:]):
        between = line[previous_end : token.start()]
        previous_end = token.end()
        if not _CONTINUATION.fullmatch(between):
            words = between
        if _SOMETHING_ELSE.search(words):
            continue
        whole, fraction, percent_sign = token.groups("")
        decimals = len(fraction.removeprefix("."))
        is_failure_rate = bool(_FAILURE_RATE.search(words))
        yield _StatedNumber(
            value=float(whole + fraction),
            last_digit=10.0**-decimals,
            may_be_share=bool(fraction or percent_sign),
            may_be_count=next_token is not None and float(next_token[1]) == samples,
            is_failure_rate=is_failure_rate,
            is_accuracy=bool(_ACCURACY.search(words)) and not is_failure_rate,
        )


_Event = Callable[[Statements], None]


class Transcript:
    """Passes each event of the program to the `Statements` that are still open."""

    def __init__(self) -> None:
        # This counts the events, so that a scoring that we recognise late gets those since its own.
        self.position = 0
        self._recent: deque[_Event] = deque(maxlen=_KEPT_EVENTS)
        self._open: WeakSet[Statements] = WeakSet()

    def since(self, position: int, frames: Iterable[int]) -> Statements:
        """Return the statements from this position on, which go on growing while they are open."""
        statements = Statements(frames)
        recent = list(self._recent)
        missed = self.position - position
        first_missed = max(0, len(recent) - missed)
        for event in recent[first_missed:]:
            if statements.is_open:
                event(statements)
        self._open.add(statements)
        return statements

    def note_written(self, text: str) -> None:
        """Note that the program has printed or logged this text."""
        if "\r" not in text:  # A progress bar is full of percentages.
            self._note(methodcaller("note_written", text[:_MOST_CHARACTERS]))

    def awaits_return(self, frame: int) -> bool:
        """Return whether the result of the function with this key may state an accuracy."""
        return any(frame in statements.frames for statements in list(self._open))

    def note_returned(self, frame: int, numbers: list[float], text: str) -> None:
        """Note what a function has returned. Numbers with names, as in a dict, come as `text`."""
        self._note(methodcaller("note_returned", frame, numbers, text))

    def note_attack(self) -> None:
        """Note that the program has run a further attack."""
        self._note(Statements.note_attack)

    def note_other_model(self) -> None:
        """Note that the program has queried a new model."""
        self._note(Statements.note_other_model)

    def _note(self, event: _Event) -> None:
        self.position += 1
        self._recent.append(event)
        for statements in list(self._open):
            if statements.is_open:
                event(statements)
            else:
                self._open.discard(statements)


TRANSCRIPT = Transcript()
