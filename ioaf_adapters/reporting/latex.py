"""The paper's table in LaTeX. It needs booktabs, and no other package."""

import re
import textwrap
import unicodedata

from . import grids
from .data import Run
from .grids import Entry, Grid
from .notices import printable
from .paragraph import paragraph
from .table import Overview

_LETTERS = 104  # in a line of small type, 16 cm long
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
_GREEK_CAPITALS = "ΓΔΘΛΞΠΣΦΨΩ"
_NORM = re.compile(r"\bL(inf|[012]) eps(=| up to )([\d./e+-]+)")


def escaped(words: str) -> str:
    text = "".join(map(_character, unicodedata.normalize("NFC", printable(words))))
    return re.sub(r"-(?=-)|'(?=')", r"\g<0>{}", text)  # which would join into one sign


def _character(char: str) -> str:
    is_accented = char < _LATIN_END and _ACCENTED.fullmatch(unicodedata.normalize("NFD", char))
    if char in _ESCAPES or char.isascii() or char in _AS_THEY_ARE or is_accented:
        return _ESCAPES.get(char, char)
    if char in _GREEK_CAPITALS or ("\u03b1" <= char <= "\u03c9" and char not in "\u03bf\u03c2"):
        letter = unicodedata.name(char).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{letter.capitalize() if char.isupper() else letter}$"
    return f"(U+{ord(char):04X})"  # it has no glyph, and would stop the compiler


def _with_norms(words: str) -> str:
    def formula(found: re.Match[str]) -> str:
        order, relation = found[1].replace("inf", r"\infty"), "=" if found[2] == "=" else r"\le"
        return rf"$\ell_{order}$, $\varepsilon {relation} {found[3]}$"

    return _NORM.sub(formula, escaped(words))


def _entry(entry: Entry, is_threat: bool) -> str:
    text = (_with_norms if is_threat else escaped)(entry.text)
    text = f"{{{text}}}" if text.lstrip().startswith(("[", "*")) else text  # or \\ would take it
    return text + rf"\rlap{{$^{{{entry.mark}}}$}}" * bool(entry.mark)


def _heading(words: str) -> str:
    lines = [_entry(Entry(each), False) for each in words.split(", ")]
    return lines[0] if len(lines) == 1 else r"\shortstack{" + r" \\ ".join(lines) + "}"


def _table(grid: Grid) -> str:
    columns = "".join("r" if it in grid.numeric else "l" for it in range(len(grid.heading)))
    threats = [each == "threat model" for each in grid.heading]
    rows = [" & ".join(map(_entry, row, threats)) + r" \\" for row in grid.rows]
    lines = [r"\toprule", " & ".join(map(_heading, grid.heading)) + r" \\", r"\midrule"]
    body = textwrap.indent("\n".join([*lines, *rows, r"\bottomrule"]), "    ")
    caption = _with_norms(f"{grid.title}. {grids.legend([grid])}")
    return (
        "\\begin{table}\n  \\centering\\small\\setlength{\\tabcolsep}{3pt}\n"
        f"  \\caption{{{caption}}}\n"
        f"  \\begin{{tabular}}{{{columns}}}\n{body}\n  \\end{{tabular}}\n\\end{{table}}\n"
    )


def evaluation_section(overview: Overview, run: Run) -> str:
    return _with_norms(paragraph(overview, run))


def tables(overview: Overview, run: Run) -> str:
    """The paragraph follows as a comment."""
    found = (
        _table(it)
        for each in overview.tables
        for it in grids.paper_grids(each, _LETTERS, "", False)
    )
    words = evaluation_section(overview, run)
    lines = textwrap.wrap(words, _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(["% Needs \\usepackage{booktabs}", *found, *(f"% {it}" for it in lines), ""])
