"""This module writes the paper's table and paragraph as LaTeX.

The output needs booktabs and no other package, and must compile under pdflatex whatever the user's
models and attacks are called. So every character of a name is escaped, and one that pdflatex has no
glyph for is written as its code point.
"""

import re
import textwrap
import unicodedata

from . import alerts, grids
from .data import Run
from .grids import Grid, GridCell
from .notices import printable
from .paragraph import paragraph
from .table import Overview

_LETTERS = 104  # This many fit in a line of small type that is 16 cm long.
_COMMENT_WIDTH = 98
_ESCAPES = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{INFINITY}": r"$\infty$",
    "\N{SCRIPT SMALL L}": r"$\ell$",
}
# Without a font package, pdflatex has these, and the accents from grave to cedilla but the ogonek.
_AS_THEY_ARE = "ßøØłŁæÆœŒ±°\N{MULTIPLICATION SIGN}\N{EN DASH}\N{EM DASH}"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_LATIN_END = "\u017f"
# These Greek letters have a command. The others look like Latin ones, or are the final sigma.
_GREEK = re.compile("[ΓΔΘΛΞΠΣΦΨΩ\u03b1-\u03be\u03c0\u03c1\u03c3-\u03c9]")
_LIGATURE_START = re.compile(r"-(?=-)|'(?=')")  # TeX would join two of these into one sign.
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?(?:/255)?"
_NORM = re.compile(r"\bL(inf|[012])\b(?!\\_)")  # An underscore shows that it is part of a name.
_NORM_BEFORE_EPS = re.compile(r"\b(L(?:inf|[012])) (?=eps[= ])")
_EPS = re.compile(rf"\beps\b(?!\\_)(?:(=| up to )({_NUMBER}))?")


def tables(overview: Overview, run: Run) -> str:
    """Return the report's tables, followed by its paragraph as a comment."""
    blocks = [r"% Needs \usepackage{booktabs}"]
    warnings = alerts.of_results(overview)
    for table in overview.tables:
        for grid in grids.paper_grids(table, _LETTERS, unit="", can_wrap=False):
            blocks.append(_table(grid, warnings))
    words = evaluation_section(overview, run)
    lines = textwrap.wrap(words, _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    blocks += [f"% {line}" for line in lines]
    return "\n".join(blocks) + "\n"


def evaluation_section(overview: Overview, run: Run) -> str:
    """Return the paragraph for a paper's evaluation section."""
    return with_formulas(paragraph(overview, run))


def _table(grid: Grid, warnings: list[str]) -> str:
    """The `warnings` end the caption, in bold."""
    alignments = ["l"] * len(grid.heading)
    for column in grid.numeric:
        alignments[column] = "r"
    headings = [_heading(heading) for heading in grid.heading]
    rows = [r"\toprule", " & ".join(headings) + r" \\", r"\midrule"]
    for row in grid.rows:
        cells = [_cell(entry, heading) for entry, heading in zip(row, grid.heading, strict=True)]
        rows.append(" & ".join(cells) + r" \\")
    rows.append(r"\bottomrule")
    caption = with_formulas(f"{grid.title}. {grids.legend([grid])}")
    for warning in warnings:
        caption += r" \textbf{" + with_formulas(warning) + "}"
    lines = [
        r"\begin{table}",
        r"  \centering\small\setlength{\tabcolsep}{3pt}",
        r"  \caption{" + caption + "}",
        r"  \begin{tabular}{" + "".join(alignments) + "}",
        textwrap.indent("\n".join(rows), "    "),
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _heading(heading: str) -> str:
    """A heading is stacked, with a line for each part between its commas."""
    lines = [_guarded(_escaped(words)) for words in heading.split(", ")]
    if len(lines) == 1:
        return lines[0]
    return r"\shortstack{" + r" \\ ".join(lines) + "}"


def _cell(entry: GridCell, heading: str) -> str:
    if heading == "threat model":
        text = _guarded(with_formulas(entry.text))
    else:
        text = _guarded(_escaped(entry.text))
    if entry.mark:
        text += r"\rlap{$^{" + entry.mark + "}$}"
    return text


def _guarded(text: str) -> str:
    """Put braces around text that the line break before it would take for its argument."""
    if text.lstrip().startswith(("[", "*")):
        return "{" + text + "}"
    return text


def with_formulas(words: str) -> str:
    """Escape the words, and set each threat model such as "Linf eps=8/255" as mathematics."""
    text = _NORM_BEFORE_EPS.sub(r"\1, ", _escaped(words))
    return _EPS.sub(_eps_as_formula, _NORM.sub(_norm_as_formula, text))


def _norm_as_formula(match: re.Match[str]) -> str:
    order = match[1].replace("inf", r"\infty")
    return rf"$\ell_{order}$"


def _eps_as_formula(match: re.Match[str]) -> str:
    if match[2] is None:
        return r"$\varepsilon$"
    relation = "=" if match[1] == "=" else r"\le"
    return rf"$\varepsilon {relation} {match[2]}$"


def _escaped(words: str) -> str:
    composed = unicodedata.normalize("NFC", printable(words))
    text = "".join(map(_escaped_character, composed))
    return _LIGATURE_START.sub(r"\g<0>{}", text)


def _escaped_character(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    is_accented = char < _LATIN_END and _ACCENTED.fullmatch(unicodedata.normalize("NFD", char))
    if char.isascii() or char in _AS_THEY_ARE or is_accented:
        return char
    if _GREEK.fullmatch(char):
        command = unicodedata.name(char).split()[-1].lower().replace("lamda", "lambda")
        if char.isupper():
            command = command.capitalize()
        return f"$\\{command}$"
    return f"(U+{ord(char):04X})"  # It has no glyph, and would stop the compiler.
