"""This module decides what a report says and in which order, as one list of sections.

The terminal, the HTML page and the summary after a notebook's cell all call `of_report`, each with
a `Layout` that says how much room it has. A section holds only plain text, grids and plots, and a
view only sets it in type. To add something to a report, add it here or in `details`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import attention, epochs, extras, grids, plots, wording
from .answer import answer
from .data import Evaluation, Picture, Run, Verdict
from .details import Narrator, Statement
from .grids import Grid, GridCell
from .indicators import INDICATORS
from .paragraph import paragraph
from .plots import Plot
from .privacy import public_command
from .table import Overview, Table

MOST_DETAILED = 6  # By default, a view that cannot fold gives details on this many evaluations.

_MOST_SUMMARIES = 20  # Such a view gives this many of the other evaluations a line each.
_FEW = 3  # In a report of no more evaluations, even those that need no attention get a line.
_MOST_LISTED = 12  # A view that folds lists this many under a heading, and folds the rest together.
_MOST_OPEN_EPOCHS = 12  # The table of a longer training run is folded, below its plot.
_MOST_ILLUSTRATED = 30  # This many evaluations get charts and pictures, the worst verdicts first.
_MOST_PICTURES = 6
_NO_PICTURES = (
    "This report holds no pictures. For image inputs, pass pictures=True to audit, patch_all, "
    "repair or check_examples, or use ioaf run --pictures."
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """This says how much room a view has.

    Attributes:
        letters: The number of letters in a line of a table.
        can_fold: Whether the view can hide details until the reader opens them.
        is_whole_page: Whether it also has room for a headline, illustrations and an appendix.
        most_detailed: If it cannot fold, the number of evaluations that need attention and get
            details. With None, every evaluation gets them.
    """

    letters: int
    can_fold: bool = False
    is_whole_page: bool = False
    most_detailed: int | None = MOST_DETAILED


@dataclass(frozen=True)
class Headline:
    """This section gives the report's worst verdict, and a sentence on it."""

    verdict: Verdict
    text: str


@dataclass(frozen=True)
class PaperTable:
    """This section is the table of the models, or of one training run.

    Attributes:
        grids: The table, in as many grids as the view's width needs.
        plots: The accuracies by epoch, for a training run.
        fold_title: The title under which a view may fold the grids, if they are long.
        legend: The note on all the report's tables. Only the last one has it.
    """

    grids: list[Grid]
    plots: list[Plot]
    fold_title: str = ""
    legend: str = ""


@dataclass(frozen=True)
class Alerts:
    """This section has the sentences that no reader should miss."""

    sentences: list[str]


@dataclass(frozen=True, kw_only=True)
class EvaluationDetails:
    """This is all that is shown of one evaluation.

    Attributes:
        name: What tells the evaluation from the others.
        verdict: Its verdict.
        answer: The clause that follows the verdict.
        statements: The rows on its accuracies, findings and indicators.
        attack_plots: The attack's losses and successes over its steps.
        pictures: Some samples with their best points.
        pictures_caption: What those pictures show.
        shows_classes: Whether each picture has a label and a predicted class.
        grids: The tables of its repair, search, checks, metrics and tags.
        check_plots: The curves of its sanity checks.
        settings: Lines of names and values, for a view that can fold them away.
        is_open: Whether such a view shows these details from the start.
    """

    name: str
    verdict: Verdict
    answer: str
    statements: list[Statement]
    attack_plots: list[Plot] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    pictures_caption: str = ""
    shows_classes: bool = True
    grids: list[Grid]
    check_plots: list[Plot]
    settings: list[str]
    is_open: bool = False


@dataclass(frozen=True)
class DetailsList:
    """This section has the details of some evaluations, under a `heading` that may be empty.

    The `listed` ones are in sight. The `folded` ones are hidden together under `fold_title`.
    """

    heading: str
    listed: list[EvaluationDetails]
    folded: list[EvaluationDetails] = field(default_factory=list)
    fold_title: str = ""


@dataclass(frozen=True)
class OneLiner:
    """This is one evaluation in a single line: what ran, its verdict, and the words after that."""

    subject: str
    verdict: Verdict
    text: str


@dataclass(frozen=True)
class Notes:
    """This section has the remarks on the report, after a line for some further evaluations."""

    sentences: list[str]
    one_liners: list[OneLiner] = field(default_factory=list)


@dataclass(frozen=True)
class Appendix:
    """This section has the paragraph for a paper, and every evaluation's indicators."""

    paragraph: str
    indicators: Grid
    legend: str


@dataclass(frozen=True)
class Footer:
    """This section says how the report was made."""

    sentences: list[str]


Section = Headline | PaperTable | Alerts | DetailsList | Notes | Appendix | Footer


def of_report(overview: Overview, run: Run, layout: Layout) -> list[Section]:
    """Return the sections of a report, in the order in which they are read."""
    needing_attention = attention.needing_attention(overview)
    narrator = Narrator(run, is_folded=layout.can_fold)
    detailed = _detailed(overview, needing_attention, layout)
    details = [
        _details(evaluation, overview.name_of(evaluation), narrator, layout, rank)
        for rank, evaluation in enumerate(detailed)
    ]
    notes = _notes(overview, run, needing_attention, detailed, layout)

    sections: list[Section] = []
    if layout.is_whole_page:
        sections.append(_headline(overview, run))
    sections += _paper_tables(overview.tables, layout.letters)
    sections.append(Alerts(list(attention.warnings(overview))))
    if layout.is_whole_page:
        sections.append(notes)
        sections += _rest_of_page(overview, run, needing_attention, details)
    elif layout.can_fold:
        sections += [notes, _folding_list("", details)]
    else:  # Here the notes are on whatever the details have left out, so they come last.
        sections += [DetailsList("", details), notes]
    return sections


def of_evaluation(evaluation: Evaluation, name: str, layout: Layout) -> list[Section]:
    """Return the details of one evaluation alone, under this name."""
    narrator = Narrator(Run(), is_folded=layout.can_fold)
    return [DetailsList("", [_details(evaluation, name, narrator, layout, rank=0)])]


def _headline(overview: Overview, run: Run) -> Headline:
    verdict, text = attention.headline(overview)
    if run.partial:
        text += " The run did not finish, so this is only a part of its results."
    return Headline(verdict, text)


def _paper_tables(tables: list[Table], letters: int) -> list[PaperTable]:
    sections = []
    for table in tables:
        section = PaperTable(list(grids.paper_grids(table, letters)), list(epochs.plots(table)))
        if table.is_training and len(table.rows) > _MOST_OPEN_EPOCHS:
            section = replace(section, fold_title=f"The {len(table.rows)} rows")
        sections.append(section)
    if sections:
        legend = grids.legend(grid for section in sections for grid in section.grids)
        sections[-1] = replace(sections[-1], legend=legend)
    return sections


def _detailed(
    overview: Overview, needing_attention: list[Evaluation], layout: Layout
) -> list[Evaluation]:
    """Return the evaluations that get details."""
    if layout.is_whole_page:
        return needing_attention + attention.without(overview.evaluations, needing_attention)
    if layout.can_fold:
        return needing_attention
    if layout.most_detailed is None:
        return list(overview.evaluations)
    if len(needing_attention) > _FEW:
        return attention.distinct(needing_attention)[: layout.most_detailed]
    return needing_attention[: layout.most_detailed]


def _details(
    evaluation: Evaluation, name: str, narrator: Narrator, layout: Layout, rank: int
) -> EvaluationDetails:
    """`rank` is the number of evaluations whose details come before this one's."""
    details = EvaluationDetails(
        name=name,
        verdict=evaluation.verdict,
        answer=answer(evaluation),
        statements=narrator.statements(evaluation),
        grids=extras.grids(evaluation),
        check_plots=list(plots.of_checks(evaluation)),
        settings=list(_settings(evaluation)),
    )
    if not layout.can_fold:  # A terminal draws the checks' curves in a line of text each.
        return details
    if not layout.is_whole_page or rank >= _MOST_ILLUSTRATED:
        return replace(details, check_plots=[])

    if evaluation.received == "repaired":
        attack_plots = []
        best_point = f"its best point under {wording.FIRST_ATTACK}"
    else:
        attack_plots = list(plots.of_attack(evaluation))
        best_point = "its best point"
    return replace(
        details,
        attack_plots=attack_plots,
        pictures=evaluation.pictures[:_MOST_PICTURES],
        pictures_caption=f"Each shows an input, {best_point}, and their magnified difference.",
        shows_classes=not evaluation.has_other_goal,
    )


def _settings(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.settings:
        yield f"The attack's settings: {_listed(evaluation.settings)}"
    if evaluation.thresholds:
        yield f"Our thresholds: {_listed(evaluation.thresholds)}"
    if evaluation.model:
        yield f"The model's digest: {evaluation.model}"
    yield f"Calls of the attack: {evaluation.calls}"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _notes(
    overview: Overview,
    run: Run,
    needing_attention: list[Evaluation],
    detailed: list[Evaluation],
    layout: Layout,
) -> Notes:
    sentences = []
    if not overview.evaluations and not layout.is_whole_page:  # A page's headline says it.
        sentences.append(f"{wording.NOTHING_SEEN}.")
    if layout.can_fold:  # Who scored an accuracy must be in sight, even if its details are not.
        sentences += attention.scoring_notes(overview, run, detailed=())
        sentences += attention.notes(overview, needing_attention)
        sentences += wording.circumstances(run)
        return Notes(sentences)

    sentences += attention.scoring_notes(overview, run, detailed)
    sentences += attention.notes(overview, detailed)
    sentences += wording.circumstances(run)
    summarised = attention.without(needing_attention, detailed)
    if summarised:
        sentences.append(_pointer_to_details(len(summarised) - _MOST_SUMMARIES))
    if len(overview.evaluations) <= _FEW:
        others = attention.without(overview.evaluations, [*needing_attention, *detailed])
        summarised += [evaluation for evaluation in others if not wording.is_trained_on(evaluation)]
    one_liners = [_one_liner(evaluation, overview) for evaluation in summarised[:_MOST_SUMMARIES]]
    return Notes(sentences, one_liners)


def _pointer_to_details(unmentioned: int) -> str:
    pointer = "To see all details, use report.show(details=True) or ioaf report --details."
    if unmentioned > 0:
        return f"{unmentioned} more evaluations need attention. {pointer}"
    return pointer


def _one_liner(evaluation: Evaluation, overview: Overview) -> OneLiner:
    subject = f"{overview.name_of(evaluation)} ({wording.source(evaluation)} at {evaluation.site})"
    text = answer(evaluation)
    causes = wording.causes(evaluation)
    if causes and evaluation.verdict != "no_known_failure":
        text += f" [{', '.join(causes)}]"
    text += "."
    if evaluation.likeliest_cause:
        text += f" {evaluation.likeliest_cause.message}"
    return OneLiner(subject, evaluation.verdict, text)


def _folding_list(heading: str, details: list[EvaluationDetails]) -> DetailsList:
    rest = details[_MOST_LISTED:]
    return DetailsList(heading, details[:_MOST_LISTED], rest, f"{len(rest)} more")


def _rest_of_page(
    overview: Overview,
    run: Run,
    needing_attention: list[Evaluation],
    details: list[EvaluationDetails],
) -> Iterator[Section]:
    """`details` are those of all the evaluations, beginning with those that need attention."""
    problems = []
    further_results = []
    for evaluation, shown in zip(needing_attention, details, strict=False):
        shown = replace(shown, is_open=len(overview.evaluations) == 1)
        if evaluation.verdict == "no_known_failure" or wording.is_aside(evaluation):
            further_results.append(shown)
        else:
            problems.append(shown)
    if problems:
        yield _folding_list("Needs attention", problems)
    if further_results:
        yield _folding_list("Notes and further results", further_results)

    if overview.evaluations:
        indicators = _indicator_grid(overview)
        yield Appendix(paragraph(overview, run), indicators, wording.INDICATOR_LEGEND)
    others = details[len(needing_attention) :]
    if others:
        which = "the other" if needing_attention else "the"
        yield DetailsList("", [], others, f"Details of {which} evaluations ({len(others)})")
    yield Footer(list(_footer(overview.evaluations, run)))


def _indicator_grid(overview: Overview) -> Grid:
    rows = []
    for evaluation in overview.evaluations:
        name = GridCell(overview.name_of(evaluation))
        indicators = [_indicator_entry(code, evaluation) for code in INDICATORS]
        overstatement = GridCell(wording.too_high_by(evaluation))
        verdict = GridCell(wording.spaced(evaluation.verdict), evaluation.verdict)
        rows.append([name, *indicators, overstatement, verdict])
    heading = ["evaluation", *INDICATORS, wording.error_heading(overview.evaluations), "verdict"]
    return Grid("Indicators of each evaluation", heading, rows, numeric=range(0))


def _indicator_entry(code: str, evaluation: Evaluation) -> GridCell:
    """An indicator that was harmless, or that a repair has dealt with, is not shown as a fault."""
    result = evaluation.indicators.get(code)
    text = wording.indicator_cell(result)
    if wording.is_harmless(code, evaluation) or evaluation.received == "repaired":
        return GridCell(text, "clear")
    if result is None:
        return GridCell(text)
    return GridCell(text, result.status)


def _footer(evaluations: Sequence[Evaluation], run: Run) -> Iterator[str]:
    if evaluations and not any(evaluation.pictures for evaluation in evaluations):
        yield _NO_PICTURES
    if run.versions:
        yield f"Versions: {_listed(run.versions)}"
    if run.command:  # A page gets passed on, so it shows no secret even if the report holds one.
        yield f"Command: {' '.join(public_command(run.command))}"
