"""Reads each view of a report as plain words."""

import csv
import html
import io
import re

from browser import elements


def words_of(report):
    """Return the words of each view, on one line and without markup."""
    terminal = io.StringIO()
    report.show(terminal, details=True)
    page = re.sub(r"<style>.*?</style>|<[^>]+>", " ", report.to_html(), flags=re.DOTALL)
    views = {
        "terminal": terminal.getvalue(),
        "page": html.unescape(page),
        "paragraph": report.to_paragraph(),
        "markdown": html.unescape(report.to_markdown().replace("\\", "")),
        "latex": report.to_latex().replace("\n% ", " ").replace("\\", ""),
    }
    return {name: " ".join(text.split()) for name, text in views.items()}


def lines_of(text):
    """Return a dict for each line of a CSV."""
    return list(csv.DictReader(io.StringIO(text)))


def banner_of(report):
    """Return the verdict at the top of the page, and the words there."""
    verdict, markup = re.search(r'<p class="verdict (\w+)">(.*?)</p>', report.to_html()).groups()
    _, words = elements(markup)
    return verdict, words
