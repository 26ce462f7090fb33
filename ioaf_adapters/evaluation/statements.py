"""The numbers that a program prints, logs or returns, and whether one of them is a given accuracy.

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
from operator import methodcaller
from weakref import WeakSet

_KEPT_EVENTS = 400  # A scoring that we recognise late can still claim so many.
_MOST_CHARACTERS = 20_000  # So many are read after one scoring.
_SINGLE_PRECISION = 2e-7  # A share that was computed in float32 has this error.
_ENOUGH_DIGITS = 3
_MANY_SAMPLES = 20  # Among so many, one number is seldom the complement of a count by chance.

_NUMBER = re.compile(r"(?<![\w.-])(\d+)(\.\d*)?(?!\w|\.\d)\s*(%?)")
_SOMETHING_ELSE = re.compile(
    r"(eps\w*|radius|norm|l_?(2|inf)|alpha|lr|loss|time)\W*$|clean|natural|benign|standard",
    re.IGNORECASE,
)
_ACCURACY = re.compile(r"acc|correct", re.IGNORECASE)
_FAILURE_RATE = re.compile(r"err|succ|asr|fool|misclass|wrong|broken", re.IGNORECASE)


class Match(IntEnum):
    """How a program has stated an accuracy. A higher member is better evidence."""

    NONE = 0
    COMPLEMENT = 1  # It is one minus the accuracy, with no word that says so. It confirms nothing.
    FIRST_COMPLEMENT = 2  # That is the very first number, and there are many samples.
    FAILURE_RATE = 3  # It is called an error or a success rate.
    ACCURACY = 4


@dataclass(frozen=True)
class Moment:
    """The transcript had so many events, and the functions with these keys were running."""

    position: int
    frames: frozenset[int]


@dataclass(frozen=True)
class _Number:
    value: float
    last_digit: float  # This is the value of one unit in it, or 0 if the number is exact.
    may_be_share: bool
    may_be_count: bool
    is_failure_rate: bool = False
    is_accuracy: bool = False

    def equals(self, count: float, samples: int, coarsely: bool = False) -> bool:
        """Return whether it is this count of the samples, or their share, or their percentage."""
        if self.may_be_count and self.value == count:
            return True
        return self.may_be_share and any(
            self._is_share(count, samples, unit, coarsely) for unit in (1, 100)
        )

    def _is_share(self, count: float, samples: int, unit: int, coarsely: bool) -> bool:
        error = _SINGLE_PRECISION * unit
        tells_samples_apart = self.last_digit * samples <= unit
        has_enough_digits = self.value >= self.last_digit * 10 ** (_ENOUGH_DIGITS - 1)
        if coarsely or tells_samples_apart or has_enough_digits:
            error += self.last_digit / 2
        return abs(self.value - unit * count / samples) <= error


class Statements:
    """What the program has stated since one scoring.

    `frames` has the ids of the functions whose return values count.
    """

    def __init__(self, frames: Iterable[int]) -> None:
        self.frames = set(frames)
        self.is_open = True
        self._has_moved_on = False  # The program has queried a new model since.
        self.text = ""
        self.returned: list[float] = []
        self._before_next_attack: Statements | None = None

    @property
    def before_next_attack(self) -> "Statements":
        """This is the part that is surely about this scoring."""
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
            self._before_next_attack = Statements(())
            self._before_next_attack.text = self.text
            self._before_next_attack.returned = list(self.returned)
        self.is_open = not self._has_moved_on and not self._has_number()

    def note_other_model(self) -> None:
        self._has_moved_on = True
        self.is_open = not self._has_number()

    def _has_number(self) -> bool:
        has_returned = any(isinstance(value, float) for value in self.returned)
        return has_returned or bool(_NUMBER.search(self.text))

    def match(self, robust: float, samples: int) -> Match:
        """Say how the program has stated that so many of the samples are robust."""
        best = Match.NONE
        returned = _lowest_accuracies(self.returned, samples)
        for position, number in enumerate(self._numbers(samples, returned)):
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
        return any(
            number.equals(count, samples, coarsely=True)
            for number in self._numbers(samples, self.returned)
            for count in (robust, samples - robust)
        )

    def has_accuracy(self, samples: int) -> bool:
        """Return whether the program has stated any accuracy, or has returned what may be one."""
        is_named = (
            number.is_accuracy or number.is_failure_rate for number in self._numbers(samples, [])
        )
        return any(is_named) or any(_may_be_share(value, samples) for value in self.returned)

    def _numbers(self, samples: int, returned: list[float]) -> Iterator[_Number]:
        for line in self.text.splitlines():
            for number in _numbers_in(line, samples):
                if number.may_be_share or number.may_be_count:
                    yield number
        for value in returned:
            is_integer = isinstance(value, int)
            yield _Number(
                value, 0, may_be_share=not is_integer, may_be_count=value > 1 or is_integer
            )


def _lowest_accuracies(returned: list[float], samples: int) -> list[float]:
    """Returned numbers have no names. Of two that may be accuracies, one is the clean accuracy."""
    shares = {value for value in returned if _may_be_share(value, samples)}
    return [value for value in returned if len(shares) < 2 or value != max(shares)]


def _may_be_share(value: float, samples: int) -> bool:
    if not isinstance(value, float):
        return False
    counts = (value * samples / unit for unit in (1, 100) if 0 <= value <= unit)
    return any(abs(count - round(count)) <= _SINGLE_PRECISION * samples for count in counts)


def _numbers_in(line: str, samples: int) -> Iterator[_Number]:
    """A printed count is one only if the number of samples follows it, as in "45 of 60"."""
    tokens = list(_NUMBER.finditer(line))
    start = 0
    earlier_words = ""
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        words = line[start : token.start()]
        start = token.end()
        if re.fullmatch(
            r"\s*([/(\[]|(out )?of)\s*", words
        ):  # It goes on, as in "clean: 9/12 (75%)".
            words = earlier_words
        earlier_words = words
        if _SOMETHING_ELSE.search(words):
            continue
        whole, fraction, percent = token.groups("")
        yield _Number(
            value=float(whole + fraction),
            last_digit=10.0 ** -len(fraction[1:]),
            may_be_share=bool(fraction or percent),
            may_be_count=following is not None and float(following[1]) == samples,
            is_failure_rate=bool(_FAILURE_RATE.search(words)),
            is_accuracy=bool(_ACCURACY.search(words)) and not _FAILURE_RATE.search(words),
        )


_Event = Callable[[Statements], None]


class Transcript:
    """Passes each event of the program to the `Statements` that are still open.

    `position` counts the events, so that a scoring that we recognise late gets those since its own.
    """

    def __init__(self) -> None:
        self.position = 0
        self._recent: deque[_Event] = deque(maxlen=_KEPT_EVENTS)
        self._open: WeakSet[Statements] = WeakSet()

    def since(self, position: int, frames: Iterable[int]) -> Statements:
        statements = Statements(frames)
        recent = list(self._recent)
        missed = self.position - position
        for event in recent[max(0, len(recent) - missed) :]:
            if statements.is_open:
                event(statements)
        self._open.add(statements)
        return statements

    def note_written(self, text: str) -> None:
        if "\r" not in text:  # A progress bar is full of percentages.
            self._note(methodcaller("note_written", text[:_MOST_CHARACTERS]))

    def awaits_return(self, frame: int) -> bool:
        return any(frame in statements.frames for statements in list(self._open))

    def note_returned(self, frame: int, numbers: list[float], text: str) -> None:
        """Numbers with names, as in a dictionary, come as `text`."""
        self._note(methodcaller("note_returned", frame, numbers, text))

    def note_attack(self) -> None:
        self._note(Statements.note_attack)

    def note_other_model(self) -> None:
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
