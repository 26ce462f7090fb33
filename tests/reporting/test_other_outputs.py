"""Reports on stated margins, on segmentation, and on attacks whose success we cannot judge."""

import itertools
import json
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from views import lines_of, words_of

from ioaf_adapters.cli import main
from ioaf_adapters.reporting import (
    INDICATORS,
    Accuracy,
    Evaluation,
    Finding,
    Indicator,
    IndicatorResult,
    Report,
    ReportError,
    Step,
    Thresholds,
    advice,
    with_findings,
)
from ioaf_adapters.reporting.changes import between
from ioaf_adapters.reporting.data import NOT_JUDGED, SEGMENTATION, Curve, Picture
from ioaf_adapters.reporting.segmentation import columns_of
from ioaf_adapters.reporting.table import Overview

CLASSES = 4
IGNORED = 255
CLEAR = dict.fromkeys(INDICATORS, IndicatorResult("clear"))
OUR_REPAIR = {"library": "ioaf_adapters", "attack": "repair", "remaining": []}


def evaluation_of(records, findings=(), **fields):
    known = {
        "library": "torchattacks",
        "attack": "PGD",
        "site": "eval.py:7",
        "model": "digest",
        "model_class": "Net",
        "norm": "Linf",
        "eps": 8 / 255,
        "bounds": [0, 1],
        "indicators": CLEAR,
        "thresholds": asdict(Thresholds()),
        "records": records,
        "samples": len(records.get("id", ())),
        "accuracy": Accuracy.of(records),
    }
    return with_findings(Evaluation.blank(**known | fields), findings)


def views_of(*evaluations):
    return words_of(Report(evaluations))


def table_of(*evaluations):
    return lines_of(Report(evaluations).to_csv())


# Segmentation. The expected values are computed from whole masks, and never from stored counts.


def random_masks(images=12, seed=0):
    """Return flat masks of unequal sizes. The last one has no counted pixel."""
    rng = np.random.default_rng(seed)
    masks = rng.choice(CLASSES, size=(images, 400), p=[0.7, 0.2, 0.07, 0.03])
    for mask in masks:
        mask[: rng.integers(0, 350)] = IGNORED
    masks[-1] = IGNORED
    return masks


def predictions(masks, wrong):
    """Return predictions with about this share of wrong pixels. Larger shares only add errors."""
    rng = np.random.default_rng(1)
    is_wrong = rng.random(masks.shape) < wrong * rng.uniform(0.7, 1.3, size=(len(masks), 1))
    return np.where(is_wrong, masks + rng.integers(1, CLASSES, masks.shape), masks) % CLASSES


def pixel_accuracy(masks, predicted):
    return (masks == predicted)[masks != IGNORED].mean()


def miou(masks, predicted):
    counted = masks != IGNORED
    truth = masks[counted]
    guess = predicted[counted]
    labels = np.union1d(truth, guess)
    return np.mean(
        [np.sum((truth == c) & (guess == c)) / np.sum((truth == c) | (guess == c)) for c in labels]
    )


def counts_of(mask, predicted):
    counted = mask != IGNORED
    pixels = [mask[counted], mask[mask == predicted], predicted[counted]]
    return [np.bincount(labels, minlength=CLASSES).tolist() for labels in pixels]


def segmented(masks, points, *, tried=None, first_id=0, **fields):
    """`points` has the predictions for each column. Only the `tried` rows are counter-attacked."""
    points = {"clean": predictions(masks, 0.05), "best_point": points["reported"]} | points
    records = {"id": list(range(first_id, first_id + len(masks))), "label": [0] * len(masks)}
    for name, predicted in points.items():
        records |= columns_of(name, list(map(counts_of, masks, predicted)))
    records.pop("lowest_miou", None)
    records["clean_margin"] = records["clean"]
    if tried is not None:
        for column in ("counter_attack", "counts_counter_attack"):
            values = enumerate(records[column])
            records[column] = [value if row in tried else None for row, value in values]
    return evaluation_of(records, **{"task": [SEGMENTATION], "ignore_index": IGNORED} | fields)


MASKS = random_masks()
WEAK = predictions(MASKS, 0.2)
STRONG = predictions(MASKS, 0.6)


def test_both_measures_are_over_the_pixels_of_the_whole_set():
    evaluation = segmented(MASKS, {"reported": WEAK, "best_point": STRONG})
    assert evaluation.accuracy.reported == pytest.approx(pixel_accuracy(MASKS, WEAK))
    assert evaluation.miou.reported == pytest.approx(miou(MASKS, WEAK))
    assert evaluation.miou.best_point == pytest.approx(miou(MASKS, STRONG))
    lost = pixel_accuracy(MASKS, WEAK) - pixel_accuracy(MASKS, STRONG)
    assert evaluation.overstatement.proved == pytest.approx(lost)
    assert (evaluation.verdict, evaluation.likeliest_cause.code) == ("unreliable", "I3")


def test_a_few_images_that_agree_give_no_interval_of_width_zero():
    evaluation = segmented(MASKS[:4], {"reported": MASKS[:4] % CLASSES})
    exact = stats.binomtest(4, 4).proportion_ci()
    assert evaluation.sampling_interval == pytest.approx(list(exact))


@pytest.mark.parametrize("images", [3, 6, 40])
def test_the_interval_of_equal_images_is_students(images):
    masks = np.random.default_rng(0).integers(0, CLASSES, (images, 400))
    predicted = predictions(masks, 0.4)
    shares = (masks == predicted).mean(axis=1)
    expected = stats.ttest_1samp(shares, 0).confidence_interval()
    evaluation = segmented(masks, {"reported": predicted})
    assert evaluation.sampling_interval == pytest.approx(list(expected), abs=1e-3)


def test_the_miou_is_proved_by_the_best_mixture_of_points():
    masks = MASKS[:6]
    one = predictions(masks, 0.4)
    other = np.where(masks == 0, 0, predictions(masks, 0.7))
    other[:2] = np.where(masks[:2] == 0, one[:2], 0)
    other[2:4] = np.where(masks[2:4] == 0, 0, one[2:4])
    choices = itertools.product(*zip(one, other, strict=True))
    lowest = min(miou(masks, np.array(choice)) for choice in choices)
    assert lowest < min(miou(masks, one), miou(masks, other))
    evaluation = segmented(masks, {"reported": one, "repaired": one, "lowest_miou": other})
    assert evaluation.miou_overstatement == pytest.approx(miou(masks, one) - lowest)


def test_an_miou_that_is_too_high_is_enough():
    without_rare_class = np.where(MASKS == 3, 0, WEAK)
    points = {"reported": WEAK, "repaired": WEAK, "lowest_miou": without_rare_class}
    evaluation = segmented(MASKS, points, remaining=[])
    assert evaluation.overstatement.proved == 0
    assert evaluation.miou.repaired == pytest.approx(miou(MASKS, without_rare_class))
    assert (evaluation.verdict, evaluation.repaired_verdict) == ("unreliable", "no_known_failure")
    assert evaluation.likeliest_cause.code == "local-optimum"
    assert "unreliable: the mIoU is at least" in views_of(evaluation)["terminal"]


@pytest.mark.parametrize("tried", [4, 10])
def test_the_extrapolated_interval_covers_skewed_gains(tried):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(200):
        pixels = rng.integers(200, 1000, 40)
        gains = np.minimum(0.8, rng.exponential(0.05, 40))
        records = dict.fromkeys(("clean", "reported", "best_point"), [0.8] * 40)
        records |= {"id": list(range(40)), "label": [0] * 40, "pixels": pixels.tolist()}
        records["counter_attack"] = [*(0.8 - gains[:tried]).tolist(), *[None] * (40 - tried)]
        found = evaluation_of(records, task=[SEGMENTATION]).overstatement
        assert found.proved == pytest.approx(gains[:tried] @ pixels[:tried] / pixels.sum())
        assert found.proved <= found.interval[0] <= found.estimate <= found.interval[1]
        outcomes.append((*found.interval, found.estimate, np.average(gains, weights=pixels)))
    low, high, estimate, truth = np.array(outcomes).T
    assert np.mean(low > truth) <= 0.03
    assert np.mean(high < truth) <= 0.03
    assert estimate.mean() == pytest.approx(truth.mean(), rel=0.1)


def test_a_converged_attack_passes_and_an_untested_one_does_not():
    points = {"reported": STRONG, "counter_attack": STRONG}
    assert segmented(MASKS, points, tried=[0, 4, 8]).verdict == "no_known_failure"
    assert segmented(MASKS, points, tried=[]).verdict == "not_checked"


def test_small_gains_on_a_random_model_prove_nothing():
    masks = np.random.default_rng(0).integers(0, CLASSES, (4, 4000))
    points = {"reported": predictions(masks, 0.3), "counter_attack": predictions(masks, 0.304)}
    assert segmented(masks, points).overstatement.proved > 0
    assert segmented(masks, points, random_model=True).overstatement.proved == 0


def test_images_without_counted_pixels_give_no_figure():
    evaluation = segmented(MASKS[-1:], {"reported": WEAK[-1:]})
    assert (evaluation.verdict, evaluation.received_accuracy) == ("not_checked", None)
    assert "every pixel has the ignored label" in views_of(evaluation)["terminal"]


def test_shards_add_up_to_the_whole(tmp_path):
    def repaired(rows):
        masks = MASKS[rows]
        points = {"clean": MASKS % CLASSES, "reported": WEAK, "repaired": STRONG}
        points = {name: predicted[rows] for name, predicted in points.items()}
        left = pixel_accuracy(masks, STRONG[rows])
        step = Step(
            None, "M4", "ran longer", "", pixel_accuracy(masks, WEAK[rows]) - left, left, 1, 1
        )
        return segmented(masks, points, first_id=rows.start, repair=[step], remaining=[])

    reports = []
    for rows in (slice(0, 3), slice(3, 12)):
        Report([repaired(rows)]).save(tmp_path / "shard.json")
        reports.append(Report.load(tmp_path / "shard.json"))
        assert reports[-1] == Report([repaired(rows)])
    (whole,) = Report.combine(reports).evaluations
    left = pixel_accuracy(MASKS, STRONG)
    assert whole.accuracy.repaired == pytest.approx(left)
    assert whole.miou.repaired == pytest.approx(miou(MASKS, STRONG))
    (step,) = whole.repair
    assert (step.gain, step.accuracy) == pytest.approx((pixel_accuracy(MASKS, WEAK) - left, left))


def test_a_fixed_shard_gives_the_miou_of_its_best_points():
    reports = []
    for rows, fixed in ((slice(0, 5), True), (slice(5, 12), False)):
        points = {"reported": WEAK[rows], "best_point": STRONG[rows]}
        reports.append(Report([segmented(MASKS[rows], points, first_id=rows.start, fixed=fixed)]))
    (whole,) = Report.combine(reports).evaluations
    assert whole.miou.reported == pytest.approx(miou(MASKS, np.vstack([STRONG[:5], WEAK[5:]])))


def test_another_attack_proves_both_measures_too_high_on_the_same_masks():
    repair = segmented(MASKS, {"reported": WEAK, "repaired": WEAK}, **OUR_REPAIR)
    assert repair.verdict == "no_known_failure"
    beaten, _ = Report([repair, segmented(MASKS, {"reported": STRONG})]).evaluations
    assert beaten.verdict == "unreliable"
    assert beaten.miou_overstatement == pytest.approx(miou(MASKS, WEAK) - miou(MASKS, STRONG))

    other_masks = random_masks(seed=5)
    on_other_masks = segmented(other_masks, {"reported": predictions(other_masks, 0.9)})
    assert Report([repair, on_other_masks]).evaluations[0].verdict == "no_known_failure"


def test_every_view_gives_both_measures_and_both_errors():
    evaluation = segmented(MASKS, {"reported": WEAK, "counter_attack": STRONG})
    of_pixels = 100 * (pixel_accuracy(MASKS, WEAK) - pixel_accuracy(MASKS, STRONG))
    of_miou = 100 * (miou(MASKS, WEAK) - miou(MASKS, STRONG))
    for name, text in views_of(evaluation).items():
        for words in ("pixel accuracy", "mIoU", "images", f"{of_pixels:.1f}", f"{of_miou:.1f}"):
            assert words in text, name
        assert "Wilson" not in text
    assert "eps=8/255, ignore_index=255)" in evaluation.advice
    for line, measure in zip(table_of(evaluation), (pixel_accuracy, miou), strict=True):
        assert float(line["PGD"]) == pytest.approx(100 * measure(MASKS, WEAK), abs=0.01)
        assert float(line["best known"]) == pytest.approx(100 * measure(MASKS, STRONG), abs=0.01)


def test_the_error_of_the_pixel_accuracy_stands_under_the_pixel_accuracy():
    evaluation = segmented(MASKS, {"reported": WEAK, "counter_attack": STRONG}, tried=range(6))
    text = views_of(evaluation)["terminal"]
    assert re.search(r"pixel accuracy clean.* pixels that are still right. mIoU clean", text)


def test_segmenters_have_a_table_of_their_own():
    both = [segmented(MASKS, {"reported": WEAK}), under_margin(None, task=[], model="other")]
    assert [table.is_segmentation for table in Overview(both).tables] == [False, True]
    assert [line["measure"] for line in table_of(*both)] == ["accuracy", "pixel accuracy", "mIoU"]
    assert "measure" not in table_of(both[1])[0]


def test_compare_tests_the_pixel_accuracy_over_images(tmp_path, capsys):
    old = segmented(MASKS, {"reported": STRONG})
    new = segmented(MASKS, {"reported": WEAK})
    (change,) = between([old], [new])
    assert change.shift.old == pytest.approx(pixel_accuracy(MASKS, STRONG))
    assert change.shift.new == pytest.approx(pixel_accuracy(MASKS, WEAK))
    assert change.shift.p == pytest.approx(2 / 2**11)  # All eleven counted images rose.
    other_masks = random_masks(seed=5)
    elsewhere = segmented(other_masks, {"reported": predictions(other_masks, 0.2)}, first_id=100)
    (unpaired,) = between([old], [elsewhere])
    assert (unpaired.shift.shared, unpaired.is_beyond_noise) == (0, True)

    paths = [str(tmp_path / name) for name in ("old.json", "new.json")]
    Report([old]).save(paths[0])
    Report([new]).save(paths[1])
    assert main(["compare", "--check", *paths]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert f"mIoU {miou(MASKS, STRONG):.1%} -> {miou(MASKS, WEAK):.1%}" in printed


@pytest.mark.parametrize(
    ("column", "value"),
    [("counts_clean", "0:5/4"), ("counts_clean", "0:5/9/9"), ("counts_clean", 3), ("pixels", None)],
)
def test_damaged_counts_are_refused(column, value, tmp_path):
    document = Report([segmented(MASKS, {"reported": WEAK})]).to_dict()
    document["evaluations"][0]["records"][column][0] = value
    (tmp_path / "report.json").write_text(json.dumps(document))
    with pytest.raises(ReportError, match=column):
        Report.load(tmp_path / "report.json")


def test_a_negative_ignore_index_is_stored(tmp_path):
    Report([segmented(MASKS, {"reported": WEAK}, ignore_index=-100)]).save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json").evaluations[0].ignore_index == -100


# Stated margins


def under_margin(name, broken=2, countered=None, scale=1.0, **fields):
    """Of ten samples, the attack breaks the first `broken`, and ours the first `countered`."""
    survived = [int(row >= broken) for row in range(10)]
    records = {"id": list(range(10)), "label": [0] * 10, "clean": [1] * 10}
    records |= {"reported": survived, "best_point": survived}
    records["clean_margin"] = [scale * (row + 1) for row in range(10)]
    if countered:
        records["counter_attack"] = [int(row >= countered) for row in range(10)]
    return evaluation_of(records, **{"task": ["margin"], "margin": name} | fields)


@pytest.mark.parametrize(("name", "argument"), [("same_face", "same_face"), ("<lambda>", "...")])
def test_every_view_names_the_margin_and_no_class(name, argument):
    triggered = IndicatorResult("triggered", 3, 10)
    evaluation = under_margin(name, countered=6, pictures=[Picture(0, 0, 1, "", "", "")])
    assert evaluation.advice.endswith(f"`ioaf.repair(model, x, y, eps=8/255, margin={argument})`")
    for shown in (evaluation, replace(evaluation, indicators=dict.fromkeys(INDICATORS, triggered))):
        for view, text in views_of(shown).items():
            assert "share of samples whose margin stays at or above zero" in text, view
            assert name.strip("<>") in text
            assert not re.search("class|label|logit|→", text), view


@pytest.mark.parametrize("other", [("far", 1.0), ("near", 1.0), ("near", 3.0), (None, 1.0)])
def test_evaluations_under_a_margin_share_no_example_and_no_row(other):
    name, scale = other
    task = ["margin"] if name else []
    strong = under_margin(name, broken=8, scale=scale, attack="APGD", task=task)
    report = Report([under_margin("near"), strong])
    assert report.evaluations[0].overstatement is None
    assert report.worst_case() == []
    lines = table_of(*report.evaluations)
    assert [(line["model"], line["best known"]) for line in lines] == [
        ("Net", "80.0"),
        ("Net", "20.0"),
    ]


def test_shards_under_different_margins_stay_apart():
    reports = [Report([under_margin(name)]) for name in ("near", "far", "near")]
    assert [whole.margin for whole in Report.combine(reports).evaluations] == ["near", "far"]


def test_a_changed_margin_is_not_taken_for_a_weaker_attack():
    (change,) = between([under_margin("near", broken=9)], [under_margin("near", scale=2.0)])
    assert change.is_beyond_noise
    assert not list(change.regressions)


# Attacks whose success we cannot judge


def test_an_attack_that_is_not_judged_still_shows_what_triggered(tmp_path):
    reason = "The model is a detector, so we cannot tell what a success is. Pass margin=."
    findings = [
        Finding(NOT_JUDGED, reason, "not_checked"),
        Finding("budget-unreachable", "The steps add up to half of eps.", "unreliable"),
        Finding("not-covered", "The loop is not covered.", "not_checked"),
    ]
    triggered = IndicatorResult("triggered", 4, 4)
    indicators = CLEAR | {"I1": triggered, "I4": triggered}
    curves = [Curve(0, [0, 1, 2], [3.0, 1.0, 2.0], best=1, returned=None, broken=False)]
    evaluation = evaluation_of({}, findings, samples=4, indicators=indicators, curves=curves)
    assert (evaluation.verdict, evaluation.reason) == ("not_checked", reason)
    assert "margin=..." in advice.for_indicator(Indicator.UNAVAILABLE_GRADIENTS, evaluation)
    assert advice.for_indicator(Indicator.INCOMPLETE_OPTIMISATION, evaluation) is None

    views = views_of(evaluation)
    for name in ("terminal", "page"):
        text = views[name]
        for words in ("4 samples", "unavailable gradients", "Run more steps", "half of eps"):
            assert words in text, name
        assert not re.search(r"ioaf\.check_examples|logits|harmless|=\.\.|\d% \[", text), name
    assert "the attack had no gradient to follow, it had not converged" in views["paragraph"]
    assert "Run more steps" not in views["paragraph"]
    assert "loss on each batch" in views["page"]
    Report([evaluation]).save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == Report([evaluation])
