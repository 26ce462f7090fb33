"""The records of a report. Field names are the JSON keys of the stored format."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Status = Literal["clear", "triggered", "not_applicable", "not_measured"]
Verdict = Literal["invalid", "unreliable", "no_known_failure", "not_checked"]
ScoredBy = Literal["program", "library", "ioaf"]
Scalar = bool | int | float | str | None
Records = dict[str, list[Scalar]]  # one list per column, one value per sample

OUR_LIBRARY = "ioaf_adapters"
GIVEN_EXAMPLES = "given examples"  # the `attack` of an evaluation by `check_examples`


@dataclass(frozen=True)
class Accuracy:
    """Shares of the evaluation's samples; None where one was not measured."""

    clean: float | None = None
    reported: float | None = None
    best_point: float | None = None
    repaired: float | None = None

    @classmethod
    def of(cls, records: Records) -> "Accuracy":
        columns: list[Any] = [records.get(each.name) or [None] for each in fields(cls)]
        if None not in (scored := records.get("scored") or [None]):  # the program's own draws
            columns[1] = scored
        return cls(*(None if None in values else sum(values) / len(values) for values in columns))


@dataclass(frozen=True)
class Overstatement:
    """How far the accuracy that the program got lies above what a stronger attack leaves.

    All are shares of the evaluation's samples, but for the number of `samples` that we attacked.
    """

    proved: float
    estimate: float
    interval: list[float]
    samples: int


@dataclass(frozen=True)
class IndicatorResult:
    """One indicator: it held on `count` of the `of` samples that it looked at."""

    status: Status
    count: int = 0
    of: int = 0
    reason: str | None = None
    advice: str | None = None
    details: dict[str, Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """Something about the set-up or the run that is not one of the six indicators."""

    code: str
    message: str
    effect: Verdict | None = None  # the best verdict that it allows, unless measured as harmless


@dataclass(frozen=True)
class Curve:
    """One sample's loss. `best` is the step of its best point, unless the library returned that."""

    sample: int
    steps: list[int]
    losses: list[float]
    best: int | None
    returned: float | None
    broken: bool


@dataclass(frozen=True)
class Picture:
    """One sample as three PNG files in base64."""

    sample: int
    label: int
    predicted: int
    clean: str
    adversarial: str
    difference: str


@dataclass(frozen=True)
class Step:
    """One mitigation of a repair. `indicator` is the triggered one that it answers, if any."""

    indicator: str | None
    mitigation: str
    action: str
    how: str  # to do the same in one's own script
    gain: float  # in samples
    accuracy: float
    seconds: float
    queries: int


@dataclass(frozen=True)
class Check:
    """One sanity check. `samples` are those that show it, and `curve` its (x, accuracy) points.

    `distances` has each sample's to its nearest success, or None where none was found.
    """

    status: Status
    reason: str
    figures: dict[str, Scalar] = field(default_factory=dict)
    samples: list[int] = field(default_factory=list)
    curve: list[list[float]] = field(default_factory=list)
    seconds: float = 0
    queries: int = 0
    distances: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Metric:
    """One masking metric. It is undefined, with a `reason`, if no sample has a value."""

    status: Literal["defined", "undefined"]
    mean: float | None
    std: float | None
    values: list[Scalar]
    reason: str | None = None
    reference: float | None = None  # the reference model's mean
    reference_std: float | None = None
    reference_values: list[Scalar] = field(default_factory=list)


@dataclass(frozen=True)
class Found:
    """What a search found, and the robust accuracy under it."""

    attack: str
    accuracy: float


@dataclass(frozen=True)
class Run:
    """The process that a report comes from."""

    partial: bool = False
    ended_by: str | None = None
    command: list[str] = field(default_factory=list)
    options: dict[str, Scalar] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """All calls with one call site, attack configuration and set of model weights."""

    library: str
    library_version: str | None
    attack: str
    site: str
    samples: int
    norm: str | None
    eps: float | None
    accuracy: Accuracy
    indicators: dict[str, IndicatorResult]
    findings: list[Finding]
    verdict: Verdict
    name: str | None = None  # the one that the user gave, or else `full_name`
    full_name: str | None = None  # its model and attack, and what tells it from the others
    model_class: str | None = None
    epoch: int | None = None  # counted from 1, among the validations of its `training_run`
    training_run: str | None = None
    reason: str | None = None
    scored_by: ScoredBy | None = None  # who computed `accuracy.reported`
    overstatement: Overstatement | None = None
    sampling_interval: list[float] | None = None
    advice: str | None = None  # for an overstatement, or for an attack that we declined
    calls: int = 1
    targeted: bool = False
    minimum_norm: bool = False
    on_target: bool = False
    random_model: bool | None = None
    fixed: bool = False
    loss: str | None = None
    queries: int = 0
    own_queries: int | None = None
    unmatched: int = 0
    bounds: list[float | None] | None = None  # unless eps, the box or a mask vary by feature
    reject: Scalar = None  # a class, counted from the end if negative, or a function's name
    task: list[str] = field(default_factory=list)  # what it has beyond one label and one ball
    tags: dict[str, list[float]] = field(default_factory=dict)  # for each accuracy, each tag's
    inferred: list[str] = field(default_factory=list)
    settings: dict[str, Scalar] = field(default_factory=dict)
    thresholds: dict[str, Scalar] = field(default_factory=dict)
    model: str | None = None
    model_settings: str | None = None  # a digest, which is comparable within one library
    repair: list[Step] = field(default_factory=list)
    remaining: list[str] | None = None  # the indicators that still trigger after the repair
    repair_unfinished: bool | None = None
    repaired_verdict: Verdict | None = None
    checks: dict[str, Check] = field(default_factory=dict)
    checked_accuracy: float | None = None  # the worst case over all that the checks tried
    checked_samples: int | None = None
    metrics: dict[str, Metric] = field(default_factory=dict, repr=False)
    cross_section: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)
    search: Found | None = None
    curves: list[Curve] = field(default_factory=list, repr=False)
    pictures: list[Picture] = field(default_factory=list, repr=False)
    records: Records = field(default_factory=dict, repr=False)
    search_records: Records = field(default_factory=dict, repr=False)  # where nothing was reported

    @classmethod
    def blank(cls, **known: Any) -> "Evaluation":
        """One of which nothing is measured yet. It needs a `library`, an `attack` and a `site`."""
        unknown: dict[str, Any] = dict.fromkeys(("library_version", "norm", "eps"))
        unknown |= {"samples": 0, "accuracy": Accuracy(), "indicators": {}, "findings": []}
        return cls(**{**unknown, "verdict": "not_checked", "full_name": "", **known})

    @property
    def tolerance(self) -> float | None:
        """None in a file from before the counter-attack, whose verdicts stay as they were."""
        value = self.thresholds.get("tolerance")
        return value if isinstance(value, int | float) else None

    @property
    def given_name(self) -> str | None:
        return None if self.name == self.full_name else self.name

    @property
    def is_ours(self) -> bool:
        """Whether it is a repair, a search or a check, and no attack of the program's."""
        return self.library == OUR_LIBRARY

    @property
    def is_of_examples(self) -> bool:
        """Whether it is of examples that the user gave us, from an attack that we did not see."""
        return self.is_ours and self.attack == GIVEN_EXAMPLES

    @property
    def is_our_attack(self) -> bool:
        """Whether its points come from an attack that we ran."""
        return self.is_ours and not self.is_of_examples

    @property
    def sample_records(self) -> Records:
        return self.records or self.search_records

    @property
    def sample_keys(self) -> list[tuple[Scalar, Scalar]]:
        """What tells each sample in another evaluation: its digest and its label."""
        records = self.sample_records
        return list(zip(records["id"], records["label"], strict=True))

    @property
    def received(self) -> str:
        """The name of the accuracy that the program got."""
        is_repaired = self.remaining is not None or not self.records
        if self.is_ours and is_repaired and self.accuracy.repaired is not None:
            return "repaired"
        return "best_point" if self.fixed else "reported"

    @property
    def received_accuracy(self) -> float | None:
        return getattr(self.accuracy, self.received)

    @property
    def triggered(self) -> list[str]:
        """The codes of the indicators that triggered."""
        return [code for code, each in self.indicators.items() if each.status == "triggered"]
