"""`ioaf verify` confirms a true claim, and says which samples fail in a false one."""

import ast
import copy
import json
import zipfile
from pathlib import Path

import linear
import numpy as np
import pytest
import torch
from oracle import broken, share
from reviewing import Reviewer, percent
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters import verification, zoo

SAMPLES = 40
EPS = 0.15
FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def reviewer(tmp_path, capsys):
    return Reviewer(tmp_path, capsys)


def repaired(model, x, y, budget=150, **task):
    return ioaf.repair(model, x, y, budget=budget, progress=False, **task)


@pytest.fixture(scope="module")
def result(models, digits):
    return repaired(models("adversarial"), *digits(SAMPLES), eps=EPS)


@pytest.fixture
def case(result, reviewer, models, digits):
    result.report.save_proof(reviewer.proof)
    return models("adversarial"), *digits(SAMPLES)


def with_points(header):
    (claim,) = header["claims"]
    return [(row, sample) for row, sample in enumerate(claim["samples"]) if "point" in sample]


def test_a_true_claim_holds_on_any_order_of_a_larger_test_set(case, result, reviewer, digits):
    model, x, y = case
    expected = (
        percent(share(~broken(model, x, y))),
        percent(share(~broken(model, result.adversarials, y))),
    )
    assert 10 < expected[1] < expected[0] - 10
    more_x, more_y = digits(100)
    order = torch.randperm(100)
    outcome = reviewer.verify(model, more_x[order], more_y[order], "--batch-size", 7)
    assert outcome.status == 0 and "the claim holds" in outcome.text
    assert outcome.accuracies() == outcome.accuracies("claimed") == [expected]
    assert "40 samples, of 100 in DATA" in outcome.text
    assert "Linf eps=0.15, inputs in [0, 1]" in outcome.text


def test_the_examples_do_not_hold_on_another_model(case, result, reviewer, models):
    _, x, y = case
    other = models("fgsm")
    outcome = reviewer.verify(other, x, y)
    assert outcome.status == 1 and "the example does not fool MODEL" in outcome.text
    has_example = broken(case[0], result.adversarials, y) & ~broken(case[0], x, y)
    points = torch.where(has_example.view(-1, 1, 1, 1), result.adversarials, x)
    assert outcome.robust == [percent(share(~broken(other, points, y)))]


@pytest.mark.parametrize("kind", ["untrained", "constant", "fewer classes"])
def test_a_model_that_anything_fools_is_another_model(kind, case, reviewer):
    _, x, y = case
    other = nn.Sequential(nn.Flatten(), nn.Linear(784, 3 if kind == "fewer classes" else 10))
    if kind == "constant":
        for parameter in other.parameters():
            nn.init.zeros_(parameter)
    outcome = reviewer.verify(other, x, y)
    assert outcome.status == 1 and "MODEL decides otherwise on the clean input" in outcome.text


def test_other_labels_fail_and_one_hot_ones_do_not(case, reviewer):
    model, x, y = case
    assert reviewer.verify(model, x, nn.functional.one_hot(y, 10)).status == 0
    other = y.clone()
    other[17] = (other[17] + 1) % 10
    outcome = reviewer.verify(model, x, other)
    assert outcome.status == 1 and "DATA has another label: sample 17 result" in outcome.text
    assert not outcome.accuracies()  # The other samples alone would give no true clean accuracy.


def test_other_inputs_fail(case, reviewer):
    model, x, y = case
    outcome = reviewer.verify(model, x[1:], y[1:])
    assert outcome.status == 1 and "DATA lacks the sample" in outcome.text
    outcome = reviewer.verify(model, (x - 0.13) / 0.31, y)
    assert outcome.status == 1 and "let MODEL normalise them" in outcome.text


def beyond_eps(point, clean):
    return np.clip(clean + 1.01 * (point - clean), 0, 1)


@pytest.mark.parametrize(
    ("move", "reason"),
    [
        (beyond_eps, "lies farther than eps"),
        (lambda point, clean: point - 1e-3 * (point == 0), "lies outside the bounds"),
        (lambda point, clean: clean, "does not fool MODEL"),
        (lambda point, clean: point * np.nan, "is not finite"),
        (lambda point, clean: point[:, 1:], "has another size"),
    ],
)
def test_a_moved_point_is_named_and_does_not_count(move, reason, case, result, reviewer):
    model, x, y = case
    moved = []

    def change(header, arrays):
        row, sample = with_points(header)[2]
        name = sample["point"]["array"]
        arrays[name] = move(arrays[name], x[row].cpu().numpy())
        moved.append(row)

    reviewer.edit(change)
    outcome = reviewer.verify(model, x, y)
    assert outcome.status == 1 and f"the example {reason}" in outcome.text
    assert f": sample {moved[0]} result" in outcome.text
    assert outcome.robust == [percent(result.robust_accuracy + 1 / SAMPLES)]


def shrink_eps(header, _):
    header["claims"][0]["eps"] = 0.1


def hide_the_real_eps(header, arrays):
    header["claims"][0]["eps"] = 0.1
    arrays["wide"] = np.array(EPS)
    for _, sample in with_points(header):
        sample["limits"] = {"eps": {"array": "wide"}}


def claim_all_broken(header, _):
    for sample in header["claims"][0]["samples"]:
        sample["robust"] = 0


def claim_a_wide_error(header, arrays):
    claim_all_broken(header, arrays)
    header["claims"][0].update(random=True, standard_error=1)


@pytest.mark.parametrize(
    "change", [shrink_eps, hide_the_real_eps, claim_all_broken, claim_a_wide_error]
)
def test_a_claim_of_more_than_its_examples_show_fails(change, case, reviewer):
    reviewer.edit(change)
    outcome = reviewer.verify(*case, "--draws", 16)
    assert outcome.status == 1
    assert outcome.robust[0] > outcome.accuracies("claimed")[0][1]


def test_a_sample_counts_only_as_often_as_the_data_has_it(case, result, reviewer):
    model, x, y = case
    repeated = []

    def repeat(header, _):
        row, sample = with_points(header)[0]
        header["claims"][0]["samples"] += [sample] * 500
        repeated.append(row)

    reviewer.edit(repeat)
    outcome = reviewer.verify(model, x, y)
    assert outcome.robust == [percent(result.robust_accuracy)] and "500 repeats" in outcome.text
    assert outcome.accuracies("claimed") == outcome.accuracies()
    rows = [*range(SAMPLES), *repeated * 10]
    assert reviewer.verify(model, x[rows], y[rows]).robust == [
        percent(result.robust_accuracy * 0.8)
    ]


def test_a_huge_point_does_not_widen_what_counts_as_rounding(case, reviewer):
    def change(header, arrays):
        honest = copy.deepcopy(header["claims"][0])
        claim_all_broken(header, arrays)
        header["claims"][0].update(eps=1e12, bounds=[None, None])
        name = with_points(header)[0][1]["point"]["array"]
        arrays["huge"] = 1e10 * arrays[name]
        with_points(header)[0][1]["point"] = {"array": "huge"}
        header["claims"].append(honest)

    reviewer.edit(change)
    outcome = reviewer.verify(*case)
    assert outcome.status == 1 and "rounding" not in outcome.text


def edited(**fields):
    return lambda header, _: header["claims"][0].update(fields)


def with_an_empty_limit(header, arrays):
    """If it were broadcast against the point, there would be no feature left to test."""
    arrays["empty"] = np.zeros((0, 1, 1, 1))
    with_points(header)[0][1]["limits"] = {"eps": {"array": "empty"}}


def with_one_tag(header, _):
    samples = header["claims"][0]["samples"]
    samples[:] = [it | {"label": str(it["label"])} for it in samples if it["label"] < 2]


def pickled(header, arrays):
    name = with_points(header)[0][1]["point"]["array"]
    arrays[name] = np.array([print], dtype=object)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda header, _: header.update(proof_format=2), "has proof format 2"),
        (lambda header, _: header.update(claims=[]), "it has no claim"),
        (lambda header, arrays: arrays.clear(), "is damaged"),
        (edited(norm="L3"), "unknown norm"),
        (edited(eps=-1), "out of range"),
        (edited(eps="8/255"), "is damaged"),
        (edited(samples=[]), "no samples"),
        (edited(samples=[{"digest": "0"}]), "is damaged"),
        (edited(bounds=[0]), "is damaged"),
        (with_an_empty_limit, "could not be scored"),
        (with_one_tag, "one output for each tag"),
        (pickled, "allow_pickle"),
    ],
)
def test_a_malformed_proof_has_status_2(change, words, case, reviewer):
    reviewer.edit(change)
    outcome = reviewer.verify(*case)
    assert outcome.status == 2 and words in outcome.text and "holds" not in outcome.text


@pytest.mark.parametrize("kind", ["missing", "empty", "cut", "a report", "examples"])
def test_a_file_that_is_no_proof_has_status_2(kind, case, result, reviewer):
    content = reviewer.proof.read_bytes()
    reviewer.proof.unlink()
    if kind in ("empty", "cut"):
        reviewer.proof.write_bytes(content[: len(content) // 2 if kind == "cut" else 0])
    if kind == "a report":
        result.report.save(reviewer.proof)
    if kind == "examples":
        result.report.save_examples(reviewer.proof)
    outcome = reviewer.verify(*case)
    assert outcome.status == 2 and "proof.npz" in outcome.text


UNSTATED = ("further inputs", "subspace", "manipulation", "flags added by")


@pytest.mark.parametrize("name", linear.NAMES)
def test_each_task_is_confirmed_or_refused(name, reviewer):
    task = linear.task(name)
    result = repaired(task.model, task.x, task.y, **task.arguments)
    if any(words in name for words in UNSTATED):
        with pytest.raises(ValueError, match=r"the proof would be empty.* because"):
            result.report.save_proof(reviewer.proof)
        return
    result.report.save_proof(reviewer.proof)
    functions = {key: value for key, value in task.arguments.items() if key == "reject"}
    outcome = reviewer.verify(task.model, task.x, task.y, "--divide-by", 1, **functions)
    assert outcome.status == 0, outcome.text
    assert outcome.robust == [percent(share(task.survives(result.adversarials)))]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mask", "changes a feature that may not change"),
        ("eps by feature, L2", "changes a feature that may not change"),
        ("mask by sample, L2", "changes a feature that may not change"),
        ("added flags", "lies outside the bounds"),
        ("flags, L1", "has a fraction in an integer feature"),
        ("L0", "lies farther than eps"),
    ],
)
def test_points_are_held_to_the_whole_task(name, reason, reviewer):
    task = linear.task(name)
    repaired(task.model, task.x, task.y, **task.arguments).report.save_proof(reviewer.proof)

    def nudge(header, arrays):
        for _, sample in with_points(header):
            point = arrays[sample["point"]["array"]]
            point += 1e-4 * np.sign(0.5 - point)

    reviewer.edit(nudge)
    outcome = reviewer.verify(task.model, task.x, task.y)
    assert outcome.status == 1 and reason in outcome.text


def test_an_example_that_the_detector_rejects_fails(reviewer):
    task = linear.task("detector")
    repaired(task.model, task.x, task.y, **task.arguments).report.save_proof(reviewer.proof)
    outcome = reviewer.verify(task.model, task.x, task.y)
    assert outcome.status == 2 and "give it as --reject FILE:FUNC" in outcome.text
    outcome = reviewer.verify(task.model, task.x, task.y, reject=lambda output: output[1] + 0.5)
    assert outcome.status == 1 and "does not fool MODEL" in outcome.text


def test_a_rejected_point_is_no_example(reviewer, models, digits):
    model = models("dnr")
    x, y = digits(20)
    result = repaired(model, x, y, eps=0.1, reject=10, budget=60)
    result.report.save_proof(reviewer.proof)
    predicted = model(result.adversarials).argmax(1)
    outcome = reviewer.verify(model, x, y)
    assert outcome.status == 0 and "reject class 10" in outcome.text
    assert outcome.robust == [percent(share((predicted == y) | (predicted == 10)))] != [100]

    repaired(model, x, y, eps=0.1, budget=0).report.save_proof(reviewer.proof)
    reviewer.edit(edited(reject=10))
    assert reviewer.verify(model, x, y).status == 1


@pytest.mark.parametrize("takes_y", [True, False])
def test_a_margin_is_confirmed_with_its_own_y(takes_y, reviewer):
    model = nn.Linear(6, 1)
    x = torch.rand(30, 6)
    y = (model(x)[:, 0] + 0.1 * torch.randn(30)).detach()
    middle = float(y.median())

    def margin(output, y):
        return 0.2 - (output[:, 0] - (y if takes_y else middle)).abs()

    result = repaired(model, x, y if takes_y else None, eps=0.1, margin=margin)
    result.report.save_proof(reviewer.proof)
    outcome = reviewer.verify(model, x, y, margin=margin)
    assert outcome.status == 0
    assert outcome.robust == [percent(share(margin(model(result.adversarials), y) >= 0))]
    assert reviewer.verify(model, x, y + 0.01, margin=margin).status == takes_y


def test_a_defence_may_take_gradients_of_its_own(reviewer):
    task = linear.in_ball("Linf", 0.04)

    def purifying(x):
        copy = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(task.model(copy).logsumexp(1).sum(), copy)
        return task.model(x + 0.01 * gradient)

    result = repaired(purifying, task.x, task.y, eps=0.04)
    result.report.save_proof(reviewer.proof)
    outcome = reviewer.verify(purifying, task.x, task.y)
    assert outcome.status == 0
    assert outcome.robust == [percent(share(purifying(result.adversarials).argmax(1) == task.y))]


class Noisy(nn.Module):
    def __init__(self, inner, size, *, is_shared):
        super().__init__()
        self.inner, self.size, self.is_shared = inner, size, is_shared

    def forward(self, x):
        noise = torch.randn_like(x[:1] if self.is_shared else x)
        return self.inner(x + self.size * noise)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_random_model_is_scored_by_its_mean(is_shared, reviewer):
    task = linear.in_ball("Linf", 0.04)
    model = Noisy(task.model, 0.05, is_shared=is_shared).eval()
    result = repaired(model, task.x, task.y, eps=0.04)
    result.report.save_proof(reviewer.proof)
    exact = np.mean([share(~broken(model, result.adversarials, task.y)) for _ in range(2000)])
    for _ in range(10):
        outcome = reviewer.verify(model, task.x, task.y, "--draws", 200)
        assert outcome.status == 0 and "as a mean over 200 passes" in outcome.text
        assert outcome.robust[0] == pytest.approx(100 * exact, abs=2.5)

    def put_back(header, arrays):
        for row, sample in with_points(header):
            arrays[sample["point"]["array"]] = task.x[row].numpy()

    noisier = Noisy(task.model, 0.3, is_shared=is_shared)
    assert "the clean accuracy differs" in reviewer.verify(noisier, task.x, task.y).text
    reviewer.edit(put_back)
    outcome = reviewer.verify(model, task.x, task.y)
    assert outcome.status == 1 and "fool too few of the passes: sample" in outcome.text


def test_a_miss_by_rounding_is_excused_and_not_counted(reviewer):
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [0.0]])
    x = torch.tensor([[1.0], [0.05]])
    y = torch.zeros(2, dtype=torch.long)
    examples = torch.tensor([[1.0], [-1e-6]])
    task = {"eps": 0.050001, "bounds": None, "progress": False}
    ioaf.check_examples(model, x, y, examples, **task).report.save_proof(reviewer.proof)
    outcome = reviewer.verify(lambda points: model(points + 2e-6), x, y)
    assert outcome.status == 0 and "1 example missed by no more than rounding" in outcome.text
    assert outcome.robust == [100]
    assert reviewer.verify(lambda points: model(points + 1e-2), x, y).status == 1

    reviewer.edit(edited(reject="alarm"))
    outcome = reviewer.verify(model, x, y, reject=lambda output: 1e-3 - output[:, 0].abs())
    assert outcome.status == 1 and "does not fool MODEL" in outcome.text


def test_the_stored_sample_of_format_1_holds(reviewer):
    reviewer.proof.write_bytes((FORMATS / "proof-1.npz").read_bytes())
    x, y = (part[:8] for part in zoo.mnist("test"))
    outcome = reviewer.verify(copy.deepcopy(zoo.load("adversarial")), x, y)
    assert outcome.status == 0
    assert outcome.accuracies() == outcome.accuracies("claimed") and len(outcome.robust) == 3


def test_a_proof_holds_only_json_and_numbers(case, reviewer):
    with np.load(reviewer.proof, allow_pickle=False) as file:
        assert json.loads(file["header"].tobytes())["proof_format"] == 1
        assert {file[name].dtype.name for name in file} == {"uint8", "float32"}
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(reviewer.proof).namelist())


def test_the_verifier_imports_nothing_else_of_ours():
    for path in Path(verification.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1 and not (node.module or "").startswith("ioaf")
