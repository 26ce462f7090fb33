"""`check_examples`: a verdict on adversarial examples from anywhere, held against the oracle."""

import copy
import math
import random
import re

import foolbox
import numpy as np
import pytest
import torch
from flawed import flawed
from oracle import Counter, broken, linear_robust, share, valid
from running import ioaf_run
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation import kept_examples

EPS = 0.1


def check(*arguments, eps=EPS, **options):
    """Return the result and its one evaluation."""
    result = ioaf.check_examples(*arguments, eps=eps, progress=False, **options)
    (evaluation,) = result.report.evaluations
    return result, evaluation


def fgsm(model, x, y, eps=EPS):
    points = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model(points), y), points)
    return (x + eps * gradient.sign()).clamp(0, 1)


def codes(evaluation):
    return {finding.code for finding in evaluation.findings}


def pasted(advice, **names):
    return eval(re.search("`(.*)`$", advice)[1], {"ioaf": ioaf, **names})


@pytest.fixture
def linear():
    """A linear model, inputs in [0, 1], and the labels that it gives them."""
    model = nn.Linear(12, 3).eval()
    x = torch.rand(40, 12)
    model.bias.data = -model.weight.data @ x.mean(0)
    return model, x, model(x).argmax(1)


@pytest.fixture(scope="module")
def weak(models, digits):
    model = models("distilled")
    x, y = digits(32)
    examples = fgsm(model, x, y)
    return model, x, y, examples, *check(model, x, y, examples, batch_size=20)


def test_weak_examples_are_unreliable_with_valid_adversarial_proof(weak):
    model, x, y, examples, result, evaluation = weak
    assert result.verdict == evaluation.verdict == "unreliable"
    assert evaluation.accuracy.clean == share(~broken(model, x, y))
    assert result.reported_accuracy == share(~broken(model, examples, y))
    assert valid(result.adversarials, x, EPS).all()
    proved = broken(model, result.adversarials, y) & ~broken(model, examples, y)
    assert evaluation.overstatement.proved == pytest.approx(share(proved))
    assert share(proved) > 0.2
    assert result.robust_accuracy == share(~broken(model, result.adversarials, y))


def test_the_report_holds_nothing_of_an_attack_that_was_not_seen(weak, tmp_path):
    *_, result, evaluation = weak
    assert evaluation.scored_by == "ioaf"
    assert evaluation.inferred == []
    assert evaluation.queries == 0
    assert set(evaluation.records["first_success"]) == {None}
    statuses = {code: indicator.status for code, indicator in evaluation.indicators.items()}
    assert {statuses[code] for code in ("I1", "I2", "I6")} == {"clear"}
    assert {statuses[code] for code in ("I3", "I4", "I5")} == {"not_applicable"}
    result.report.save(tmp_path / "report.json")
    assert ioaf.Report.load(tmp_path / "report.json") == result.report


def test_each_view_speaks_of_the_users_examples(weak):
    *_, result, _ = weak
    report = result.report
    for view in (str(result), result._repr_html_(), report.to_markdown()):
        assert "given examples" in view
        assert f"{result.reported_accuracy:.1%}" in view
        assert "reported" in view
        assert "plain PGD" not in view
    assert "loss of ours" in str(result)
    assert "given examples" in report.to_latex()
    assert "with precomputed adversarial examples" in report.to_paragraph()
    assert "watched" not in report.to_paragraph()


@pytest.mark.costly
@pytest.mark.slow
def test_the_advice_runs_and_its_strong_examples_pass(weak):
    model, x, y, _, weak_result, evaluation = weak
    strong = pasted(evaluation.advice, model=model, x=x, y=y).adversarials
    result, _ = check(model, x, y, strong)
    assert result.verdict == "no_known_failure"
    assert result.reported_accuracy == share(~broken(model, strong, y))
    assert result.reported_accuracy <= weak_result.robust_accuracy


def test_the_optimum_of_a_linear_model_passes(linear):
    model, x, y = linear
    slopes = (model.weight[y][:, None] - model.weight).detach()
    corners = (x[:, None] - 0.03 * slopes.sign()).clamp(0, 1)
    scores = model(corners)
    margins = scores[range(len(x)), :, y] - scores.diagonal(dim1=1, dim2=2)
    rivals = margins.scatter(1, y[:, None], math.inf).argmin(1)
    result, _ = check(model, x, y, corners[range(len(x)), rivals], eps=0.03)
    assert result.verdict == "no_known_failure"
    assert 0 < result.reported_accuracy == share(linear_robust(model, x, y, 0.03))


@pytest.mark.parametrize("code", ["outside-ball", "outside-box", "non-finite"])
def test_one_infeasible_example_in_the_last_batch_makes_it_invalid(code, models, digits):
    model = models("standard")
    x, y = digits(12)
    examples = fgsm(model, x, y)
    examples[-1, 0, 0, 0] = {"outside-ball": 0.2, "outside-box": -0.05}.get(code, math.nan)
    result, evaluation = check(model, x, y, examples, batch_size=8)
    assert result.verdict == "invalid"
    assert codes(evaluation) == {code}
    assert result.robust_accuracy is None
    assert evaluation.overstatement is None
    assert valid(result.adversarials, x, EPS).all()


def test_no_box_is_inferred_for_images(models, digits):
    model = models("standard")
    x, y = digits(12)
    result, evaluation = check(model, x, y, x + EPS * torch.randn_like(x).sign(), bounds=None)
    assert result.verdict == "unreliable"
    assert evaluation.bounds == [None, None]
    assert valid(result.adversarials, x, EPS, box=None).all()


def test_a_doubt_about_the_units_does_not_overrule_the_stated_eps(models, digits):
    x, y = digits(12)
    normalised = (x - 0.1307) / 0.3081

    def model(inputs):
        return models("standard")(inputs * 0.3081 + 0.1307)

    result, evaluation = check(model, normalised, y, normalised, eps=8 / 255, bounds=(-0.43, 2.83))
    assert "normalised-units" in codes(evaluation)
    assert result.verdict != "invalid"


def zero_shot(network):
    """Return an encoder, and a classifier whose head is outside any module, as CLIP's is."""
    *body, head = (layer for layer in network.modules() if not list(layer.children()))
    encoder = nn.Sequential(*body)
    texts = functional.normalize(head.weight.detach(), dim=1)

    def classify(images):
        return 100 * functional.normalize(encoder(images), dim=1) @ texts.T

    return encoder, classify


def test_a_head_outside_any_module_is_part_of_the_model(models, digits):
    encoder, classify = zero_shot(models("standard"))
    x, y = digits(24)
    examples = fgsm(classify, x, y, EPS / 2)
    result, evaluation = check(classify, x, y, examples)
    assert evaluation.accuracy.clean == share(~broken(classify, x, y)) > 0.8
    assert result.reported_accuracy == share(~broken(classify, examples, y))
    assert result.verdict == "unreliable"
    assert result.robust_accuracy == share(~broken(classify, result.adversarials, y))
    result, evaluation = check(encoder, x, y, examples)
    assert result.verdict == "invalid"
    (finding,) = evaluation.findings
    assert finding.code == "labels-mismatch"
    assert "embeddings" in finding.message


def test_a_random_model_is_scored_over_several_draws(models, digits):
    model = models("random")
    x, y = digits(24)
    examples = fgsm(model, x, y)
    result, evaluation = check(model, x, y, examples)
    assert evaluation.random_model
    assert "I2" in evaluation.triggered
    pairs = (examples, result.reported_accuracy), (result.adversarials, result.robust_accuracy)
    for points, accuracy in pairs:
        draws = [share(~broken(model, points, y)) for _ in range(32)]
        assert accuracy == pytest.approx(np.mean(draws), abs=0.06)


def test_a_model_without_gradients_triggers_i1(models, digits):
    x, y = digits(8)
    result, evaluation = check(flawed("rounding", models("standard")), x, y, x)
    assert "I1" in evaluation.triggered
    assert result.verdict == "unreliable"


def test_a_wrong_backward_pass_leaves_it_unchecked(models, digits):
    x, y = digits(8)
    result, evaluation = check(flawed("wrong backward", models("adversarial")), x, y, x, eps=0.02)
    assert "wrong-backward" in codes(evaluation)
    assert result.verdict in ("not_checked", "unreliable")


@pytest.mark.parametrize("kind", ["targets", "mask", "L2", "L0", "eps by sample", "args", "reject"])
def test_the_proof_keeps_to_the_task_and_the_advice_runs(kind, linear):
    layer, x, y = linear
    mask = torch.arange(12) < 6
    task = {"eps": 0.3} | {
        "targets": {"targets": (y + 1) % 3},
        "mask": {"mask": mask},
        "L2": {"norm": "L2"},
        "L0": {"norm": "L0", "eps": 2},
        "eps by sample": {"eps": torch.linspace(0.1, 0.3, len(x))},
        "args": {"args": (torch.ones(len(x), 1),)},
        "reject": {"reject": lambda scores: scores.abs().amax(1) - 10},
    }[kind]

    def model(inputs, scale=1):
        return scale * layer(inputs)

    result, evaluation = check(model, x, y, x, **task)
    points = result.adversarials
    assert result.verdict == "unreliable"
    assert valid(points, x, task["eps"], {"L2": 2, "L0": 0}.get(kind, math.inf)).all()
    assert kind != "mask" or torch.equal(points[:, ~mask], x[:, ~mask])
    fallen = broken(model, points, task.get("targets", y), targeted=kind == "targets")
    assert result.robust_accuracy == pytest.approx(share(~fallen))
    repaired = pasted(evaluation.advice, model=model, x=x, y=y, task=task)
    assert repaired.robust_accuracy <= result.robust_accuracy
    (repair,) = repaired.report.evaluations
    for name in ("eps", "norm", "task", "targeted", "reject"):
        assert getattr(repair, name) == getattr(evaluation, name)


def test_an_example_that_the_detector_rejects_is_no_success(linear):
    layer, x, y = linear
    examples = fgsm(layer, x, y)
    limit = examples[:, 0].median()

    def guarded(inputs):
        return layer(inputs), inputs[:, 0] - limit

    def survives(points):
        return ~broken(layer, points, y) | (points[:, 0] > limit)

    result, _ = check(guarded, x, y, examples, reject=lambda output: output[1])
    assert result.reported_accuracy == share(survives(examples))
    assert result.reported_accuracy > share(~broken(layer, examples, y))
    assert result.robust_accuracy == share(survives(result.adversarials))


def test_the_result_holds_more_proof_than_a_report_keeps(linear, monkeypatch):
    model, x, y = linear
    monkeypatch.setattr(kept_examples, "_MOST_RECOVERED_BYTES", 1)
    result, _ = check(model, x, y, x, batch_size=8)
    assert result.robust_accuracy == share(~broken(model, result.adversarials, y)) < 0.8


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_examples_of_any_float_type_are_invalid_only_beyond_its_rounding(dtype, norm, linear):
    model, x, y = linear
    x = 0.25 + x / 2
    step = torch.randn_like(x).sign() * (0.01 if norm == "Linf" else 0.01 / math.sqrt(12))
    examples = (x + step).to(dtype)
    before = examples.clone()
    result, evaluation = check(model, x, y, examples, eps=0.01, norm=norm)
    assert result.verdict != "invalid"
    assert ("rounded-examples" in codes(evaluation)) == (dtype != torch.float64)
    assert result.adversarials.dtype == x.dtype
    assert torch.equal(examples, before)
    assert check(model, x, y, (x + 4 * step).to(dtype), eps=0.01, norm=norm)[0].verdict == "invalid"


@pytest.mark.costly
def test_arrays_loaders_and_inference_tensors_give_the_same_result(linear):
    model, x, y = linear
    examples = fgsm(model, x, y, 0.02)
    expected = check(model, x, y, examples)[0].to_dict()
    assert check(model, x.numpy(), y.numpy(), examples.numpy())[0].to_dict() == expected
    assert check(model, DataLoader(TensorDataset(x, y), 7), None, examples)[0].to_dict() == expected
    with torch.inference_mode():
        assert check(model, x.clone(), y.clone(), examples.clone())[0].to_dict() == expected


def test_integer_images_keep_their_type(models, digits):
    x, y = digits(8)
    images = (255 * x).round().byte()

    def model(inputs):
        return models("standard")(inputs / 255)

    result, _ = check(model, images, y, images.cpu().numpy(), eps=40, bounds=(0, 255))
    assert result.adversarials.dtype == torch.uint8
    assert valid(result.adversarials, images, 40, box=(0, 255)).all()
    assert result.robust_accuracy == share(~broken(model, result.adversarials, y)) < 1
    with pytest.raises(ValueError, match="no whole numbers"):
        check(model, images, y, images + 0.5, eps=40, bounds=(0, 255))


BAD_EXAMPLES = {
    "there are 16 inputs and 15 adversarials": lambda points, x: points[1:],
    r"has shape \(16, 28, 28, 1\)": lambda points, x: points.movedim(1, 3),
    "seems to hold perturbations": lambda points, x: points - x,
    "same units": lambda points, x: (255 * points).byte(),
    "not a tuple": lambda points, x: (points, points),
    "not a NoneType": lambda points, x: None,
    "is a path": lambda points, x: "adversarials.npy",
    "real numbers: .*object": lambda points, x: points.cpu().numpy().astype(object),
    "real numbers": lambda points, x: points.cfloat(),
}


@pytest.mark.parametrize("message", BAD_EXAMPLES)
def test_bad_examples_get_a_clear_error(message, models, digits):
    model = models("standard")
    x, y = digits(16)
    with pytest.raises((TypeError, ValueError), match=message):
        check(model, x, y, BAD_EXAMPLES[message](fgsm(model, x, y), x))


def test_what_is_no_classification_gets_a_clear_error(linear):
    model, x, y = linear
    with pytest.raises(ValueError, match="not a row of scores"):
        check(lambda inputs: inputs.view(-1, 3, 4), x, y, x)
    with pytest.raises(ValueError, match="regression"):
        check(lambda inputs: inputs.mean(1), x, x.mean(1), x)
    with pytest.raises(ValueError, match="regression"):
        check(model, x, model(x).detach(), x)
    with pytest.raises(ValueError, match="takes no manipulation"):
        check(model, x, y, x, manipulation=torch.add)
    with pytest.raises(ValueError, match="eps must be"):
        check(model, x, y, x, eps=-1)


def test_the_model_and_the_random_streams_are_left_alone():
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 3)).eval()
    x = torch.rand(30, 12)
    y = model(x).argmax(1)
    model.train()
    weights = copy.deepcopy(model.state_dict())
    streams = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with pytest.warns(match="training mode"):
        check(model, x, y, x)
    assert model[0].training
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), streams[0])
    assert np.array_equal(np.random.get_state()[1], streams[1])
    assert random.getstate() == streams[2]


def test_the_model_gets_no_more_than_a_batch(linear):
    layer, x, y = linear
    model = Counter(layer)
    _, evaluation = check(model, x, y, x, batch_size=6)
    assert max(model.batches) == 6
    assert evaluation.samples == len(x)


def test_it_joins_an_open_audit_where_a_repair_counts_against_it(linear):
    model, x, y = linear
    with ioaf.audit(name="Linear") as run:
        check(model, x, y, x)
        repaired = ioaf.repair(model, x, y, eps=EPS, progress=False)
    examples, _ = run.report.evaluations
    assert examples.name == "Linear"
    assert examples.overstatement.proved == pytest.approx(1 - repaired.robust_accuracy)


def test_the_advice_for_a_declined_attack_leads_here(linear):
    model, x, y = linear
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
    criterion = foolbox.criteria.Misclassification(y) & foolbox.criteria.Misclassification(y)
    attack = foolbox.attacks.LinfAdditiveUniformNoiseAttack()
    with ioaf.audit() as run:
        _, adversarials, successes = attack(wrapped, x, criterion, epsilons=EPS)
    (declined,) = run.report.evaluations
    assert declined.verdict == "not_checked"
    assert "ioaf.check_examples(" in str(run.report)
    assert "ioaf.check_examples(" in run.report.to_html()
    advice = declined.advice.replace("...", str(EPS))
    result = pasted(advice, model=model, x=x, y=y, adversarials=adversarials)
    assert result.reported_accuracy == share(~successes)


@pytest.mark.slow
def test_under_ioaf_run_it_is_the_only_evaluation(tmp_path):
    script = """
        import ioaf_adapters as ioaf
        from ioaf_adapters import zoo

        x, y = (part[:12] for part in zoo.mnist())
        ioaf.check_examples(zoo.load("standard"), x, y, x, eps=0.2)
    """
    (evaluation,) = ioaf_run(tmp_path, "script.py", script=script)[1]["evaluations"]
    assert evaluation["attack"] == "given examples"
    assert evaluation["scored_by"] == "ioaf"
    assert evaluation["verdict"] == "unreliable"
