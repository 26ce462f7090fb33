"""Where no optimum is known, `repair` does as well as an attack that was written for the task."""

import pytest
import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import zoo
from ioaf_adapters.zoo import other_domains

pytestmark = pytest.mark.slow


def margin(scores, y):
    return scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -1e9).amax(1)


def descend(loss, start, project, step, steps=100, by_sign=True):
    """Whether each row's `loss` stays positive, under steps that shrink to nothing."""
    point, robust = start, loss(start) > 0
    for done in range(steps):
        (slope,) = torch.autograd.grad(loss(point := point.detach().requires_grad_()).sum(), point)
        slope = slope.sign() if by_sign else slope.renorm(2, 0, 1e-6) * 1e6
        point = project(point.detach() - step * (1 - done / steps) * slope)
        robust &= loss(point) > 0
    return robust


def repaired(model, x, y, tailored, **task):
    """Its points, which leave no more samples than the `tailored` flags."""
    result = ioaf.repair(model, x, y, progress=False, **task)
    robust = model(result.adversarials).argmax(1) == y
    assert result.robust_accuracy == pytest.approx(robust.float().mean().item())
    assert 0 < robust.sum() <= tailored.sum() < (model(x).argmax(1) == y).sum()
    assert result.report.evaluations[0].verdict != "invalid"
    return result


def from_zoo(name, count):
    return zoo.load(name), *(part[:count] for part in zoo.data(name))


@torch.no_grad()
def greedily_appended(model, x, y):
    """Tries every value of each byte in turn, twice."""
    files = functional.pad(x, (0, 16))
    for place in 2 * [*range(x.shape[1], files.shape[1])]:
        tries = files.repeat_interleave(256, 0)
        tries[:, place] = torch.arange(256).repeat(len(x)) / 255
        margins = margin(model(tries), y.repeat_interleave(256)).view(len(x), 256)
        files[:, place] = margins.argmin(1) / 255
    return model(files).argmax(1) == y


@pytest.mark.costly
def test_appended_bytes():
    model, x, y = from_zoo("bytes", 40)
    result = repaired(model, x, y, greedily_appended(model, x, y), **zoo.threat("bytes"))
    files = model[0].bytes_of(result.adversarials)
    assert torch.allclose(files[:, :64], x) and files.shape == (40, 80)
    assert torch.equal(model(files), model(result.adversarials))


def test_added_flags():
    model, x, y = from_zoo("binary", 100)
    gains = (model[0].weight[1 - y] - model[0].weight[y]).relu() * (1 - x)
    optimum = margin(model(x), y) > gains.topk(5).values.sum(1)
    added = repaired(model, x, y, optimum, **zoo.threat("binary")).adversarials - x
    assert ((added == 0) | (added == 1)).all() and added.sum(1).max() == 5


@pytest.mark.costly
def test_a_spectrogram_after_its_round_trip():
    model, x, y = from_zoo("spectrogram", 24)

    def loss(delta):
        return margin(model(other_domains.through_audio(x, delta)), y)

    tailored = descend(loss, 0 * x, lambda it: it.renorm(2, 0, 0.5), 0.25, by_sign=False)
    result = repaired(model, x, y, tailored, **zoo.threat("spectrogram") | {"eps": 0.5})
    assert result.perturbations.flatten(1).norm(dim=1).max() <= 0.5001
    waves = other_domains.to_audio((x + result.perturbations).clamp(min=0))
    heard = torch.stft(waves, 64, 32, window=torch.hann_window(64), return_complex=True)
    assert torch.allclose(heard.abs().log1p()[:, None], result.adversarials, atol=1e-3)


@pytest.mark.costly_except("mask")
@pytest.mark.parametrize("by", ["mask", "manipulation"])
def test_a_patch(by):
    model, x, y = from_zoo("standard", 30)
    mask = functional.pad(torch.ones(5, 5), (11, 12, 11, 12)).bool()

    def stuck_on(x, patch):
        return torch.where(mask, functional.pad(patch, (11, 12, 11, 12)), x)

    def towards(rivals):
        def loss(patch):
            scores = model(stuck_on(x, patch))
            return (scores.gather(1, y[:, None]) - scores.gather(1, rivals[:, None]))[:, 0]

        return descend(loss, x[..., 11:16, 11:16], lambda it: it.clamp(0, 1), 0.3, steps=30)

    tailored = torch.stack([towards((y + each) % 10) for each in range(1, 10)]).all(0)
    pasted = {"manipulation": lambda x, delta: stuck_on(x, 0.5 + delta), "shape": (1, 5, 5)}
    task = {"eps": 1, "mask": mask} if by == "mask" else {"eps": 0.5, **pasted}
    points = repaired(model, x, y, tailored, **task).adversarials
    assert (points == x)[..., ~mask].all() and 0 <= points.min() <= points.max() <= 1


@torch.no_grad()
def greedily_flipped(model, x, y, count):
    """Each time, the pixel that lowers the margin most when it turns black or white."""
    points, each_pixel = x.clone(), torch.eye(784).bool().view(784, 1, 28, 28)
    for row in (it for it in range(len(x)) for _ in range(count)):
        tries = torch.cat([points[row].masked_fill(each_pixel, value) for value in (0, 1)])
        points[row] = tries[margin(model(tries), y[row].expand(len(tries))).argmin()]
    return model(points).argmax(1) == y


@pytest.mark.costly
def test_a_few_pixels():
    model, x, y = from_zoo("standard", 20)
    points = repaired(model, x, y, greedily_flipped(model, x, y, 6), eps=6, norm="L0").adversarials
    assert (points != x).flatten(1).sum(1).max() == 6


def test_a_table_of_real_data():
    x, y = (torch.tensor(each).float() for each in load_breast_cancer(return_X_y=True))
    model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(model(x[:369])[:, 0], y[:369]).backward()
        optimiser.step()
    model, eps, x, y = model.eval(), 0.4 * x.std(0) * (torch.arange(30) >= 10), x[369:], y[369:]

    def loss(points):
        return model(points)[:, 0] * (2 * y - 1)

    def loss_of_shares(shares):
        return loss((x + eps * shares).clamp(min=0))

    tailored = descend(loss_of_shares, 0 * x, lambda it: it.clamp(-1, 1), 0.5)
    result = ioaf.repair(model, x, y, eps=eps, bounds=(0, None), progress=False)
    robust = loss(points := result.adversarials) > 0
    assert ((points - x).abs() <= 1.001 * eps).all() and points.min() >= 0
    assert result.robust_accuracy == pytest.approx(robust.float().mean().item())
    assert 0 < robust.sum() <= tailored.sum() < (loss(x) > 0).sum()
