"""This module decides what a report says and in which order, as one list of sections.

The terminal, the HTML page and the summary after a notebook's cell all call `of_report`, each with
a `Layout` that says how much room it has. A section holds only plain text, grids and plots, and a
view only sets it in type. To add something to a report, add it here or in `details`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import (
    alerts,
    attention,
    epochs,
    eps_curves,
    extras,
    grids,
    names,
    plots,
    signs,
    standing,
    terms,
    wording,
)
from .answer import answer
from .data import Evaluation, Picture, Run, Verdict
from .details import Narrator, Statement
from .distances import Distances, has_distances
from .grids import Grid, GridCell
from .headline import headline
from .indicators import INDICATORS
from .paragraph import paragraph
from .plots import Plot
from .privacy import public_command
from .sweep_details import SweepNarrator, answer_on_sweep
from .sweeps import Experiment, experiments_in
from .table import Overview, Table

MOST_DETAILED = 6  # By default, a view that cannot fold gives details on this many evaluations.

_MOST_SUMMARIES = 20  # Such a view gives this many of the other evaluations a line each.
_FEW = 3  # In a report of no more evaluations, even those that need no attention get a line.
_MOST_LISTED = 12  # A view that folds lists this many under a heading, and folds the rest together.
_MOST_OPEN_EPOCHS = 12  # The table of a longer training run is folded, below its plot.
_MOST_ILLUSTRATED = 30  # This many evaluations get charts and pictures, the worst verdicts first.
_MOST_PICTURES = 6
_MOST_CURVE_PLOTS = 12  # The page has so many plots against eps. An export has them all.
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
    """This section gives the report's verdict, and a few sentences on it."""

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
class Curves:
    """This section plots the accuracy against eps. Its `note` says how to export the plots."""

    plots: list[Plot]
    note: str


@dataclass(frozen=True)
class Corrections:
    """This section says which attacks were too weak, and which figures take their place."""

    sentences: list[str]


@dataclass(frozen=True)
class Alerts:
    """This section has the sentences that no reader should miss."""

    sentences: list[str]


@dataclass(frozen=True, kw_only=True)
class EvaluationDetails:
    """This is all that is shown of one evaluation, or of one sweep over eps.

    Attributes:
        name: What tells the evaluation from the others.
        verdict: Its verdict.
        answer: The clause that follows the verdict.
        statements: The rows on its accuracies, findings and indicators.
        illustrated_at: In a sweep, a sentence on the eps that the plots and pictures are of.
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
    illustrated_at: str = ""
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


Section = (
    Headline | PaperTable | Curves | Corrections | Alerts | DetailsList | Notes | Appendix | Footer
)


def of_report(overview: Overview, run: Run, layout: Layout) -> list[Section]:
    """Return the sections of a report, in the order in which they are read."""
    experiments = experiments_in(overview)
    needing_attention = attention.needing_attention(experiments, overview)
    detailed = _detailed(experiments, needing_attention, layout)
    maker = _DetailsMaker(overview, run, layout)
    details = [maker.details(experiment, rank) for rank, experiment in enumerate(detailed)]
    notes = _notes(overview, run, experiments, needing_attention, detailed, layout)
    tables = _paper_tables(overview.tables, layout.letters)
    warnings = Alerts(alerts.of_report(overview))

    if layout.is_whole_page:  # Its headline has the corrections.
        top: list[Section] = [
            _headline(overview, run),
            warnings,
            *tables,
            notes,
            *_curves(overview),
        ]
        return [*top, *_rest_of_page(overview, run, needing_attention, details)]
    top = [*tables, warnings, Corrections(list(standing.corrections_in_words(overview)))]
    if layout.can_fold:
        return [*top, notes, *_curves(overview), _folding_list("", details)]
    # Here the notes are on whatever the details have left out, so they come last.
    return [*top, DetailsList("", details), notes]


def of_evaluation(evaluation: Evaluation, name: str, layout: Layout) -> list[Section]:
    """Return the details of one evaluation alone, under this name."""
    maker = _DetailsMaker(Overview([evaluation]), Run(), layout)
    return [DetailsList("", [maker.details(Experiment(name, [evaluation]), rank=0)])]


def _headline(overview: Overview, run: Run) -> Headline:
    verdict, text = headline(overview)
    if run.partial:
        text += " The run did not finish, so this is only a part of its results."
    return Headline(verdict, text)


def _curves(overview: Overview) -> Iterator[Curves]:
    all_plots = eps_curves.plots_of(eps_curves.curves_of(overview))
    note = "For a paper, export the curves with ioaf report --curves FILE, as .tex, .svg or .csv."
    if len(all_plots) > _MOST_CURVE_PLOTS:
        note = f"These are the first {_MOST_CURVE_PLOTS} of {len(all_plots):,} plots. {note}"
    if all_plots:
        yield Curves(all_plots[:_MOST_CURVE_PLOTS], note)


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
    experiments: list[Experiment], needing_attention: list[Experiment], layout: Layout
) -> list[Experiment]:
    """Return the experiments that get details."""
    if layout.is_whole_page:
        return needing_attention + attention.without(experiments, needing_attention)
    if layout.can_fold:
        return needing_attention
    if layout.most_detailed is None:
        return experiments
    if len(needing_attention) > _FEW:
        return attention.distinct(needing_attention)[: layout.most_detailed]
    return needing_attention[: layout.most_detailed]


class _DetailsMaker:
    """This makes the details of a report's experiments, one after another."""

    def __init__(self, overview: Overview, run: Run, layout: Layout) -> None:
        self._overview = overview
        self._run = run
        self._layout = layout
        self._narrator = Narrator(overview, run, is_folded=layout.can_fold)

    def details(self, experiment: Experiment, rank: int) -> EvaluationDetails:
        """`rank` is the number of experiments whose details come before this one's."""
        details = self._without_illustrations(experiment)
        if not self._layout.can_fold:  # A terminal draws the checks' curves in a line of text each.
            return details
        if not self._layout.is_whole_page or rank >= _MOST_ILLUSTRATED:
            return replace(details, check_plots=[])

        evaluation = experiment.worst
        attack_plots = []
        if evaluation.received != "repaired":
            attack_plots = list(plots.of_attack(evaluation))
        if experiment.sweep and (attack_plots or evaluation.pictures or details.check_plots):
            words = f"The illustrations are of {names.threat(evaluation)}."
            details = replace(details, illustrated_at=words)
        return replace(
            details,
            attack_plots=attack_plots,
            pictures=evaluation.pictures[:_MOST_PICTURES],
            pictures_caption="Each shows an input, its best point, and their magnified difference.",
            shows_classes=not evaluation.has_other_goal,
        )

    def _without_illustrations(self, experiment: Experiment) -> EvaluationDetails:
        evaluation = experiment.worst
        if experiment.sweep:
            narrator = SweepNarrator(experiment.sweep, self._narrator, self._overview, self._run)
            statements = narrator.statements()
            tables = narrator.grids()
        else:
            statements = self._narrator.statements(evaluation)
            tables = extras.grids(evaluation)
        return EvaluationDetails(
            name=experiment.name,
            verdict=evaluation.verdict,
            answer=_answer(experiment),
            statements=statements,
            grids=tables,
            check_plots=list(plots.of_checks(evaluation)),
            settings=list(_settings(experiment)),
        )


def _answer(experiment: Experiment) -> str:
    if experiment.sweep:
        return answer_on_sweep(experiment.sweep)
    return answer(experiment.worst)


def _settings(experiment: Experiment) -> Iterator[str]:
    for evaluation in experiment.evaluations:
        settings = {
            name: names.setting(name, value, evaluation.eps)
            for name, value in evaluation.settings.items()
        }
        where = f" under {names.threat(evaluation)}" if experiment.sweep else ""
        if settings:
            yield f"The attack's settings{where}: {_listed(settings)}"
    evaluation = experiment.worst
    if evaluation.thresholds:
        yield f"Our thresholds: {_listed(evaluation.thresholds)}"
    if evaluation.model:
        yield f"The model's digest: {evaluation.model}"
    yield f"Calls of the attack: {sum(member.calls for member in experiment.evaluations)}"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _notes(
    overview: Overview,
    run: Run,
    experiments: list[Experiment],
    needing_attention: list[Experiment],
    detailed: list[Experiment],
    layout: Layout,
) -> Notes:
    sentences = []
    if not experiments and not layout.is_whole_page:  # A page's headline says it.
        sentences.append(f"{wording.NOTHING_SEEN}.")
    if layout.can_fold:  # Who scored an accuracy must be in sight, even if its details are not.
        sentences += attention.scoring_notes(experiments, run, detailed=())
        sentences += attention.notes(overview, experiments, needing_attention)
        sentences += wording.circumstances(run)
        return Notes(sentences)

    sentences += attention.scoring_notes(experiments, run, detailed)
    sentences += attention.notes(overview, experiments, detailed)
    sentences += wording.circumstances(run)
    summarised = attention.without(needing_attention, detailed)
    if summarised:
        sentences.append(_pointer_to_details(len(summarised) - _MOST_SUMMARIES))
    if len(experiments) <= _FEW:
        others = attention.without(experiments, [*needing_attention, *detailed])
        summarised += [other for other in others if not wording.is_trained_on(other.worst)]
    return Notes(sentences, list(map(_one_liner, summarised[:_MOST_SUMMARIES])))


def _pointer_to_details(unmentioned: int) -> str:
    pointer = "To see all details, use report.show(details=True) or ioaf report --details."
    if unmentioned > 0:
        return f"{unmentioned} more evaluations need attention. {pointer}"
    return pointer


def _one_liner(experiment: Experiment) -> OneLiner:
    evaluation = experiment.worst
    subject = f"{experiment.name} ({wording.source(evaluation)} at {evaluation.site})"
    text = _answer(experiment)
    failed = [member for member in experiment.evaluations if member.verdict != "no_known_failure"]
    causes = dict.fromkeys(code for member in failed for code in wording.causes(member))
    if causes:
        text += f" [{', '.join(map(signs.with_name, causes))}]"
    text += "."
    if evaluation.likeliest_cause:
        text += f" {evaluation.likeliest_cause.message}"
    if terms.is_our_curve(evaluation) and has_distances(evaluation):
        text += f" {Distances(evaluation).on_median()}"
    return OneLiner(subject, evaluation.verdict, text)


def _folding_list(heading: str, details: list[EvaluationDetails]) -> DetailsList:
    rest = details[_MOST_LISTED:]
    return DetailsList(heading, details[:_MOST_LISTED], rest, f"{len(rest)} more")


def _rest_of_page(
    overview: Overview,
    run: Run,
    needing_attention: list[Experiment],
    details: list[EvaluationDetails],
) -> Iterator[Section]:
    """`details` are those of all the experiments, beginning with those that need attention."""
    by_heading: dict[str, list[EvaluationDetails]] = {}
    for experiment, shown in zip(needing_attention, details, strict=False):
        if attention.is_a_problem(experiment, overview):
            heading = "Needs attention"
        elif standing.is_superseded(experiment.worst, overview):
            heading = "Attacks that a stronger one replaces"
        else:
            heading = "Notes and further results"
        is_open = len(details) == 1 or alerts.has_any(experiment.evaluations)
        by_heading.setdefault(heading, []).append(replace(shown, is_open=is_open))
    for heading, listed in by_heading.items():
        yield _folding_list(heading, listed)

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
        verdict = GridCell(wording.verdict_cell(evaluation), evaluation.verdict)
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
