"""This module defines the plain data that a report is made of.

An `Evaluation` is one attack on one model, summed over all the batches that it was called on. Its
fields are declared in eleven groups, each a dataclass with one subject, such as `ThreatFields`.
`Evaluation` inherits from them all, so every field is a plain attribute: `evaluation.eps`. A
function that needs only one group takes that group as its parameter's type.

The field names are the JSON keys of the stored format, so none may be renamed. A new field needs a
default, which it gets in the files that lack it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from .examples import Examples

Status = Literal["clear", "triggered", "not_applicable", "not_measured"]
Verdict = Literal["invalid", "unreliable", "no_known_failure", "not_checked"]
ScoredBy = Literal["program", "library", "ioaf"]
Scalar = bool | int | float | str | None
Integer = Annotated[int, "may be negative"]  # A plain `int` in this module is a count.

# This is a table with a list for each column, and a value in each list for each sample.
# docs/formats.md lists the columns. Those that are named like an accuracy hold 1 for a sample that
# survived and 0 for one that was broken, or on a random model the share of draws that it survived.
# In segmentation they hold an image's pixel accuracy.
Records = dict[str, list[Scalar]]
PIXELS = "pixels"  # In segmentation, this column has each image's number of counted pixels.

OUR_LIBRARY = "ioaf_adapters"
GIVEN_EXAMPLES = "given examples"  # This is the `attack` of an evaluation by `check_examples`.
ROBUSTNESS_CURVE = "robustness curve"  # This is that of one by `robustness_curve`.
# The `task` has one of these if the user stated a margin, or if the model labels each pixel.
MARGIN = "margin"
SEGMENTATION = "segmentation"
MARGIN_WITHOUT_GRADIENT = "margin-without-gradient"
TENSORFLOW_1 = "TensorFlow 1"  # This `framework` has a graph, and no model that a user could pass.
NOT_JUDGED = "not-judged"  # With this finding, we do not know what a success of the attack is.


@dataclass(frozen=True)
class Accuracy:
    """These are shares of the evaluation's samples. One that was not measured is None.

    Attributes:
        clean: The accuracy on the inputs.
        reported: The accuracy on the points that the unpatched attack returns.
        best_point: The accuracy on the best point that the attack visited for each sample.
        repaired: The accuracy on the points of our repair or search.
    """

    clean: float | None = None
    reported: float | None = None
    best_point: float | None = None
    repaired: float | None = None

    @classmethod
    def of(cls, records: Records) -> "Accuracy":
        """Return the means of the columns that have a value for every sample.

        In segmentation, each image is weighted by its number of counted pixels.
        """
        # On a random model, the column "scored" has the results of the program's own draws.
        reported = _mean(records, "scored")
        if reported is None:
            reported = _mean(records, "reported")
        return cls(
            clean=_mean(records, "clean"),
            reported=reported,
            best_point=_mean(records, "best_point"),
            repaired=_mean(records, "repaired"),
        )


def _mean(records: Records, column: str) -> float | None:
    values: Any = records.get(column)
    if not values or None in values:
        return None
    if PIXELS in records and not any(records[PIXELS]):
        return None
    return weighted_mean(records, values)


def weighted_mean(records: Records, shares: Sequence[float]) -> float:
    """Return the mean of a share for each row. An image weighs as much as its counted pixels."""
    if PIXELS not in records:
        return sum(shares) / len(shares)
    pixels: Any = records[PIXELS]
    total = sum(share * count for share, count in zip(shares, pixels, strict=True))
    return total / max(1, sum(pixels))


@dataclass(frozen=True)
class Overstatement:
    """This is how far the accuracy that the program got lies above what a stronger attack leaves.

    Attributes:
        proved: The share of all samples for which we hold a further adversarial example.
        estimate: The share that we expect a long attack on every survivor to break.
        interval: The lower and the upper end of that estimate.
        samples: The number of surviving samples that we attacked.
    """

    proved: float
    estimate: float
    interval: list[float]
    samples: int


@dataclass(frozen=True)
class IndicatorResult:
    """This is the result of one of the six indicators of attack failure.

    Attributes:
        status: Whether the indicator triggered, or else why it has no result.
        count: The number of samples on which it held.
        of: The number of samples that it looked at.
        reason: Why it has this status, where that needs saying.
        advice: What to do about it.
        details: Further figures, which differ from indicator to indicator.
    """

    status: Status
    count: int = 0
    of: int = 0
    reason: str | None = None
    advice: str | None = None
    details: dict[str, Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """This is an observation on the set-up or the run that is not one of the six indicators.

    Attributes:
        code: A stable name, such as "outside-ball". docs/findings.md lists them.
        message: What happened, and what to do about it.
        effect: The best verdict that the finding allows, unless it is measured as harmless.
    """

    code: str
    message: str
    effect: Verdict | None = None


@dataclass(frozen=True)
class Cause:
    """This is the likeliest reason why an accuracy is too high.

    Attributes:
        code: A stable name, which is that of a finding or an indicator where one shows the cause.
        message: The cause, in one sentence.
    """

    code: str
    message: str


@dataclass(frozen=True)
class Curve:
    """This is one sample's loss over the steps of the attack, which tries to lower it.

    Attributes:
        sample: The sample's row in the records. If success is not judged, the loss is that of a
            whole batch, and this is the batch's number.
        steps: The steps at which the loss was kept.
        losses: The loss at each of those steps.
        best: The step of the best point, or None if that is the point that the library returned.
        returned: The loss of the returned point, if it is known.
        broken: Whether the attack broke the sample.
    """

    sample: int
    steps: list[int]
    losses: list[float]
    best: int | None
    returned: float | None
    broken: bool


@dataclass(frozen=True)
class Picture:
    """This shows one sample as three PNG files in base64.

    Attributes:
        sample: The sample's row in the records.
        label: Its label.
        predicted: The class that the model gives its best point.
        clean: The input.
        adversarial: The best point.
        difference: Their difference, stretched so that it can be seen.
    """

    sample: int
    label: int
    predicted: int
    clean: str
    adversarial: str
    difference: str


@dataclass(frozen=True)
class Step:
    """This is one mitigation that a repair applied.

    Attributes:
        indicator: The code of the triggered indicator that the step answers, if any.
        mitigation: The mitigation's name.
        action: What the step did.
        how: How to do the same in one's own script.
        gain: The number of samples that it broke, or in segmentation the share of all pixels.
        accuracy: The accuracy after it.
        seconds: The time that it took.
        queries: The number of rows that it sent to the model.
        passes: The number of batches that those were in.
    """

    indicator: str | None
    mitigation: str
    action: str
    how: str
    gain: float
    accuracy: float
    seconds: float
    queries: int
    passes: int | None = None


@dataclass(frozen=True)
class Check:
    """This is the result of one sanity check.

    Attributes:
        status: Whether the check triggered, or else why it has no result.
        reason: The evidence, in words.
        figures: The numbers behind that evidence.
        samples: The samples that show the failure.
        curve: Pairs of a setting, such as eps, and the accuracy under it.
        seconds: The time that the check took.
        queries: The number of rows that it sent to the model.
        distances: Each sample's distance to its nearest success, or None where none was found.
        passes: The number of batches that held its queries, or None in an older file.
    """

    status: Status
    reason: str
    figures: dict[str, Scalar] = field(default_factory=dict)
    samples: list[int] = field(default_factory=list)
    curve: list[list[float]] = field(default_factory=list)
    seconds: float = 0
    queries: int = 0
    distances: list[float | None] = field(default_factory=list)
    passes: int | None = None


@dataclass(frozen=True)
class Metric:
    """This is one metric of gradient masking.

    Attributes:
        status: "undefined" if no sample has a value.
        mean: The mean over the samples that have one.
        std: Their standard deviation.
        values: Each sample's value.
        reason: Why the metric is undefined.
        reference: The mean on the reference model, if the user gave one.
        reference_std: The standard deviation on that model.
        reference_values: Each sample's value on that model.
    """

    status: Literal["defined", "undefined"]
    mean: float | None
    std: float | None
    values: list[Scalar]
    reason: str | None = None
    reference: float | None = None
    reference_std: float | None = None
    reference_values: list[Scalar] = field(default_factory=list)


@dataclass(frozen=True)
class SearchOutcome:
    """This is the `attack` that a search found, in words, and the robust `accuracy` under it."""

    attack: str
    accuracy: float


@dataclass(frozen=True)
class Run:
    """This describes the process that a report comes from.

    Attributes:
        partial: Whether the program was cut short, or is still running.
        ended_by: What cut it short, if we saw that.
        command: The command that `ioaf run` watched, or that of `ioaf evaluate`, or else empty.
        options: The options that `ioaf run` was given.
        versions: The versions of Python, torch, NumPy and this package.
    """

    partial: bool = False
    ended_by: str | None = None
    command: list[str] = field(default_factory=list)
    options: dict[str, Scalar] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class AttackFields:
    """These fields say which attack ran.

    Attributes:
        library: The attack's library, "handwritten", or `OUR_LIBRARY` for one of our analyses.
        library_version: That library's version.
        attack: The name of the attack's class or function.
        site: The file and the line that called it.
        settings: Its arguments, as far as they are single values.
        loss: The loss that it optimises, in words.
        more_steps: The arguments for a longer run, in its library's own terms, if we know them.
    """

    library: str
    library_version: str | None
    attack: str
    site: str
    settings: dict[str, Scalar] = field(default_factory=dict)
    loss: str | None = None
    more_steps: str | None = None

    @property
    def is_ours(self) -> bool:
        """Whether this is a repair, a search or a check, and no attack of the program's."""
        return self.library == OUR_LIBRARY

    @property
    def is_of_examples(self) -> bool:
        """Whether the user gave us the examples, from an attack that we did not see."""
        return self.is_ours and self.attack == GIVEN_EXAMPLES

    @property
    def is_our_attack(self) -> bool:
        """Whether the points come from an attack that we ran."""
        return self.is_ours and not self.is_of_examples


@dataclass(frozen=True, kw_only=True)
class ModelFields:
    """These fields say which model decides whether the attack succeeded.

    Attributes:
        model: A digest of that model, which is the same in any library and process.
        model_class: The name of its class.
        framework: "TensorFlow", "TensorFlow 1" or "JAX", or None for any other model.
        model_settings: A digest of the settings that its code reads. Only digests from the same
            attack library can be compared.
        random_model: Whether two passes on the same input differ, or None if that is not known.
        on_target: Whether this is the target of a transfer, and not the model that was attacked.
        epoch: In a training run, the number of this validation, counted from 1.
        training_run: A name that all the validations of that run share.
    """

    model: str | None = None
    model_class: str | None = None
    framework: str | None = None
    model_settings: str | None = None
    random_model: bool | None = None
    on_target: bool = False
    epoch: int | None = None
    training_run: str | None = None


@dataclass(frozen=True, kw_only=True)
class NameFields:
    """These fields say what the evaluation is called in its report.

    Attributes:
        name: The name that the user gave, or else the `full_name`.
        full_name: The model and the attack, with what tells them from the report's others. A
            `Report` works it out afresh, unless it is None, which leaves the evaluation unnamed.
    """

    name: str | None = None
    full_name: str | None = None

    @property
    def given_name(self) -> str | None:
        """The name that the user gave, if any."""
        return None if self.name == self.full_name else self.name


@dataclass(frozen=True, kw_only=True)
class ThreatFields:
    """These fields say what the attacker may do, and what counts as a success.

    Attributes:
        norm: The norm of the ball, such as "Linf", or None if it is not known.
        eps: The ball's radius. It is the largest if it varies, and None if there is no bound.
        bounds: The two edges of the box of valid inputs, with None for a missing edge. The field
            itself is None unless one box and one ball are the whole threat model.
        minimum_norm: Whether the attack seeks the nearest success.
        targeted: Whether it must reach a given class.
        reject: The class by which the model rejects an input, counted from the end if it is
            negative, or the name of a detector function.
        margin: The name of the function by which the user says what a success is, if any.
        ignore_index: In segmentation, the label of the pixels that do not count, if there is one.
        task: What the task has beyond one label and one ball, such as "mask" or "multi-label".
        inferred: What we worked out from the attack's behaviour and were not told, such as "eps".
    """

    norm: str | None
    eps: float | None
    bounds: list[float | None] | None = None
    minimum_norm: bool = False
    targeted: bool = False
    reject: Scalar = None
    margin: str | None = None
    ignore_index: Integer | None = None
    task: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)

    @property
    def has_margin(self) -> bool:
        """Whether a function of the user's says what a success is."""
        return MARGIN in self.task

    @property
    def is_segmentation(self) -> bool:
        """Whether a sample is an image, and its result a pixel accuracy."""
        return SEGMENTATION in self.task

    @property
    def has_other_goal(self) -> bool:
        """Whether a margin or masks say what a success is, in the place of class labels."""
        return self.has_margin or self.is_segmentation


@dataclass(frozen=True, kw_only=True)
class SampleFields:
    """These fields say how the samples fared.

    Attributes:
        samples: The number of samples, over all batches.
        accuracy: The shares of them that survived.
        miou: In segmentation, the mIoU on the same points. `accuracy` is then the pixel accuracy.
        certified: The share that the user's verifier has certified. It is None if no flags were
            given, or if we hold an adversarial example for a certified sample.
        standard_error: On a random model, the standard error that its draws leave in each accuracy
            that we measured.
        scored_by: Who computed `accuracy.reported`.
        fixed: Whether the program got the best points in place of the library's own results.
        tags: In a multi-label task, each tag's share under the name of each accuracy.
        records: Each sample's results. It is empty if we did not measure them.
        search_records: What a search has in place of `records`, since it has no reported points.
    """

    samples: int
    accuracy: Accuracy
    miou: Accuracy | None = None
    certified: float | None = None
    standard_error: Accuracy | None = None
    scored_by: ScoredBy | None = None
    fixed: bool = False
    tags: dict[str, list[float]] = field(default_factory=dict)
    records: Records = field(default_factory=dict, repr=False)
    search_records: Records = field(default_factory=dict, repr=False)

    @property
    def sample_records(self) -> Records:
        """The `records`, or else the `search_records`."""
        return self.records or self.search_records


@dataclass(frozen=True, kw_only=True)
class CostFields:
    """These fields say how much work the attack and our checks did.

    Attributes:
        calls: How often the program called the attack.
        queries: The number of rows that the attack sent to the model.
        unmatched: The number of those rows that we could not assign to a sample.
        own_queries: The number of rows that we sent to the model.
        passes: The number of batches that the attack's rows were in.
        own_passes: The number of batches that ours were in.
    """

    calls: int = 1
    queries: int = 0
    unmatched: int = 0
    own_queries: int | None = None
    passes: int | None = None
    own_passes: int | None = None


@dataclass(frozen=True, kw_only=True)
class VerdictFields:
    """These fields say whether the accuracy can be trusted, and on what evidence.

    Attributes:
        indicators: The result of each indicator, by its code from "I1" to "I6".
        findings: What else we observed.
        thresholds: The values of `Thresholds` that the evaluation is judged by.
        overstatement: By how much the accuracy is too high, or None if that was not measured.
        miou_overstatement: In segmentation, by how much the mIoU is proved to be too high.
        understatement: By how much the program's accuracy is too low, or None unless it is.
        likeliest_cause: Why the accuracy is too high, if that is proved beyond the tolerance.
        sampling_interval: The 95% interval of the accuracy that the program got.
        verdict: The conclusion.
        reason: Why the verdict is "not_checked", if it is.
        advice: What to do about an overstatement, or about an attack that we could not read.
    """

    indicators: dict[str, IndicatorResult]
    findings: list[Finding]
    thresholds: dict[str, Scalar] = field(default_factory=dict)
    overstatement: Overstatement | None = None
    miou_overstatement: float | None = None
    understatement: float | None = None
    likeliest_cause: Cause | None = None
    sampling_interval: list[float] | None = None
    verdict: Verdict
    reason: str | None = None
    advice: str | None = None

    @property
    def is_judged_by_size(self) -> bool:
        """Whether it has a tolerance. Without one, any sign of failure counts, however small."""
        return "tolerance" in self.thresholds

    @property
    def is_judged(self) -> bool:
        """Whether we know what a success of the attack is."""
        return NOT_JUDGED not in self.finding_codes

    @property
    def tolerance(self) -> float:
        """The largest overstatement that passes. It is 0 unless the thresholds allow more."""
        value = self.thresholds.get("tolerance")
        return value if isinstance(value, int | float) else 0

    @property
    def triggered(self) -> list[str]:
        """The codes of the indicators that triggered."""
        return [code for code, result in self.indicators.items() if result.status == "triggered"]

    @property
    def finding_codes(self) -> list[str]:
        """The codes of all the findings."""
        return [finding.code for finding in self.findings]

    @property
    def weak_attack_codes(self) -> list[str]:
        """The codes of the findings that make an accuracy unreliable, mostly by a weak attack."""
        return [finding.code for finding in self.findings if finding.effect == "unreliable"]


@dataclass(frozen=True, kw_only=True)
class RepairFields:
    """These fields say what our stronger attacks did, if a repair or a search ran.

    Attributes:
        repair: The steps of the repair.
        remaining: The codes of the indicators that still trigger after it, or None if they were
            not measured.
        repair_unfinished: Whether its budget ended it early.
        repaired_verdict: The verdict on `accuracy.repaired`.
        search: What the search for an adaptive attack found.
    """

    repair: list[Step] = field(default_factory=list)
    remaining: list[str] | None = None
    repair_unfinished: bool | None = None
    repaired_verdict: Verdict | None = None
    search: SearchOutcome | None = None


@dataclass(frozen=True, kw_only=True)
class CheckFields:
    """These fields hold the sanity checks and the masking metrics, if they ran.

    Attributes:
        checks: The result of each check, by its name.
        checked_accuracy: The worst case over all the attacks that the checks tried.
        checked_samples: The number of samples that the checks saw.
        metrics: Each masking metric, by its name.
        cross_section: For each model, pairs of a multiple of eps and the mean loss at that
            distance along the gradient.
    """

    checks: dict[str, Check] = field(default_factory=dict)
    checked_accuracy: float | None = None
    checked_samples: int | None = None
    metrics: dict[str, Metric] = field(default_factory=dict, repr=False)
    cross_section: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class IllustrationFields:
    """These fields illustrate a few samples on the HTML page.

    Attributes:
        curves: Their losses over the attack's steps.
        pictures: Their inputs and best points, if the user asked for pictures.
    """

    curves: list[Curve] = field(default_factory=list, repr=False)
    pictures: list[Picture] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class UnstoredFields:
    """These fields are no part of a saved report.

    Attributes:
        examples: The adversarial examples that we hold. A loaded evaluation has None.
    """

    examples: Examples | None = field(default=None, repr=False, compare=False)


UNSTORED = frozenset(UnstoredFields.__dataclass_fields__)


# A dataclass lists the fields of its last base first, so a stored file begins with the attack.
@dataclass(frozen=True, kw_only=True)
class Evaluation(
    UnstoredFields,
    IllustrationFields,
    CheckFields,
    RepairFields,
    SampleFields,
    CostFields,
    VerdictFields,
    ThreatFields,
    ModelFields,
    NameFields,
    AttackFields,
):
    """An evaluation sums all the calls with one call site, attack configuration and model.

    Each base class explains its own fields.
    """

    @classmethod
    def blank(cls, **known: Any) -> "Evaluation":
        """Return an evaluation of which nothing is measured yet.

        `known` gives any of its fields, and must give `library`, `attack` and `site`.
        """
        unmeasured: dict[str, Any] = {
            "library_version": None,
            "full_name": "",
            "norm": None,
            "eps": None,
            "samples": 0,
            "accuracy": Accuracy(),
            "indicators": {},
            "findings": [],
            "verdict": "not_checked",
        }
        return cls(**(unmeasured | known))

    @property
    def received(self) -> str:
        """The name of the accuracy that the program got: "reported", "best_point" or "repaired"."""
        is_repair_or_search = self.is_ours and (self.remaining is not None or not self.records)
        if is_repair_or_search and self.accuracy.repaired is not None:
            return "repaired"
        return "best_point" if self.fixed else "reported"

    @property
    def received_accuracy(self) -> float | None:
        """The accuracy that the program got, if it was measured."""
        return getattr(self.accuracy, self.received)

    @property
    def received_miou(self) -> float | None:
        """In segmentation, the mIoU on the points that the program got."""
        return getattr(self.miou, self.received, None)
