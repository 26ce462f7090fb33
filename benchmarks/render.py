"""Writes docs/results.md from the recorded benchmarks: `python benchmarks/render.py`.

A benchmark that is run with `--record` leaves a file in benchmarks/results (see record.py). Each
file becomes one section of the page, with its headline figures and its tables. A benchmark that
has no file is left out.
"""

import argparse
import json
import sys
import textwrap

from record import RESULTS, ROOT, markdown_heading, markdown_row

PAGE = ROOT / "docs" / "results.md"

# The sections come in this order. Any other record follows them.
ORDER = [
    "verdicts",
    "composed",
    "repair",
    "defences",
    "curves",
    "outputs",
    "search",
    "tables",
    "calibration",
    "checklist",
    "binarization",
    "overfitting",
    "passes",
    "speed",
    "costs",
    "frameworks",
    "large_reports",
]
INTRODUCTION = """\
# Results

This page has the figures that the benchmarks have measured. Each table ends with its command, and
with the commit, the date and the machine of its run. Names such as `standard` and `kwta` are
models of the package's [zoo](zoo.md), which classify the MNIST digits of LeCun, Cortes and Burges.
AutoAttack is by Croce and Hein (2020).

Other people trained the four *published networks*: `wong_mnist` is by Wong et al. (2020),
`trades_mnist` by Zhang et al. (2019), and `wong_kolter_mnist` by Wong and Kolter (2018).
`cnn_a_adv_cifar` comes from alpha-beta-CROWN, and classifies Krizhevsky's CIFAR-10 images.

`python benchmarks/render.py` writes this page from the files in `benchmarks/results`. To renew a
table, run its command with `--record`, and then write the page again. In a command, `CACHE` is a
folder from which a stopped run resumes, and `PUBLISHED` is a folder with the files that
`benchmarks/published.py` lists. `CAMVID` is a folder that `benchmarks/other_outputs/camvid.py`
describes."""
LINE_LENGTH = 100


def render(folder):
    """Return the text of the page for the records in this folder."""
    blocks = [INTRODUCTION]
    for path in sorted(folder.glob("*.json"), key=_position):
        blocks += _section(json.loads(path.read_text(encoding="utf-8")))
    return "\n\n".join(blocks) + "\n"


def _position(path):
    if path.stem in ORDER:
        return ORDER.index(path.stem), path.stem
    return len(ORDER), path.stem


def _section(record):
    """Return the paragraphs and tables of one benchmark."""
    origin = _origin(record)
    blocks = [f"## {record['title']}"]
    for table in record["tables"]:
        blocks.append(f"### {table['title']}")
        blocks.append(_wrapped(table["method"]))
        blocks.append(_table(table["columns"], table["rows"]))
        blocks.append(origin)
    if record["figures"]:
        blocks.append(f"### {record['title']}: headline figures")
        blocks.append("These figures come from the same run as the tables above.")
        blocks.append(_table(["figure", "value"], record["figures"].items()))
        blocks.append(origin)
    return blocks


def _origin(record):
    """Return the line below a table. A run that resumed from a cache may have several origins."""

    def listed(key):
        values = dict.fromkeys(origin[key] for origin in record["origins"])
        return " and ".join(values)

    details = f"Commit: {listed('commit')}. Date: {listed('date')}. Machine: {listed('machine')}."
    return f"Command: `{record['command']}`.\n{_wrapped(details)}"


def _wrapped(text):
    return textwrap.fill(text, LINE_LENGTH, break_long_words=False, break_on_hyphens=False)


def _table(columns, rows):
    lines = [markdown_heading(columns)]
    for row in rows:
        lines.append(markdown_row(cell.replace("|", "\\|") for cell in row))
    return "\n".join(lines)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    recorded = {path.stem for path in RESULTS.glob("*.json")}
    if not recorded:
        sys.exit("No benchmark has been recorded. Run one with --record first.")
    PAGE.write_text(render(RESULTS), encoding="utf-8")
    print(f"Wrote {PAGE}.")
    missing = [name for name in ORDER if name not in recorded]
    if missing:
        print(f"These benchmarks have no record, and are left out: {', '.join(missing)}.")


if __name__ == "__main__":
    main()
