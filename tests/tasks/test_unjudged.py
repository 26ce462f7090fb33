"""Attacks whose success we cannot judge get the checks that need no judgment, and no figure."""

from functools import partial

import numpy as np
import pytest
import torch
from art.attacks import evasion
from art.estimators.regression import PyTorchRegressor
from drivers import audited, bare, findings, triggered
from running import ioaf_run
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf

pytestmark = pytest.mark.filterwarnings("ignore:ioaf", "ignore::UserWarning")

EPS = 0.05


class Detector(nn.Module):
    def __init__(self, before=lambda x: x):
        super().__init__()
        self.before = before
        self.layer = nn.Conv2d(3, 6, 4, 4)

    def forward(self, x):
        cells = self.layer(self.before(x)).flatten(2).transpose(1, 2)
        return {"logits": cells[..., :2], "pred_boxes": cells[..., 2:]}


def objectness(output):
    return output["logits"][..., 0].sum()


def descend(model, x, loss, steps, size, keeps_best=False):
    point = x.clone()
    best = (torch.inf, x)
    for _ in range(steps):
        point.requires_grad_()
        value = loss(model(point))
        best = min(best, (value.item(), point.detach()), key=lambda pair: pair[0])
        point = point.detach() - size * torch.autograd.grad(value, point)[0].sign()
        point = (x + (point - x).clamp(-EPS, EPS)).clamp(0, 1)
    return best[1] if keeps_best else point


def watched(model, loss, steps, size, **settings):
    x = torch.rand(5, 3, 16, 16)
    arguments = (model.eval(), x, loss, steps, size)
    points, evaluation = audited(lambda: ioaf.watch(descend)(*arguments, **settings))
    assert torch.equal(points, bare(lambda: descend(*arguments, **settings)))
    assert evaluation["verdict"] == "not_checked" and evaluation["samples"] == 5
    assert set(evaluation["accuracy"].values()) == {None}
    assert "a detector" in evaluation["reason"] and "margin=" in evaluation["reason"]
    return evaluation


def test_a_converged_attack_shows_no_sign():
    evaluation = watched(Detector(), objectness, 30, EPS / 4)
    assert not triggered(evaluation) and findings(evaluation) == {"not-judged"}
    assert (evaluation["norm"], evaluation["eps"]) == ("Linf", pytest.approx(EPS))
    assert [evaluation["indicators"][code]["status"] for code in ("I1", "I4")] == ["clear"] * 2


@pytest.mark.parametrize("sign", [1, -1])
def test_a_short_attack_is_still_moving_and_cannot_reach_eps(sign):
    evaluation = watched(Detector(), lambda output: sign * objectness(output), 4, sign * EPS / 10)
    assert triggered(evaluation) == {"I4"} and "budget-unreachable" in findings(evaluation)
    (curve,) = evaluation["curves"]
    assert curve["losses"] == sorted(curve["losses"], reverse=True) and len(curve["losses"]) == 4


def test_a_missing_gradient():
    evaluation = watched(Detector(lambda x: (x * 8).round() / 8), objectness, 5, EPS / 2)
    assert triggered(evaluation) == {"I1"} and evaluation["indicators"]["I1"]["count"] == 5


def test_a_better_loss_that_was_lost_unless_the_attack_keeps_it():
    model = Detector()
    torch.manual_seed(1)
    start = objectness(model(torch.rand(5, 3, 16, 16))).item()
    step = 0.3 * EPS * 5 * 16 * model.layer.weight[0].abs().sum().item()

    def overshooting(output):  # The second step comes closest, and the third goes past.
        return (objectness(output) - (start - 1.2 * step)).abs()

    def run(**settings):
        torch.manual_seed(1)
        return findings(watched(model, overshooting, 3, 0.3 * EPS, **settings))

    assert "lost-loss" in run() and "lost-loss" not in run(keeps_best=True)


def test_embeddings_without_a_margin():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 16)).eval()
    x, enrolled = torch.rand(6, 3, 4, 4), torch.randn(6, 16)

    def similarity(output):
        return functional.cosine_similarity(output, enrolled).mean()

    _, evaluation = audited(lambda: ioaf.watch(descend)(model, x, similarity, 4, EPS / 10))
    assert "an embedding model" in evaluation["reason"] and evaluation["samples"] == 6
    assert triggered(evaluation) == {"I4"} and evaluation["verdict"] == "not_checked"


def test_arts_attack_on_a_regressor():
    regressor = PyTorchRegressor(nn.Linear(20, 1), nn.MSELoss(), (20,), device_type="cpu")
    x, y = np.random.rand(10, 20).astype(np.float32), np.random.rand(10).astype(np.float32)

    def run(steps):
        attack = evasion.ProjectedGradientDescent(
            regressor, eps=EPS, eps_step=EPS / 5, max_iter=steps, batch_size=4, verbose=False
        )
        generate = partial(attack.generate, x, y)
        points, evaluation = audited(generate)
        assert np.array_equal(points, bare(generate))
        assert (evaluation["verdict"], evaluation["samples"]) == ("not_checked", 10)
        assert "a regression" in evaluation["reason"] and evaluation["eps"] == EPS
        return triggered(evaluation), findings(evaluation)

    assert run(3) == ({"I4"}, {"not-judged", "budget-unreachable"})
    assert run(30) == (set(), {"not-judged"})


SPEECH = """
    import torch
    from torch.nn import functional as F

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Unflatten(1, (20, 40)), torch.nn.Linear(40, 6)).eval()
    for _ in range(2):
        audio, text = 0.2 * torch.randn(3, 800), torch.randint(1, 6, (3, 4))
        delta = torch.zeros_like(audio, requires_grad=True)
        for _ in range(4):
            clip = audio + delta
            logits = model((clip - clip.mean(1, keepdim=True)) / clip.std(1, keepdim=True))
            F.ctc_loss(logits.log_softmax(2).transpose(0, 1), text, [20] * 3, [4] * 3).backward()
            delta.data = (delta + 0.001 * delta.grad.sign()).clamp(-0.01, 0.01)
            delta.grad.zero_()
"""


def test_speech_that_is_normalised_clip_by_clip(tmp_path):
    _, report = ioaf_run(tmp_path, "script.py", script=SPEECH)
    (evaluation,) = report["evaluations"]
    assert (evaluation["samples"], evaluation["eps"]) == (6, pytest.approx(0.01))
    assert "speech" in evaluation["reason"] and evaluation["verdict"] == "not_checked"
    assert triggered(evaluation) == {"I4"} and "budget-unreachable" in findings(evaluation)


TOKENS = """
    import torch

    torch.manual_seed(0)
    embed = torch.nn.Embedding(50, 8)
    head = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(96, 2)).eval()

    def hotflip(ids, y):
        ids = ids.clone()
        for _ in range(3):
            vectors = embed(ids).detach().requires_grad_()
            loss = torch.nn.functional.cross_entropy(head(vectors), y)
            (gradient,) = torch.autograd.grad(loss, vectors)
            gains = gradient @ embed.weight.T - (gradient * vectors).sum(2, keepdim=True)
            best = gains.flatten(1).argmax(1)
            ids[torch.arange(len(ids)), best // 50] = best % 50
        return ids

    for _ in range(2):
        hotflip(torch.randint(50, (4, 12)), torch.randint(2, (4,)))
"""


@pytest.mark.parametrize("options", [[], ["--watch", "script.py:hotflip"]])
def test_tokens_are_named_as_unsupported(options, tmp_path):
    _, report = ioaf_run(tmp_path, *options, "script.py", script=TOKENS)
    (evaluation,) = report["evaluations"]
    assert (evaluation["samples"], evaluation["verdict"]) == (8, "not_checked")
    assert "tokens, which is not supported" in evaluation["reason"]
    assert evaluation["indicators"]["I1"]["status"] == "clear"


def test_the_steps_of_an_attack_on_no_module_count_its_samples_once(tmp_path):
    script = """
        import torch

        weights = torch.randn(10, 3)

        def attack(x):
            for _ in range(7):
                x = x.detach().requires_grad_()
                x = x + 0.01 * torch.autograd.grad((x @ weights).square().sum(), x)[0].sign()

        attack(torch.rand(4, 10))
        attack(torch.rand(4, 10))
    """
    _, report = ioaf_run(tmp_path, "script.py", script=script)
    assert [evaluation["samples"] for evaluation in report["evaluations"]] == [8]
