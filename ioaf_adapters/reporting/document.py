"""The public `Report`."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from . import comparisons, examples, files, storage
from .combine import combine
from .data import Evaluation, Run
from .epochs import flag_overfitting
from .files import FilePath
from .notices import Stderr, encodable
from .proofs import with_proofs
from .table import Overview, named


class Report:
    """What was seen of some evaluations. `print(report)` gives it as plain text."""

    def __init__(
        self, evaluations: Iterable[Evaluation] = (), run: Run | None = None, examples: Any = None
    ) -> None:
        compared = comparisons.flag_rises(with_proofs(list(evaluations)))
        self.evaluations = tuple(named(flag_overfitting(compared)))
        self.run = run or Run()
        self._examples = examples

    def to_dict(self) -> dict[str, Any]:
        """The report in its stored format."""
        return storage.encode(self.evaluations, self.run) | {"worst_case": self.worst_case()}

    def save(self, path: FilePath, *, permissions_from: FilePath | None = None) -> None:
        """Write it as JSON. The file is replaced whole or not at all, and `load` opens it.

        A replaced file keeps its permissions. A new one gets those of the file `permissions_from`.
        """
        with storage.refusing_if_out_of_memory("the report"):
            content = storage.dump(self.to_dict(), path)
        files.write(content, Path(path), permissions_from=permissions_from)

    @classmethod
    def load(cls, path: FilePath) -> "Report":
        """Read a saved report. Raises `ReportError` if the file is not one, or is too large."""
        with storage.refusing_if_out_of_memory(path):
            return cls(*storage.read(Path(path)))

    @classmethod
    def combine(cls, reports: Iterable["Report"]) -> "Report":
        """One report from the parts that several processes wrote. No sample counts twice."""
        parts = list(reports)
        runs = [part.run for part in parts]
        run = next((each for each in runs if each.partial), runs[0] if runs else None)
        joined, found = combine(part.evaluations for part in parts), None
        if all(part._examples is not None for part in parts):
            pairs = (zip(it.evaluations, it._examples, strict=True) for it in parts)
            held = {id(each): (each, own) for part in pairs for each, own in part}
            found = [examples.joined(it, [held[id(each)] for each in of]) for it, of in joined]
        return cls((_with_pictures(whole, sources) for whole, sources in joined), run, found)

    def worst_case(self) -> list[dict[str, Any]]:
        """Where several attacks or eps met one model and one set of samples: what survived all."""
        return [asdict(each) for each in comparisons.worst_cases(self.evaluations)]

    def records(self) -> list[dict[str, Any]]:
        """One dict for each sample of each evaluation, as `pandas.DataFrame` takes them."""
        return [
            {"evaluation": number, "attack": each.attack, "eps": each.eps, "sample": sample}
            | dict(zip(each.records, row, strict=True))
            for number, each in enumerate(self.evaluations)
            for sample, row in enumerate(zip(*each.records.values(), strict=True))
        ]

    def save_examples(self, path: FilePath, *, permissions_from: FilePath | None = None) -> None:
        """Write the examples that the libraries lost or the counter-attack found, as an npz file.

        For evaluation 0 it has `0/points`, and `0/samples` with their rows in `records()`.
        The file's permissions are as for `save`.
        """
        if self._examples is None:
            raise ValueError("this report holds no examples: save them from the watched run itself")
        with storage.refusing_if_out_of_memory("the file of examples"):
            examples.write(self._examples, Path(path), permissions_from)

    def to_html(self) -> str:
        """One self-contained page."""
        from .html import page

        return page(Overview(self.evaluations), self.run)

    def to_markdown(self) -> str:
        """The table, for a pull request or an appendix."""
        from .markdown import table

        return table(Overview(self.evaluations), self.run)

    def to_latex(self) -> str:
        """The paper's table, for booktabs. The paragraph follows it as a comment."""
        from .latex import tables

        return tables(Overview(self.evaluations), self.run)

    def to_csv(self) -> str:
        """The paper's table, with accuracies in percent."""
        from .spreadsheet import table

        return table(Overview(self.evaluations))

    def to_paragraph(self, *, latex: bool = False) -> str:
        """What was run and found, with versions, for a paper's evaluation section."""
        from .latex import evaluation_section
        from .paragraph import paragraph

        return (evaluation_section if latex else paragraph)(Overview(self.evaluations), self.run)

    def show(self, file: IO[str] | Stderr | None = None, *, details: bool = False) -> None:
        """Print the report, in colour if `file` (stdout by default) is a terminal.

        With `details`, every evaluation gets its own, and not only those that need attention.
        """
        from . import terminal  # rich is slow to import, and most runs need it only at exit

        terminal.show(Overview(self.evaluations), self.run, file, details)

    def _repr_html_(self) -> str:
        from .html import fragment

        return fragment(Overview(self.evaluations), self.run)

    def __str__(self) -> str:
        from . import terminal

        return encodable(terminal.plain(Overview(self.evaluations), self.run))

    def __repr__(self) -> str:
        return f"<Report of {len(self.evaluations)} evaluation(s)>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.evaluations == other.evaluations


def _with_pictures(whole: Evaluation, parts: list[Evaluation]) -> Evaluation:
    """A joined evaluation has its first part's pictures. If there are none, take another's."""
    illustrated = next((part for part in parts if part.pictures and part.records), None)
    if whole.pictures or illustrated is None:
        return whole
    keys = illustrated.sample_keys
    rows = {key: row for row, key in enumerate(whole.sample_keys)}
    pictures = [
        replace(picture, sample=rows[keys[picture.sample]])
        for picture in illustrated.pictures
        if picture.sample < len(keys)
    ]
    return replace(whole, pictures=pictures)
