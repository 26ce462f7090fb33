"""This module keeps secrets and input data out of what a report quotes from the user's program.

A report quotes three things: the command line, an attack's settings, and error messages. Of the
first two we keep only what is known to be harmless. A message is free text, so there we keep
ordinary words and single numbers, and hide whatever else we can recognise. Each function leaves
its own result unchanged, so a report may pass through it any number of times.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from .data import Evaluation, Scalar

HIDDEN = "***"

_SHORTEST_SECRET = 4  # A shorter value would match parts of every message.
_LONGEST_WORD = 32
_LONGEST_SETTING = 80
_MOST_DIMENSIONS = 6  # A longer list of whole numbers is no shape.
_DIGEST_LENGTH = 4  # This tells a few values apart, and is too short to identify one.

# A whole number of ten digits or more is likelier an account or a key than a setting.
_DECIMAL = r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?"
_NUMBER = re.compile(rf"{_DECIMAL}(/{_DECIMAL})?|[-+]?inf|nan", re.ASCII)
# Words such as "loss", "cuDNN", "CrossEntropyLoss", "float32" and "Conv2d" match this.
_ORDINARY_WORD = re.compile(
    r"([a-z]{1,20}|[A-Z]{1,12})?([A-Z][a-z]{1,19})*[A-Z]{0,5}(\d{1,2}([dD]|[A-Z]?[a-z]{3,12})?)?"
)
_NAME_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|passcode|secret|credential).*|.*(token|key|pwd)"
    r"|pass|pw|pin|pincode|t?otp|mfa|o?auth|authorization|bearer|cookie|cvv|ssn"
)
# The text settings of a hand-written attack are all its text arguments, so only these are shown.
_ATTACK_SETTING = re.compile(
    r"eps|step|norm|loss|rand|mode|method|attack|kind|type|init|version|variant|order|constraint"
    r"|objective|criterion|optim|schedule|dist|proj|strategy",
    re.I,
)
_FUNCTION = re.compile(r"<?(\w+)>?:\d{1,5}")  # A function is recorded as its name and its line.
_ALREADY_HIDDEN = re.compile(r"\*\*\*[0-9a-f]*")

# These match the private parts of a message.
_URL = re.compile(r"\b([a-z][a-z0-9+]{1,20}://)[^\s'\"]+", re.I)
_ADDRESS = re.compile(r"(?<![^\s'\"(])[^\s'\"(]+@[^\s'\")]+")
_FOLDERS = re.compile(r"(?<![\w*/:.)])(~\w*|[A-Za-z]:)?([/\\]+[^/\\\s'\":,]+)+[/\\]+")
_ARRAY = re.compile(r"\b(tensor|array|Tensor|Array)\((?=[-\[\d.]).*")
_INNERMOST_LIST = re.compile(r"([\[(])([^\[\]()]*)([\])]|$)")
_LIST_OF_NUMBERS = re.compile(r"([-+\d.e,\s]|nan|inf)+")
_ROWS = re.compile(r"\[\s*\[.*")
_QUOTED = re.compile(r"(?<!\w)(b?)(['\"])(.*?)(\2(?!\w)|$)")
_ASSIGNED = re.compile(
    r"(?<![\w-])([\w-]+)(['\"]?\s*[=:]\s*(?:(?:Bearer|Basic) )?|\s+)(?=([^\s,;]+))"
)
_ALPHANUMERIC = re.compile(r"\d+\.\d+(?:e[-+]?\d+)?(?![^\W_])|[^\W_]+")
_MEASURE = re.compile(r"\d+(x\d+)+|\d{1,4}[A-Za-z]{1,3}")  # Examples are 3x32x32, 4D and 2GiB.


@dataclass(frozen=True)
class _Argument:
    """This is one word of a command line. `flag` is the part that names an option, if any does."""

    flag: str
    value: str
    is_secret: bool

    def __str__(self) -> str:
        if not self.value or (_NUMBER.fullmatch(self.value) and not self.is_secret):
            return self.flag + self.value
        return self.flag + HIDDEN


def public_command(command: Sequence[str]) -> list[str]:
    """Return the script's name, the flags' names and plain numbers, with the rest hidden."""
    if not command:
        return []
    script = re.split(r"[/\\]", command[0].rstrip("/\\"))[-1]
    return [script, *map(str, _arguments(command[1:]))]


def _arguments(words: Iterable[str]) -> Iterator[_Argument]:
    """Split each word into a flag and a value, and say whether that value may be a secret."""
    previous = ""
    has_flags = True
    follows_secret = False  # A flag may take several values.
    for word, following in pairwise([*words, ""]):
        awaits_secret = previous.startswith("--") and "=" not in previous and _is_secret(previous)
        flag = ""
        if not awaits_secret:  # A secret may itself look like a flag.
            flag = _flag_of(word, following, has_flags)
        value = word.removeprefix(flag)
        if flag:
            follows_secret = _is_secret(flag)
        # The flag -p gives a norm to some programs, and a password to others.
        is_pin = "-p" in (flag.lower(), previous.lower()) and bool(re.fullmatch(r"\d{4,}", value))
        yield _Argument(flag, value, follows_secret or is_pin)
        follows_secret |= _is_secret(word.partition("=")[0])
        has_flags &= word != "--"
        previous = word


def _process_arguments() -> Iterator[_Argument]:
    """Yield this process's arguments. The program may have put any objects among them."""
    return _arguments(map(str, sys.argv[1:]))


def _flag_of(word: str, following: str, has_flags: bool) -> str:
    """Return the start of a word that names an option: "--eps", "--eps=", "-e" or "eps="."""
    name, equals, value = word.partition("=")
    is_assignment = bool(value) and not value.startswith("=")  # Base64 ends in equals signs.
    if not word.startswith("-"):
        is_setting = is_assignment and _is_name(name.lstrip("+~"))  # Hydra takes "+db.user=x".
        if is_setting:
            return name + equals
        return ""
    if not has_flags or _NUMBER.fullmatch(word):
        return ""
    if word.startswith("--"):
        if _is_name(name):
            return name + equals
        return ""
    if len(name) <= len("-e"):
        return name + equals
    takes_number = _NUMBER.fullmatch(value or following)
    if takes_number and name.islower() and _is_name(name) and not name.startswith("-p"):
        return name + equals  # Some programs write their long flags as in "-eps 0.03".
    return word[:2] if word[1].isalpha() else ""  # What follows may be a value, as in -pSECRET.


def _is_name(text: str) -> bool:
    """Return whether the text is made of ordinary words, as the name of a flag or a variable is."""
    return all(map(_is_ordinary, re.split(r"[-_.\[\]]|::", text)))


def _is_ordinary(word: str) -> bool:
    return len(word) <= _LONGEST_WORD and bool(_ORDINARY_WORD.fullmatch(word))


def _is_secret(name: str) -> bool:
    """Return whether a flag or a variable is named like a password."""
    words = [word.lower() for word in _NAME_PARTS.findall(name)]
    if words == ["pin", "memory"]:
        return False
    return any(map(_SECRET_WORD.fullmatch, words))


def _given_secrets() -> set[str]:
    """Return the values of this process's flags and variables that are named like a password."""
    values = {argument.value for argument in _process_arguments() if argument.is_secret}
    for name, value in list(os.environ.items()):
        if name not in ("PWD", "OLDPWD") and _is_secret(name):
            values.add(value)
    return {value for value in values if len(value) >= _SHORTEST_SECRET}


def with_public_settings(evaluations: Iterable[Evaluation]) -> Iterator[Evaluation]:
    """Yield each evaluation with only those settings readable that are numbers or keywords."""
    secrets = _given_secrets()
    for evaluation in evaluations:
        is_handwritten = evaluation.library == "handwritten"
        settings = {
            name: _public_setting(name, value, secrets, is_handwritten=is_handwritten)
            for name, value in evaluation.settings.items()
            if not is_handwritten or _is_name(name)  # The keys of a dict may be file names.
        }
        if settings == evaluation.settings:
            yield evaluation
        else:
            yield replace(evaluation, settings=settings)


def _public_setting(name: str, value: Scalar, secrets: set[str], *, is_handwritten: bool) -> Scalar:
    if value is None or isinstance(value, bool):
        return value
    if _is_secret(name) or (isinstance(value, str) and value in secrets):
        return HIDDEN
    if not isinstance(value, str) or _NUMBER.fullmatch(value) or _ALREADY_HIDDEN.fullmatch(value):
        return value
    function = _FUNCTION.fullmatch(value)
    if function and _is_name(function[1]):
        return value
    is_keyword = len(value) <= _LONGEST_SETTING and all(map(_is_name, value.split(", ")))
    if is_keyword and (not is_handwritten or _ATTACK_SETTING.search(name)):
        return value
    return stand_in(value)


def stand_in(text: str) -> str:
    """Return a replacement that keeps evaluations apart which differ only in this text."""
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return HIDDEN + digest[:_DIGEST_LENGTH]


def without_arguments(message: str) -> str:
    """Hide in a message whatever `public_command` hides of this process's command line."""
    hidden = [argument for argument in _process_arguments() if str(argument).endswith(HIDDEN)]
    for argument in hidden:
        if len(argument.flag) == len("-p"):  # No boundary of a word lies before its value.
            message = _without(message, {argument.flag + argument.value})
    values = {argument.value for argument in hidden}
    return _without(message, {value for value in values if len(value) >= _SHORTEST_SECRET})


def public_text(text: str) -> str:
    """Return one line of text without its arrays, addresses, folders, quotations and tokens."""
    text = _without(text, _given_secrets())
    text = _ARRAY.sub(rf"\1({HIDDEN})", text)
    text = _ROWS.sub(f"[{HIDDEN}]", text)
    text = _INNERMOST_LIST.sub(_public_list, text)
    text = _URL.sub(rf"\1{HIDDEN}", text)
    text = _ADDRESS.sub(HIDDEN, text)
    home = os.path.expanduser("~")
    if os.path.dirname(home) != home:
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text)
    text = _FOLDERS.sub("", text)
    text = _QUOTED.sub(_public_quotation, text)
    text = _without(text, set(_announced_secrets(text)))
    return _ALPHANUMERIC.sub(_public_word, text)


def _without(text: str, values: set[str]) -> str:
    """Hide each value wherever it stands as a whole word, the longest first."""
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", HIDDEN, text)
    return text


def _public_list(match: re.Match[str]) -> str:
    """Keep a shape or a pair of bounds, and hide any other list of numbers."""
    left_bracket, content, right_bracket = match.groups()
    if not _LIST_OF_NUMBERS.fullmatch(content):
        return match[0]
    count = len(content.replace(",", " ").split())
    is_shape = "." not in content and count <= _MOST_DIMENSIONS
    if is_shape or count <= 2:
        return match[0]
    return left_bracket + HIDDEN + right_bracket


def _public_quotation(match: re.Match[str]) -> str:
    """Keep a quoted name, such as an attribute's. Other quoted text is the program's data."""
    is_bytes, quote, content, _ = match.groups()
    if _is_name(content) and not is_bytes:
        return match[0]
    return quote + HIDDEN + quote


def _announced_secrets(text: str) -> Iterator[str]:
    """Yield the x of "password=x" and "token: x", and that of "key x" unless it is a plain word."""
    for name, separator, value in _ASSIGNED.findall(text):
        is_prose = separator.isspace() and re.fullmatch(r"[a-z]+[.:)]?", value)
        if _is_secret(name) and not is_prose and len(value) >= _SHORTEST_SECRET:
            yield value


def _public_word(match: re.Match[str]) -> str:
    """Keep a number or an ordinary word. Anything else may be a token."""
    word = match[0]
    is_number = _NUMBER.fullmatch(word) or _MEASURE.fullmatch(word)
    return word if is_number or _is_ordinary(word) else HIDDEN
