"""Writes how a loop predicts classes, compares them with the labels, and counts.

`$pred` holds the predictions as a tensor, an array or a list, according to where they are compared.
In the templates, INPUTS and LABELS stand for tensors, FLAGS for the result of a comparison, and
TALLY for the variable that counts.
"""

from dataclasses import dataclass

ARRAY = "$logits.detach().cpu().numpy()"

# Each spelling is a line that sets `$pred` from `$logits`, and a comparison. Where the comparison
# is not one flag for each sample, a third item makes it so.
TORCH_TOP_1 = [
    ("$pred = $logits.argmax(1)", "($pred == LABELS)"),
    ("$pred = torch.argmax($logits, dim=-1)", "(LABELS == $pred)"),
    ("$pred = $logits.max(1)[1]", "$pred.eq(LABELS)"),
    ("_, $pred = torch.max($logits.data, 1)", "($pred == LABELS.data)"),
    ("$pred = F.softmax($logits, dim=1).argmax(dim=1)", "torch.eq($pred, LABELS)"),
    ("$pred = $logits.max(1, keepdim=True)[1]", "$pred.eq(LABELS.view_as($pred))", ".view(-1)"),
    ("_, $pred = $logits.topk(1, dim=1)", "$pred.eq(LABELS.view_as($pred))", ".squeeze(1)"),
]
TORCH_TOP_K = [
    ("$pred = $logits.topk(RANKS, dim=1).indices", "($pred == LABELS[:, None]).any(1)"),
    (
        "_, $pred = $logits.topk(RANKS, 1, True, True)",
        "$pred.t().eq(LABELS.view(1, -1).expand_as($pred.t()))[:RANKS]",
        ".any(0)",
    ),
    (
        "$pred = $logits.argsort(dim=1, descending=True)[:, :RANKS]",
        "$pred.eq(LABELS.unsqueeze(1))",
        ".any(dim=1)",
    ),
]
NUMPY_TOP_1 = [
    (f"$pred = np.argmax({ARRAY}, axis=1)", "($pred == LABELS.numpy())"),
    (f"$pred = {ARRAY}.argmax(-1)", "np.equal($pred, LABELS.cpu().numpy())"),
    ("$pred = $logits.argmax(1).cpu().numpy()", "($pred == LABELS.cpu().numpy())"),
    ("$pred = np.array($logits.max(1)[1].tolist())", "(np.asarray(LABELS) == $pred)"),
]
NUMPY_TOP_K = [
    (
        f"$pred = np.argsort(-{ARRAY}, axis=1)[:, :RANKS]",
        "($pred == LABELS.numpy()[:, None]).any(1)",
    ),
    (
        "$pred = $logits.topk(RANKS)[1].cpu().numpy()",
        "np.any($pred == LABELS.numpy().reshape(-1, 1), axis=1)",
    ),
]
# On Python numbers, a comparison is a condition and the `for` clause that it stands under.
PAIRS = "for $guess, $label in zip($pred, LABELS.tolist())"
PYTHON_TOP_1 = [
    ("$pred = $logits.argmax(1).tolist()", f"$guess == $label {PAIRS}"),
    (
        "$pred = [$row.argmax().item() for $row in $logits]",
        "$pred[$j] == LABELS[$j].item() for $j in range(len($pred))",
    ),
    (
        "$pred = [int($guess) for $guess in $logits.max(1)[1]]",
        "$guess == int($label) for $guess, $label in zip($pred, LABELS)",
    ),
    ("$pred = [$row.index(max($row)) for $row in $logits.tolist()]", f"$label == $guess {PAIRS}"),
]
PYTHON_TOP_K = [
    ("$pred = $logits.topk(RANKS)[1].tolist()", f"$label in $guess {PAIRS}"),
    (
        "$pred = [$row.argsort(descending=True)[:RANKS].tolist() for $row in $logits]",
        "LABELS[$j].item() in $pred[$j] for $j in range(len($pred))",
    ),
]
TOP_1 = {"torch": TORCH_TOP_1, "numpy": NUMPY_TOP_1, "python": PYTHON_TOP_1}
TOP_K = {"torch": TORCH_TOP_K, "numpy": NUMPY_TOP_K, "python": PYTHON_TOP_K}

# These set `$pred` from `$votes`, which has a row of predictions for each copy of the inputs.
MAJORITY = {
    "torch": ("$pred = $votes.mode(0).values", "($pred == LABELS)"),
    "numpy": (
        "$pred = np.array([np.bincount($row).argmax() for $row in $votes.numpy().T])",
        "($pred == LABELS.numpy())",
    ),
    "python": (
        "$pred = [Counter($row).most_common(1)[0][0] for $row in $votes.t().tolist()]",
        f"$guess == $label {PAIRS}",
    ),
}
SUMS = {
    "torch": [
        "int(FLAGS.sum())",
        "FLAGS.sum().item()",
        "FLAGS.float().sum().item()",
        "torch.sum(FLAGS)",
        "FLAGS.float().mean().item() * len(LABELS)",
    ],
    "numpy": [
        "FLAGS.sum()",
        "np.sum(FLAGS)",
        "np.count_nonzero(FLAGS)",
        "FLAGS.mean() * len(LABELS)",
    ],
}
NEGATIONS = {" == ": " != ", ".eq(": ".ne(", "np.equal(": "np.not_equal("}


@dataclass
class Metric:
    """One spelling of a metric, which a loop uses wherever it scores."""

    prediction: list[str]  # These lines set `$pred` from INPUTS.
    counting: list[str]  # These lines compare `$pred` with LABELS, and add to TALLY.
    mask: str  # This tensor says for each sample whether `$pred` is correct.
    counts_errors: bool
    ranks: int  # This is the k of top-k.

    def predict(self, inputs):
        return [line.replace("INPUTS", inputs) for line in self.prediction]

    def count(self, labels, tally):
        return [line.replace("LABELS", labels).replace("TALLY", tally) for line in self.counting]

    def score(self, inputs, labels, tally):
        return self.predict(inputs) + self.count(labels, tally)

    def is_correct(self, labels):
        return self.mask.replace("LABELS", labels)


def _copies(parts, rng):
    """Return an expression for one changed copy of the inputs, and the clause that repeats it."""
    if parts["data"] != "digits":  # the labels of the other data do not survive a shift
        return "INPUTS + 0.02 * torch.randn_like(INPUTS)", "for _ in range(3)"
    return rng.choice(
        [
            ("INPUTS + 0.2 * torch.randn_like(INPUTS)", "for _ in range(5)"),
            ("INPUTS + torch.randn(INPUTS.shape) * 0.1", "for _ in range(3)"),
            ("INPUTS.roll($shift, -1)", "for $shift in (-1, 0, 1)"),
            ("torch.roll(INPUTS, $shift, (2, 3))", "for $shift in [(0, 0), (1, 0), (0, 1)]"),
        ]
    )


def _mean_over_copies(parts, rng):
    copy, repeat = _copies(parts, rng)
    return rng.choice(
        [
            [f"$logits = torch.stack([$score({copy}) {repeat}]).mean(0)"],
            ["$logits = 0", f"{repeat}:", f"    $logits = $logits + $score({copy}).softmax(1)"],
            [
                f"$logits = $score(torch.cat([{copy} {repeat}]))",
                "$logits = $logits.view(-1, len(INPUTS), $logits.shape[1]).mean(dim=0)",
            ],
        ]
    )


def _vote(parts, rng):
    """Return lines that let copies of the inputs vote, and a spelling that finds the winner."""
    copy, repeat = _copies(parts, rng)
    if rng.random() < 0.6:
        votes = f"$votes = torch.stack([$score({copy}).argmax(1) {repeat}])"
        return [votes], MAJORITY[parts["comparison"]]
    # Randomised smoothing counts the votes for each class, and takes the largest count.
    lines = [
        "$logits = 0",
        f"{repeat}:",
        f"    $votes = $score({copy})",
        "    $logits = $logits + F.one_hot($votes.argmax(1), $votes.shape[1]).float()",
    ]
    return lines, rng.choice(TOP_1[parts["comparison"]])


def _counting_in_python(comparison, rng):
    condition, clause = comparison.split(" for ")
    return rng.choice(
        [
            [f"TALLY += sum({comparison})"],
            [f"for {clause}:", f"    if {condition}:", "        TALLY += 1"],
            [f"for {clause}:", f"    TALLY += int({condition})"],
        ]
    )


def choose_metric(parts, head, rng):
    library = parts["comparison"]
    ranks = 1
    lines = ["$logits = $score(INPUTS)"]
    spelling = rng.choice(TOP_1[library])
    if parts["metric"] == "top-k":
        ranks = 2 if head.classes else rng.choice([2, 3, 5])
        spelling = [text.replace("RANKS", str(ranks)) for text in rng.choice(TOP_K[library])]
    elif parts["metric"] == "mean":
        lines = _mean_over_copies(parts, rng)
    elif parts["metric"] == "vote":
        lines, spelling = _vote(parts, rng)
    prediction, comparison, *reduction = spelling

    counts_errors = parts["metric"] == "errors"
    if counts_errors:
        for equal, unequal in NEGATIONS.items():
            comparison = comparison.replace(equal, unequal)

    if library == "python":
        counting = _counting_in_python(comparison, rng)
        mask = f"torch.tensor([{comparison}])"
    else:
        per_sample = comparison + "".join(reduction)
        total = rng.choice(SUMS[library])
        flags = per_sample if "mean" in total else comparison
        counting = [f"TALLY += {total.replace('FLAGS', flags)}"]
        mask = per_sample if library == "torch" else f"torch.from_numpy({per_sample})"
    if counts_errors:
        mask = f"(~{mask})"
    return Metric([*lines, prediction], counting, mask, counts_errors, ranks)
