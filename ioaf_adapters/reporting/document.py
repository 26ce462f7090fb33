"""This module defines `Report`, the object through which users read, save and combine results.

The work is done elsewhere: a report has its evaluations compared with one another when it is made,
and each of its methods calls one view or `storage`. Those that most runs need only at exit, such
as the views, are imported when they are used, so that the program starts sooner.
"""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from . import comparisons, files, storage
from .combine import combine
from .data import Evaluation, Run
from .epochs import flag_overfitting
from .files import FilePath
from .notices import Stderr, encodable
from .proofs import with_proofs
from .same_samples import first_rows, sample_keys
from .table import Overview, named


class Report:
    """A report holds what we saw of some evaluations. `print(report)` gives it as plain text.

    Args:
        evaluations: The evaluations. Each is named, and judged again if another holds examples
            that prove its accuracy too high. The results are in `report.evaluations`.
        run: The process that they come from.
    """

    def __init__(self, evaluations: Iterable[Evaluation] = (), run: Run | None = None) -> None:
        judged = with_proofs(list(evaluations))
        judged = comparisons.flag_rises(judged)
        judged = flag_overfitting(judged)
        self.evaluations = tuple(named(judged))
        self.run = run or Run()

    def to_dict(self) -> dict[str, Any]:
        """Return the report in its stored format, as plain dicts and lists."""
        return storage.encode(self.evaluations, self.run) | {"worst_case": self.worst_case()}

    def save(self, path: FilePath, *, permissions_from: FilePath | None = None) -> None:
        """Write the report as JSON, which `load` opens.

        Args:
            path: The file to write. One that exists is replaced whole or not at all, and keeps its
                permissions.
            permissions_from: A file whose permissions a new file gets. By default it follows the
                umask.
        """
        with storage.refusing_if_out_of_memory("the report"):
            content = storage.dump(self.to_dict(), path)
        files.write(content, Path(path), permissions_from=permissions_from)

    @classmethod
    def load(cls, path: FilePath) -> "Report":
        """Read the report that this or an earlier release saved at `path`.

        An evaluation that contradicts its own records is judged again, and gets a finding.

        Raises:
            ReportError: The file is not a report, is damaged, or is too large.
        """
        from . import contradictions

        with storage.refusing_if_out_of_memory(path):
            evaluations, run = storage.read(Path(path))
            return cls(map(contradictions.checked, evaluations), run)

    @classmethod
    def combine(cls, reports: Iterable["Report"]) -> "Report":
        """Return one report with the evaluations of all the `reports`.

        Shards of one evaluation, as several processes write them, are joined, and no sample counts
        twice. The result is partial if any of the reports is.
        """
        reports = list(reports)
        joined = combine(report.evaluations for report in reports)
        evaluations = [_with_pictures(whole, shards) for whole, shards in joined]
        return cls(evaluations, _run_of(reports))

    def worst_case(self) -> list[dict[str, Any]]:
        """Return what survived every attack, wherever several met the same model and samples."""
        return [asdict(case) for case in comparisons.worst_cases(self.evaluations)]

    def records(self) -> list[dict[str, Any]]:
        """Return one dict for each sample of each evaluation, as `pandas.DataFrame` takes them."""
        rows = []
        for index, evaluation in enumerate(self.evaluations):
            shared = {"evaluation": index, "attack": evaluation.attack, "eps": evaluation.eps}
            for sample, values in enumerate(zip(*evaluation.records.values(), strict=True)):
                results = dict(zip(evaluation.records, values, strict=True))
                rows.append({**shared, "sample": sample, **results})
        return rows

    def save_examples(self, path: FilePath, *, permissions_from: FilePath | None = None) -> None:
        """Write the adversarial examples that the attacks lost, or that our own attacks found.

        Args:
            path: The npz file to write. For evaluation 0 it has `0/points`, and `0/samples` with
                the number that each point's sample has in `records()`.
            permissions_from: A file whose permissions a new file gets, as for `save`.

        Raises:
            ValueError: The report was loaded from a file, and so holds no examples.
        """
        from . import examples_file

        examples_file.require_examples(self.evaluations)
        with storage.refusing_if_out_of_memory("the file of examples"):
            examples_file.write_recovered(self.evaluations, Path(path), permissions_from)

    def save_proof(self, path: FilePath, *, permissions_from: FilePath | None = None) -> None:
        """Write every adversarial example behind the table, for `ioaf verify` to score again.

        It warns of each row that a proof cannot state.

        Args:
            path: The npz file to write. It is as private as the inputs.
            permissions_from: A file whose permissions a new file gets, as for `save`.

        Raises:
            ValueError: The report was loaded from a file, or has no row that a proof can state.
        """
        from . import examples_file, proof_file

        examples_file.require_examples(self.evaluations)
        proof_file.write(Overview(self.evaluations), Path(path), permissions_from)

    def to_html(self) -> str:
        """Return the report as one HTML page, with no script and nothing to fetch."""
        from . import html

        return html.page(Overview(self.evaluations), self.run)

    def to_markdown(self) -> str:
        """Return the report's tables as Markdown, for a pull request or an appendix."""
        from . import markdown

        return markdown.table(Overview(self.evaluations), self.run)

    def to_latex(self) -> str:
        """Return the paper's table as LaTeX for booktabs, with the paragraph as a comment."""
        from . import latex

        return latex.tables(Overview(self.evaluations), self.run)

    def to_csv(self) -> str:
        """Return the paper's table as CSV, with the accuracies in percent."""
        from . import spreadsheet

        return spreadsheet.table(Overview(self.evaluations))

    def curves_to_csv(self) -> str:
        """Return the accuracy against eps as CSV, for each robustness curve and sweep over eps.

        This and the next two methods raise a ValueError if the report has no such curve.
        """
        from . import curve_export

        return curve_export.as_csv(Overview(self.evaluations))

    def curves_to_latex(self) -> str:
        """Return those curves as a figure for LaTeX."""
        from . import curve_export

        return curve_export.as_latex(Overview(self.evaluations))

    def curves_to_svg(self) -> str:
        """Return those curves as an SVG file."""
        from . import curve_export

        return curve_export.as_svg(Overview(self.evaluations))

    def to_paragraph(self, *, latex: bool = False) -> str:
        """Return what was run and found, with versions, for a paper's evaluation section.

        Args:
            latex: Whether to escape it for LaTeX, and set its threat models as mathematics.
        """
        from .latex import evaluation_section
        from .paragraph import paragraph

        overview = Overview(self.evaluations)
        if latex:
            return evaluation_section(overview, self.run)
        return paragraph(overview, self.run)

    def show(self, file: IO[str] | Stderr | None = None, *, details: bool = False) -> None:
        """Print the report.

        Args:
            file: The stream to print to, which is stdout by default. A terminal gets colour.
            details: Whether every evaluation gets its details, and not only those that need
                attention.
        """
        from . import terminal

        terminal.show(Overview(self.evaluations), self.run, file, details=details)

    def _repr_html_(self) -> str:
        from . import html

        return html.fragment(Overview(self.evaluations), self.run)

    def __str__(self) -> str:
        from . import terminal

        return encodable(terminal.plain(Overview(self.evaluations), self.run))

    def __repr__(self) -> str:
        return f"<Report of {len(self.evaluations)} evaluation(s)>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.evaluations == other.evaluations


def _run_of(reports: list[Report]) -> Run | None:
    """Return the run of the first partial report, or else of the first one."""
    for report in reports:
        if report.run.partial:
            return report.run
    return reports[0].run if reports else None


def _with_pictures(whole: Evaluation, shards: list[Evaluation]) -> Evaluation:
    """A joined evaluation has its first shard's pictures. If there are none, take another's."""
    illustrated = next((shard for shard in shards if shard.pictures and shard.records), None)
    if whole.pictures or illustrated is None:
        return whole
    keys = sample_keys(illustrated)
    rows = first_rows(whole)
    pictures = [
        replace(picture, sample=rows[keys[picture.sample]])
        for picture in illustrated.pictures
        if picture.sample < len(keys)
    ]
    return replace(whole, pictures=pictures)
