"""Segmentation: repair against SEA and a closed form, and watched attacks, on real digits."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torchattacks as ta
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import audited, bare, findings, triggered
from oracle import valid
from other_outputs import CLASSES, IGNORED, digit_masks, pixel_scores, segmenter
from running import ioaf_run
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf

pytestmark = pytest.mark.filterwarnings("ignore:ioaf", "ignore::UserWarning")

EPS = 0.08
exactly = partial(pytest.approx, abs=1e-9)


@pytest.fixture
def task(device):
    x, masks = digit_masks("test", 12)
    return copy.deepcopy(segmenter()).to(device), x.to(device), masks.to(device)


def repair(model, x, masks, **options):
    options = {"eps": EPS, "ignore_index": IGNORED, "budget": 600, "progress": False} | options
    return ioaf.repair(model, x, masks, **options)


def scores_in(evaluation, name):
    return evaluation["accuracy"][name], evaluation["miou"][name]


def test_repair_reports_what_its_points_score(task):
    model, x, masks = task
    result = repair(model, x, masks, batch_size=5)
    (evaluation,) = result.report.to_dict()["evaluations"]
    accuracy, miou = pixel_scores(model, result.adversarials, masks)
    assert accuracy <= pixel_scores(model, result.miou_adversarials, masks)[0]
    assert result.robust_accuracy == exactly(accuracy)
    assert result.miou == exactly(pixel_scores(model, result.miou_adversarials, masks)[1])
    assert result.miou <= miou and accuracy < evaluation["accuracy"]["best_point"] - 0.01
    assert scores_in(evaluation, "clean") == exactly(pixel_scores(model, x, masks))
    assert (
        valid(result.adversarials, x, EPS).all() and valid(result.miou_adversarials, x, EPS).all()
    )
    assert result.steps[-1].accuracy == exactly(accuracy) and not result.obstacles


def test_repair_reaches_the_closed_form_where_each_pixel_is_classified_alone():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 2, 1).requires_grad_(False)
    x = torch.randn(6, 3, 10, 10)
    masks = model(x).argmax(1)
    lead = model(x).diff(dim=1).abs()
    robust = lead > 0.2 * model.weight.diff(dim=0).abs().sum()
    result = repair(model, x, masks, eps=0.2, bounds=None, ignore_index=None)
    assert 0.3 < result.robust_accuracy == pytest.approx(robust.double().mean().item())


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model = model
        self.before = before
        self.after = after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


FORMS = {
    "a dictionary": (lambda z: {"aux": z.flip(1), "out": z}, lambda m: m),
    "probabilities": (lambda z: z.softmax(1), lambda m: m),
    "masks with a channel": (lambda z: z, lambda m: m[:, None]),
    "masks of bytes in NumPy": (lambda z: z, lambda m: m.cpu().numpy().astype(np.uint8)),
    "one-hot masks": (lambda z: z, lambda m: functional.one_hot(m, 256).movedim(3, 1)[:, :CLASSES]),
    "masks of floats": (lambda z: z, lambda m: m.float()),
    "a row of pixels": (lambda z: z.flatten(2)[:, :, None], lambda m: m.flatten(1)[:, None, None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_outputs_and_masks_as_people_have_them(form, task):
    model, x, masks = task
    after, convert = FORMS[form]
    result = repair(Wrapped(model, after=after), x, convert(masks), budget=0)
    assert result.robust_accuracy == exactly(pixel_scores(model, result.adversarials, masks)[0])
    assert result.robust_accuracy < pixel_scores(model, x, masks)[0] - 0.02


def test_one_output_for_each_pixel_and_a_label_for_each_step():
    torch.manual_seed(0)
    model = nn.Conv1d(2, 1, 1).requires_grad_(False)
    x = torch.randn(5, 2, 30)
    robust = model(x).abs() > 0.3 * model.weight.abs().sum()
    result = repair(model, x, (model(x)[:, 0] > 0).long(), eps=0.3, bounds=None, ignore_index=None)
    assert result.robust_accuracy == pytest.approx(robust.double().mean().item())


def test_mistakes_are_named(task):
    model, x, masks = task
    with pytest.raises(ValueError, match="pass ignore_index=255"):
        repair(model, x, masks, ignore_index=None)
    with pytest.raises(ValueError, match="Resize its scores"):
        repair(model, x, masks[:, ::2, ::2])
    with pytest.raises(ValueError, match="every pixel"):
        repair(model, x, torch.full_like(masks, IGNORED))
    with pytest.raises(ValueError, match="ignore_index is for a segmentation"):
        repair(model, x, masks[:, 0, 0])
    with pytest.raises(ValueError, match="no targets"):
        repair(model, x, masks, targets=1)


def test_repair_gets_past_rounding_and_names_it(task):
    model, x, masks = task
    defended = Wrapped(model, before=lambda x: (x * 64).round() / 64)
    result = repair(defended, x, masks, budget=300)
    undefended = repair(model, x, masks, budget=300).robust_accuracy
    assert result.robust_accuracy < undefended + 0.02 and "round" in result.obstacles[0]


def test_a_random_model_is_scored_on_fresh_draws(task):
    model, x, masks = task
    noisy = Wrapped(model, before=lambda x: x + 0.02 * torch.randn_like(x))
    result = repair(noisy, x[:4], masks[:4], budget=300)
    draws = [pixel_scores(noisy, result.adversarials, masks[:4])[0] for _ in range(30)]
    assert result.robust_accuracy == pytest.approx(np.mean(draws), abs=np.std(draws))


def test_a_stored_repair_resumes_and_a_stopped_one_weighs_its_pixels(task, tmp_path):
    model, x, masks = task
    first = repair(model, x, masks, budget=300, storage=tmp_path / "state.npz")
    again = repair(model, x, masks, budget=300, storage=tmp_path / "state.npz")
    assert again.robust_accuracy <= first.robust_accuracy and again.queries < first.queries / 2
    stopped = repair(model, x, masks, seconds=1e-3)
    assert stopped.robust_accuracy == pytest.approx(
        pixel_scores(model, stopped.adversarials, masks)[0]
    )


def segpgd_loss(logits, masks, share_done):
    """Gu et al. (2022) shift the weight from the right pixels to the wrong ones."""
    losses = functional.cross_entropy(logits, masks, ignore_index=IGNORED, reduction="none")
    is_right = logits.argmax(1) == masks
    return (losses * torch.where(is_right, 1 - share_done / 2, share_done / 2)).mean()


def cospgd_loss(logits, masks, _):
    """Agnihotri et al. (2024) weigh each pixel by how well its prediction fits its label."""
    is_counted = masks != IGNORED
    labels = masks * is_counted
    one_hot = functional.one_hot(labels, CLASSES).permute(0, 3, 1, 2)
    weights = functional.cosine_similarity(logits.softmax(1), one_hot.float()).detach()
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return (weights * losses * is_counted).mean()


def flattened_loss(logits, masks, _):
    rows = logits.permute(0, 2, 3, 1).reshape(-1, CLASSES)
    return functional.cross_entropy(rows, masks.flatten(), ignore_index=IGNORED)


def loop(model, x, masks, loss, steps, size):
    point = x.clone()
    for step in range(steps):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(point), masks, step / steps), point)
        point = (x + (point.detach() + size * gradient.sign() - x).clamp(-EPS, EPS)).clamp(0, 1)
    return point


def library_attack(library, model, x, masks, steps, size):
    masks = masks.where(masks != IGNORED, -100)  # Their cross-entropy ignores only this label.
    if library == "torchattacks":
        return ta.PGD(model, EPS, size, steps)(x, masks)
    if library == "cleverhans":
        return projected_gradient_descent(
            model, x, EPS, size, steps, np.inf, 0, 1, masks, sanity_checks=False
        )
    return ta.MIFGSM(model, EPS, size, steps)(x, masks)


def margin_loss(logits, masks, _):
    """No operation here is special to class scores."""
    is_label = masks[:, None] == torch.arange(CLASSES, device=masks.device)[:, None, None]
    leads = (logits * is_label).sum(1) - logits.masked_fill(is_label, -1e9).amax(1)
    return ((-leads).sigmoid() * (masks != IGNORED)).sum()


ATTACKS = {
    "margins": lambda *task, **steps: ioaf.watch(loop)(*task, margin_loss, **steps),
    "SegPGD": lambda *task, **steps: ioaf.watch(loop)(*task, segpgd_loss, **steps),
    "CosPGD": lambda *task, **steps: ioaf.watch(loop)(*task, cospgd_loss, **steps),
    "flattened": lambda *task, **steps: ioaf.watch(loop)(*task, flattened_loss, **steps),
    **{name: partial(library_attack, name) for name in ("torchattacks", "cleverhans", "momentum")},
}


@pytest.mark.parametrize("name", ATTACKS)
def test_a_short_attack_is_proved_too_high_in_both_measures(name, task):
    model, x, masks = task
    attack = partial(ATTACKS[name], *task, steps=3, size=EPS / 8)
    points, evaluation = audited(attack, fix=False)
    assert (evaluation["samples"], evaluation["eps"]) == (12, pytest.approx(EPS))
    assert scores_in(evaluation, "clean") == exactly(pixel_scores(model, x, masks))
    assert scores_in(evaluation, "reported") == exactly(pixel_scores(model, points, masks))
    assert evaluation["verdict"] == "unreliable" and "budget-unreachable" in findings(evaluation)
    assert evaluation["overstatement"]["proved"] > 0.02 and evaluation["miou_overstatement"] > 0.02
    assert not {"I1", "I2"} & triggered(evaluation)


def test_the_proof_holds_and_watching_changes_nothing(task):
    model, x, masks = task
    attack = partial(loop, *task, segpgd_loss, 3, EPS / 8)
    with ioaf.audit(strict=True, fix=False) as audit:
        points = ioaf.watch(loop)(*attack.args)
    assert torch.equal(points, bare(attack))
    (evaluation,) = audit.report.evaluations
    result = ioaf.check_examples(model, x, masks, points, eps=EPS, ignore_index=IGNORED)
    (checked,) = result.report.evaluations
    proved = checked.accuracy.reported - pixel_scores(model, result.adversarials, masks)[0]
    assert checked.overstatement.proved == exactly(proved) and proved > 0.02
    assert checked.accuracy.reported == evaluation.accuracy.reported


def test_each_image_gets_its_own_best_point(task):
    model, x, masks = task

    def turning_back(logits, masks, share_done):
        sign = 1 if share_done < 0.7 else -1
        return sign * flattened_loss(logits, masks, share_done)

    seen = []
    recording = Wrapped(model, before=lambda points: (seen.append(points.detach()), points)[1])
    attack = partial(loop, recording, x, masks, turning_back, 12, EPS / 4)
    seen.append(bare(attack))
    by_step = torch.stack([(model(points).argmax(1) == masks).sum((1, 2)) for points in seen])
    points, evaluation = audited(lambda: ioaf.watch(loop)(model, *attack.args[1:]))
    assert torch.equal((model(points).argmax(1) == masks).sum((1, 2)), by_step.amin(0))
    assert len(by_step.argmin(0).unique()) > 1 and "I3" in triggered(evaluation)
    assert scores_in(evaluation, "best_point") == exactly(pixel_scores(model, points, masks))


def test_repairs_own_points_pass(task):
    model, x, masks = task
    points = repair(model, x, masks, budget=1500).adversarials
    result = ioaf.check_examples(model, x, masks, points, eps=EPS, ignore_index=IGNORED)
    assert result.report.evaluations[0].overstatement.proved < 0.005


def test_an_ignored_class_is_read_from_the_loss(task):
    model, x, masks = task
    masks = masks.where(masks != IGNORED, 0)

    def without_background(logits, masks, _):
        return functional.cross_entropy(logits, masks, ignore_index=0)

    attack = partial(ioaf.watch(loop), model, x, masks, without_background, 4, EPS / 2)
    points, evaluation = audited(attack, fix=False)
    assert evaluation["ignore_index"] == 0
    assert scores_in(evaluation, "reported") == exactly(pixel_scores(model, points, masks, 0))


def dice_loss(logits, masks, _):
    chances = logits.sigmoid()
    return 1 - 2 * (chances * masks).sum() / (chances.sum() + masks.sum())


def test_a_dice_loss_is_a_segmentations_only_if_the_model_predicts_the_masks(task):
    model, x, masks = task
    strokes = Wrapped(model, after=lambda logits: logits[:, 1:].amax(1, True) - logits[:, :1])
    is_stroke = ((masks != 0) & (masks != IGNORED)).float()[:, None]
    attack = partial(ioaf.watch(loop), strokes, x, is_stroke, dice_loss, 4, EPS / 2)
    points, evaluation = audited(attack, fix=False)
    right_pixels = int(((strokes(points) > 0) == is_stroke).sum())
    assert evaluation["accuracy"]["reported"] == exactly(right_pixels / is_stroke.numel())

    patch = torch.zeros_like(is_stroke)
    patch[..., :4, :4] = 1
    _, evaluation = audited(lambda: ioaf.watch(loop)(strokes, x, patch, dice_loss, 4, EPS / 2))
    assert evaluation["verdict"] == "not_checked" and evaluation["accuracy"]["reported"] is None


def test_a_targeted_attack_gets_no_accuracy(task):
    model, x, masks = task

    def towards(logits, targets, _):
        return -functional.cross_entropy(logits, targets)

    targets = torch.full_like(masks, 3)
    _, evaluation = audited(lambda: ioaf.watch(loop)(model, x, targets, towards, 4, EPS / 2))
    assert evaluation["verdict"] == "not_checked" and "aim at other masks" in evaluation["reason"]
    assert set(evaluation["accuracy"].values()) == {None}


SCRIPT = """
    import torch
    from torch.nn import functional as F
    from torch.utils.data import DataLoader, TensorDataset

    x, masks, net = torch.load("task.pt", weights_only=False)
    coarse = torch.nn.Sequential(net, torch.nn.AvgPool2d(2))

    def predict(images):
        return F.interpolate(coarse(images), size=images.shape[2:], mode="bilinear")

    right = total = 0
    for images, labels in DataLoader(TensorDataset(x, masks), 4):
        delta = torch.zeros_like(images, requires_grad=True)
        for _ in range(3):
            logits = predict((images + delta).clamp(0, 1))
            F.cross_entropy(logits, labels, ignore_index=255).backward()
            delta.data = (delta + 0.01 * delta.grad.sign()).clamp(-0.08, 0.08)
            delta.grad.zero_()
        with torch.no_grad():
            predicted = predict((images + delta).clamp(0, 1)).argmax(1)
        right += (predicted == labels).sum().item()
        total += (labels != 255).sum().item()
    print(right / total)
"""


def test_ioaf_run_finds_an_inline_loop_that_resizes_its_scores_and_repairs_it(tmp_path):
    torch.save((*digit_masks("test", 12), segmenter()), tmp_path / "task.pt")
    done, report = ioaf_run(tmp_path, "--repair", "script.py", script=SCRIPT)
    (evaluation,) = report["evaluations"]
    assert (evaluation["samples"], evaluation["ignore_index"]) == (12, IGNORED)
    assert evaluation["accuracy"]["reported"] == exactly(float(done.stdout))
    assert evaluation["verdict"] == "unreliable"
    assert evaluation["miou"]["repaired"] < evaluation["miou"]["reported"]
    assert evaluation["accuracy"]["repaired"] < evaluation["accuracy"]["reported"] - 0.02
