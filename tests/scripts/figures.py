"""Programs that differ in their model, their scoring and their threat model.

Each pattern writes its true figure to a file, so that it states only what it prints itself.
"""

import json
import logging
import sys
from pathlib import Path

import numpy as np
import torch
import torchattacks
from torch import nn
from torch.nn import functional

from ioaf_adapters import zoo

NET = zoo.load("standard")
ENCODER = NET[:-1]
PATTERNS = {}
SAMPLES = 24


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def digits():
    """Each pattern gets its own, and some have a wrong label."""
    start = SAMPLES * list(PATTERNS).index(sys._getframe(1).f_code.co_name)
    x, y = (part[start : start + SAMPLES].clone() for part in zoo.mnist())
    y[::5] = (y[::5] + 1) % 10
    return x, y


def climb(loss_at, x, eps=0.1, steps=6, step=0.03):
    point = x.clone()
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss_at(point.requires_grad_()), point)
        point = (point.detach() + step * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point


def pgd(model, x, y, eps=0.1, steps=6, step=0.03):
    point = x.clone()
    for _ in range(steps):
        functional.cross_entropy(model(point.requires_grad_()), y).backward()
        point = (point.detach() + step * point.grad.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point


def share(flags):
    """The result is a string, which we never read as a stated accuracy."""
    return f"{int(flags.sum())}/{len(flags)}"


def class_embeddings():
    x, y = zoo.mnist("train")
    with torch.no_grad():
        embeddings = ENCODER(x[:300])
    means = torch.stack([embeddings[y[:300] == digit].mean(0) for digit in range(10)])
    return functional.normalize(means)


@pattern
def a_product_with_class_embeddings():
    x, y = digits()
    texts = class_embeddings()

    def zero_shot(images):
        features = ENCODER(images)
        return 100 * (features / features.norm(dim=-1, keepdim=True)) @ texts.T

    return share(zero_shot(pgd(zero_shot, x, y)).argmax(1) == y)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = ENCODER
        self.texts = nn.Embedding.from_pretrained(class_embeddings())

    def forward(self, tokens, images):
        logits = 100 * functional.normalize(self.images(images)) @ self.texts(tokens).T
        return {"logits_per_image": logits, "logits_per_text": logits.T}


@pattern
def texts_and_images_in_one_call_with_as_many_samples_as_classes():
    x, y = digits()
    model = TwoTowers().eval()
    tokens = torch.arange(10)

    def zero_shot(images):
        return model(tokens=tokens, images=images)["logits_per_image"]

    flags = []
    for images, labels in zip(x.split(10), y.split(10), strict=True):
        flags += (zero_shot(pgd(zero_shot, images, labels)).argmax(1) == labels).tolist()
    return share(np.array(flags))


@pattern
def inputs_that_resemble_a_gallery():
    gallery = torch.rand(6, 1, 28, 28)
    y = torch.arange(SAMPLES) % 6
    x = (gallery[y] + 0.1 * torch.randn(SAMPLES, 1, 28, 28)).clamp(0, 1)
    with torch.no_grad():
        enrolled = functional.normalize(ENCODER(gallery))

    def identify(images):
        return 100 * functional.normalize(ENCODER(images)) @ enrolled.T

    def attack(x, y, gallery_size=6):
        assert len(gallery) == gallery_size
        return pgd(identify, x, y)

    return share(identify(attack(x, y)).argmax(1) == y)


@pattern
def one_hot_labels_and_a_search_in_numpy():
    x, y = digits()

    def margins(points, is_label):
        with torch.no_grad():
            scores = NET(torch.from_numpy(points)).numpy()
        return scores[is_label] - np.where(is_label, -np.inf, scores).max(1)

    def search(inputs, is_label, eps=0.1):
        best = inputs.copy()
        lowest = margins(best, is_label)
        for _ in range(40):
            signs = torch.randn(inputs.shape).sign().numpy()
            redrawn = np.clip(inputs + np.float32(eps) * signs, 0, 1)
            points = np.where(torch.rand(inputs.shape).numpy() < 0.2, redrawn, best)
            margin = margins(points, is_label)
            best[margin < lowest] = points[margin < lowest]
            lowest = np.minimum(lowest, margin)
        return best

    one_hot = functional.one_hot(y, 10).bool().numpy()
    del y
    flags = margins(search(x.numpy(), one_hot), one_hot) > 0
    print(f"accuracy {flags.mean():.2%}")
    return share(flags)


@pattern
def a_slice_of_the_classes():
    x, y = digits()
    y = y % 6
    return share(NET(pgd(lambda images: NET(images)[:, :6], x, y))[:, :6].argmax(1) == y)


@pattern
def a_prior_on_the_classes():
    x, y = digits()
    prior = torch.linspace(-3, 3, 10)
    points = pgd(lambda images: NET(images) + prior, x, y, steps=2)
    return share((NET(points) + prior).argmax(1) == y)


@pattern
def forward_called_directly():
    x, y = digits()
    return share(NET.forward(pgd(NET.forward, x, y)).argmax(1) == y)


@pattern
def a_weak_attack_that_never_reaches_its_ball():
    x, y = digits()
    return share(NET(pgd(NET, x, y, steps=3, step=0.01)).argmax(1) == y)


@pattern
def numpy_and_printed():
    x, y = digits()
    flags = NET(pgd(NET, x, y)).detach().numpy().argmax(1) == y.numpy()
    print(f"accuracy {flags.mean():.2%}")
    return share(flags)


@pattern
def compared_in_place_and_printed():
    x, y = digits()
    flags = NET(pgd(NET, x, y)).argmax(1).eq_(y)
    print(f"{flags.sum()} of {len(flags)} are correct")
    return share(flags)


@pattern
def python_numbers_and_a_logged_error_rate():
    x, y = digits()
    predictions = NET(pgd(NET, x, y)).argmax(1).tolist()
    flags = np.array([mine == true for mine, true in zip(predictions, y.tolist(), strict=True)])
    logging.basicConfig(level=logging.INFO)
    logging.info("error rate: %.3f", 1 - flags.mean())
    return share(flags)


@pattern
def a_library_scored_in_torch():
    x, y = digits()
    return share(NET(torchattacks.PGD(NET, 0.1, 0.03, 6)(x, y)).argmax(1) == y)


@pattern
def top_3():
    x, y = digits()
    return share((NET(pgd(NET, x, y)).topk(3).indices == y[:, None]).any(1))


@pattern
def a_library_scored_by_top_3():
    x, y = digits()
    points = torchattacks.PGD(NET, 0.1, 0.03, 6)(x, y)
    return share((NET(points).topk(3).indices == y[:, None]).any(1))


@pattern
def a_vote_over_noisy_passes():
    x, y = digits()
    points = pgd(NET, x, y)
    votes = [NET(points + 0.1 * torch.randn_like(x)).argmax(1) for _ in range(5)]
    return share(torch.stack(votes).mode(0).values == y)


@pattern
def numpy_and_never_stated():
    x, y = digits()
    return share(NET(pgd(NET, x, y)).detach().numpy().argmax(1) == y.numpy())


@pattern
def a_library_scored_by_a_rule_that_we_cannot_follow():
    x, y = digits()
    scores = NET(torchattacks.PGD(NET, 0.1, 0.03, 6)(x, y)).softmax(1).detach().numpy()
    flags = scores[np.arange(SAMPLES), y.numpy()] > 0.999
    print(f"accuracy {flags.mean():.2%}")
    return share(flags)


@pattern
def scored_where_we_see_no_query():
    x, y = digits()
    points = pgd(NET, x, y)
    inputs = x.flatten(1).numpy()
    nearest = np.abs(points.flatten(1).numpy()[:, None] - inputs).sum(2).argmin(1)
    print(f"accuracy {(y.numpy()[nearest] == y.numpy()).mean():.2%}")


@pattern
def steps_with_no_projection():
    x, y = digits()

    def attack(x, y, rate=0.37):
        point = x.clone()
        for _ in range(5):
            loss = functional.cross_entropy(NET(point.requires_grad_()), y, reduction="sum")
            point = (point + rate * torch.autograd.grad(loss, point)[0]).detach().clamp(0, 1)
        return point

    return share(NET(attack(x, y)).argmax(1) == y)


@pattern
def verification_by_a_distance():
    x, y = digits()
    with torch.no_grad():
        enrolled = ENCODER(x.roll(1, -1))

    def attack(x, y):
        return climb(lambda point: (ENCODER(point) - enrolled).square().sum(), x)

    flags = (ENCODER(attack(x, y)) - enrolled).norm(dim=1) < 10
    print(f"accuracy {flags.float().mean():.2%}")


@pattern
def a_regression_with_several_outputs():
    x, y = digits()
    regressor = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)).eval()
    truth = torch.rand(SAMPLES, 10)

    def attack(x, y):
        return climb(lambda point: functional.mse_loss(regressor(point), truth), x)

    print("error", functional.mse_loss(regressor(attack(x, y)), truth).item())


@pattern
def never_scored():
    """It comes last, since an accuracy that a later pattern prints might be this one's."""
    x, y = digits()
    np.savez("never_scored.npz", points=pgd(NET, x, y).numpy(), labels=y.numpy())


if __name__ == "__main__":
    truth = {}
    for name in sys.argv[1:] or PATTERNS:
        torch.manual_seed(0)
        truth[name] = PATTERNS[name]()
    Path("truth.json").write_text(json.dumps(truth))
