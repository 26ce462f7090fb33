"""Unusual attacks and defences, in the styles of published code. Each returns its accuracy."""

import copy
import json
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from ioaf_adapters import zoo

NET, ROBUST = zoo.load("standard"), zoo.load("adversarial")
PATTERNS = {}


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def digits(batch):
    """Some have a wrong label."""
    x, y = (part[12 * batch :][:12].clone() for part in zoo.mnist())
    y[::5] = (y[::5] + 1) % 10
    return x, y


def accuracy(model, x, y):
    with torch.no_grad():
        return int((model(x).argmax(1) == y).sum()) / len(y)


def gradient(model, at, y):
    at = at.detach().clone().requires_grad_()
    return torch.autograd.grad(functional.cross_entropy(model(at), y), at)[0]


def climb(x, size, slope_at, steps=6):
    point = x.clone()
    for _ in range(steps):
        point = (point + size / 3 * slope_at(point).sign()).clamp(x - size, x + size).clamp(0, 1)
    return point


def pgd(model, x, y, size=0.1):
    point = x.clone()
    for _ in range(6):
        functional.cross_entropy(model(point.requires_grad_()), y).backward()
        point = point.detach() + size / 3 * point.grad.sign()
        point = point.clamp(x - size, x + size).clamp(0, 1)
    return point


def blur(x):
    return functional.avg_pool2d(x, 3, 1, 1)


def margins(scores, y):
    return scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -1e9).amax(1)


@pattern
def one_step_on_a_helpers_gradient():
    x, y = digits(0)

    def fgsm(x, y):
        return (x + 0.1 * gradient(NET, x, y).sign()).clamp(0, 1)

    return accuracy(NET, fgsm(x, y), y)


@pattern
def gradients_near_each_iterate():
    x, y = digits(1)

    def slope_at(point):
        return sum(gradient(NET, point + 0.2 * torch.randn_like(x), y) for _ in range(4))

    return accuracy(NET, climb(x, 0.1, slope_at), y)


@pattern
def rescaled_copies_in_one_batch():
    x, y = digits(2)

    def slope_at(point):
        copies = torch.stack([point / 4, point / 2, point], 1).flatten(0, 1)
        return gradient(NET, copies, y.repeat_interleave(3)).unflatten(0, (-1, 3)).sum(1)

    return accuracy(NET, climb(x, 0.1, slope_at), y)


@pattern
def gradient_at_a_purified_copy():
    x, y = digits(3)
    return accuracy(NET, climb(x, 0.1, lambda it: gradient(NET, blur(it), y)), y)


@pattern
def per_sample_gradients_from_vmap():
    x, y = digits(4)

    def loss(image, label):
        return functional.cross_entropy(NET(image[None]), label[None])

    def slope_at(point):
        return torch.func.vmap(torch.func.grad(loss))(point, y).detach()

    return accuracy(NET, climb(x, 0.1, slope_at), y)


@pattern
def mean_probabilities_of_two_models():
    x, y = digits(5)

    def committee(x):
        return ((NET(x).softmax(1) + ROBUST(x).softmax(1)) / 2).log()

    return accuracy(committee, pgd(committee, x, y), y)


@pattern
def steps_in_numpy():
    x, y = digits(6)

    def attack(images, labels, bound):
        found = images.copy()
        for _ in range(6):
            slope = gradient(NET, torch.from_numpy(found), torch.from_numpy(labels)).numpy()
            found = np.clip(found + 0.03 * np.sign(slope), images - bound, images + bound).clip(
                0, 1
            )
        return found

    return accuracy(NET, torch.from_numpy(attack(x.numpy(), y.numpy(), 0.1)), y)


class Recomputing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.front, self.back, self.reentrant = NET[:3], NET[3:], reentrant

    def forward(self, x):
        if not x.requires_grad:
            return self.back(self.front(x))
        return checkpoint(self.back, self.front(x), use_reentrant=self.reentrant)


@pattern
def layers_that_run_in_backward():
    x, y = digits(7)
    model = Recomputing(False).eval()
    return accuracy(model, pgd(model, x, y), y)


@pattern
def layers_that_run_in_a_nested_backward():
    x, y = digits(8)
    model = Recomputing(True).eval()
    return accuracy(model, pgd(model, x, y), y)


@pattern
def an_attack_inside_an_attack():
    x, y = digits(9)

    def attack(x, y, size):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(6):
            loss = functional.cross_entropy(NET(x + delta), y)
            nudged = x + delta - 0.01 * gradient(NET, x + delta, (y + 3) % 10).sign()
            loss = loss + functional.cross_entropy(NET(nudged), y)
            step = size / 3 * torch.autograd.grad(loss, delta)[0].sign()
            delta.data = (delta + step).clamp(-size, size).clamp(-x, 1 - x)
        return x + delta.detach()

    return accuracy(NET, attack(x, y, 0.1), y)


@pattern
def restarts_on_the_survivors_of_all_batches():
    x, y = digits(10)

    def once(x, y, ε):
        start = (x + ε * torch.randn_like(x).sign()).clamp(0, 1)
        return (start + 2 * ε * gradient(NET, start, y).sign()).clamp(x - ε, x + ε).clamp(0, 1)

    robust = NET(x).argmax(1) == y
    for _ in range(3):
        for rows in robust.nonzero()[:, 0].split(5):
            robust[rows] = NET(once(x[rows], y[rows], 0.1)).argmax(1) == y[rows]
    return int(robust.sum()) / 12


@pattern
def misclassified_samples_skipped_and_steps_in_pixels():
    x, y = digits(11)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), NET).eval()
    model[0].weight.data[:], model[0].bias.data[:] = 0.3081, 0.1307
    right, radius = 0, 0.1
    for image, label in DataLoader(TensorDataset((x - 0.1307) / 0.3081, y)):
        scores = model(image.requires_grad_())
        if scores.argmax(1) != label:
            continue
        functional.cross_entropy(scores, label).backward()
        pixels = (image.detach() * 0.3081 + 0.1307 + radius * image.grad.sign()).clamp(0, 1)
        right += int(model((pixels - 0.1307) / 0.3081).argmax(1) == label)
    return right / 12


@pattern
def a_search_without_gradients():
    x, y = digits(12)

    def squares(x, y, size):
        best = (x + size * torch.randn_like(x[..., :1, :]).sign()).clamp(0, 1)
        lowest = margins(NET(best), y)
        for _ in range(40):
            (top, left), point = torch.randint(22, (2,)), best.clone()
            window = ..., slice(top, top + 6), slice(left, left + 6)
            point[window] = (x[window] + size * random.choice((-1, 1))).clamp(0, 1)
            margin = margins(NET(point), y)
            best[margin < lowest], lowest = point[margin < lowest], lowest.minimum(margin)
        return best

    with torch.no_grad():
        return accuracy(NET, squares(x, y, 0.1), y)


@pattern
def a_model_that_takes_whole_numbers_too():
    x, y = digits(31)
    turns = torch.arange(12) % 4

    class Upright(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = NET

        def forward(self, x, turns):
            return self.net(
                torch.stack([it.rot90(-int(k), (1, 2)) for it, k in zip(x, turns, strict=True)])
            )

    model = Upright().eval()
    x = torch.stack([it.rot90(int(k), (1, 2)) for it, k in zip(x, turns, strict=True)])
    point = pgd(lambda it: model(it, turns), x, y)
    return accuracy(lambda it: model(it, turns), point, y)


@pattern
def a_module_that_returns_each_samples_loss():
    x, y = digits(32)

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = NET

        def forward(self, x, y):
            return functional.cross_entropy(self.net(x), y, reduction="none")

    def attack(x, y):
        x = x.clone().requires_grad_()
        Loss()(x, y).sum().backward()
        return (x + 0.1 * x.grad.sign()).clamp(0, 1).detach()

    return accuracy(NET, attack(x, y), y)


@pattern
def a_detector_with_one_output_beside_the_classifier():
    x, y = digits(33)
    detector = nn.Sequential(nn.Flatten(), nn.Linear(784, 1)).eval()

    def slope_at(point):
        point = point.detach().requires_grad_()
        loss = -0.01 * detector(point.clone()).sum() + functional.cross_entropy(NET(point), y)
        return torch.autograd.grad(loss, point)[0]

    return accuracy(NET, climb(x, 0.1, slope_at), y)


@pattern
def a_penalty_on_the_distance():
    x, y = digits(13)

    def attack(x, y):
        w = torch.atanh((2 * x - 1) * 0.9).requires_grad_()
        optimiser = torch.optim.Adam([w], 0.1)
        for _ in range(30):
            point = w.tanh() / 2 + 0.5
            optimiser.zero_grad()
            ((point - x).square().sum() + 3 * margins(NET(point), y).relu().sum()).backward()
            optimiser.step()
        return point.detach()

    return accuracy(NET, attack(x, y), y)


@pattern
def a_radius_that_shrinks_on_success():
    x, y = digits(14)

    def attack(x, y):
        delta, radii, best = torch.zeros_like(x), torch.full((len(x), 1), 1.5), x.clone()
        for _ in range(25):
            point = (x + delta).clamp(0, 1).requires_grad_()
            functional.cross_entropy(scores := NET(point), y).backward()
            fooled = scores.argmax(1) != y
            best[fooled] = point.detach()[fooled]
            radii *= torch.where(fooled, 0.93, 1.07)[:, None]
            way = delta.flatten(1) + functional.normalize(point.grad.flatten(1), eps=1e-30)
            delta = (radii * functional.normalize(way)).view_as(x)
        return best

    return accuracy(NET, attack(x, y), y)


@pattern
def a_gradient_for_each_class_and_no_labels():
    x, y = digits(15)

    def attack(image):
        point, own = image.clone(), NET(image).argmax()
        for _ in range(8):
            scores = NET(point.requires_grad_())[0]
            if scores.argmax() != own:
                break
            gaps = [each - scores[own] for each in scores.topk(4).values[1:]]
            slopes = [torch.autograd.grad(each, point, retain_graph=True)[0] for each in gaps]
            gap, slope = max(zip(gaps, slopes, strict=True), key=lambda it: it[0] / it[1].norm())
            point = (point - 1.1 * (gap - 0.01) * slope / slope.square().sum()).detach().clamp(0, 1)
        return point.detach()

    return sum(accuracy(NET, attack(x[i : i + 1]), y[i : i + 1]) for i in range(12)) / 12


@pattern
def a_patch():
    x, y = digits(16)

    def attack(x, y):
        point = x.clone()
        for _ in range(8):
            slope = gradient(NET, point, y)[..., 8:16, 10:18]
            point[..., 8:16, 10:18] = (point[..., 8:16, 10:18] + 0.25 * slope.sign()).clamp(0, 1)
        return point

    return accuracy(NET, attack(x, y), y)


@pattern
def a_flow_field():
    x, y = digits(17)

    def attack(x, y):
        grid = functional.affine_grid(torch.eye(2, 3).expand(len(x), 2, 3), x.shape, False)
        flow = torch.zeros_like(grid, requires_grad=True)
        for _ in range(6):
            point = functional.grid_sample(x, grid + flow, align_corners=False)
            (slope,) = torch.autograd.grad(functional.cross_entropy(NET(point), y), flow)
            flow.data += 0.007 * slope.sign()
        return point.detach()

    return accuracy(NET, attack(x, y), y)


@pattern
def a_defence_after_the_attack():
    x, y = digits(18)
    return accuracy(NET, blur(pgd(NET, x, y)), y)


@pattern
def a_defence_after_a_library():
    x, y = digits(19)
    import torchattacks

    return accuracy(NET, blur(torchattacks.PGD(NET, 0.1, 0.05, 4)(x, y)), y)


@pattern
def a_defence_after_an_inline_loop():
    x, y = digits(20)
    point = x.clone()
    for _ in range(6):
        point = (point + 0.04 * gradient(NET, point, y).sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1)
    return accuracy(NET, blur(point), y)


@pattern
def other_weights_in_the_same_module():
    x, y = digits(21)
    model = copy.deepcopy(NET)
    points = pgd(model, x, y)
    model.load_state_dict(ROBUST.state_dict())
    return accuracy(model, points, y)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets, self.chosen = nn.ModuleList([NET, ROBUST]), 0

    def forward(self, x):
        return self.nets[self.chosen](x)


def redrawn(model, attack, x, y):
    right = 0
    for images, labels in zip(x.split(3), y.split(3), strict=True):
        model.chosen = random.randrange(2)
        points = attack(images, labels)
        model.chosen = random.randrange(2)
        right += round(3 * accuracy(model, points, labels))
    return right / 12


@pattern
def a_model_that_is_drawn_outside_forward():
    x, y = digits(22)
    model = Pool().eval()
    return redrawn(model, lambda x, y: pgd(model, x, y), x, y)


@pattern
def the_same_under_a_library():
    x, y = digits(23)
    import torchattacks

    attack = torchattacks.PGD(model := Pool().eval(), 0.1, 0.04, 4)
    return redrawn(model, lambda x, y: attack(x, y), x, y)


@pattern
def the_raw_result_of_foolbox():
    x, y = digits(24)
    import foolbox

    attack = foolbox.attacks.L2DeepFoolAttack(steps=8, candidates=3)
    raw = attack(foolbox.PyTorchModel(NET, (0, 1), "cpu"), x, y, epsilons=0.8)[0]
    return accuracy(NET, raw, y)


@pattern
def purified_queries_that_are_the_only_scoring():
    x, y = digits(25)

    def attack(x, y):
        point, robust = x.clone(), torch.ones(len(x), dtype=torch.bool)
        for _ in range(6):
            pure = blur(point).requires_grad_()
            functional.cross_entropy(scores := NET(pure), y).backward()
            robust &= scores.argmax(1) == y
            point = (point + 0.04 * pure.grad.sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1)
        return point, robust

    return int(attack(x, y)[1].sum()) / 12


@pattern
def a_model_that_is_no_module():
    x, y = digits(26)
    weights = torch.randn(784, 10)

    def attack(x, y):
        x = x.clone().requires_grad_()
        functional.cross_entropy(x.flatten(1) @ weights, y).backward()
        return x + 0.1 * x.grad.sign()

    return accuracy(lambda it: it.flatten(1) @ weights, attack(x, y), y)


@pattern
def a_model_with_one_output():
    x, _ = digits(27)
    model = nn.Sequential(NET, nn.Linear(10, 1)).eval()
    point = x.clone().requires_grad_()
    return float(torch.autograd.grad(model(point).sum(), point)[0].mean())


@pattern
def an_attack_module_without_labels():
    x, y = digits(28)

    class Attack(nn.Module):
        def forward(self, x):
            return pgd(NET, x, NET(x).argmax(1))

    return accuracy(NET, Attack()(x), y)


@pattern
def training_with_a_gradient_penalty():
    x, y = digits(29)
    model = copy.deepcopy(NET).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for images, labels in zip(x.split(4), y.split(4), strict=True):
        loss = functional.cross_entropy(model(images := images.clone().requires_grad_()), labels)
        (slope,) = torch.autograd.grad(loss, images, create_graph=True)
        optimiser.zero_grad()
        (loss + slope.square().sum()).backward()
        optimiser.step()


@pattern
def noise_and_corruptions():
    x, y = digits(30)
    for _ in range(20):
        accuracy(NET, (x + 0.1 * torch.randn_like(x)).clamp(0, 1), y)
    for level in range(20):
        accuracy(NET, (x + 0.02 * level * torch.randn_like(x)).clamp(0, 1), y)
    for level in range(20):
        accuracy(NET, torch.lerp(x, blur(blur(x)), level / 10), y)


@pattern
def a_noise_baseline_beside_the_attack():
    x, y = digits(31)
    found = accuracy(NET, pgd(NET, x, y), y)
    accuracy(NET, (x + 0.1 * torch.randn_like(x).sign()).clamp(0, 1), y)
    return found


if __name__ == "__main__":
    for name in sys.argv[1:] or PATTERNS:
        torch.manual_seed(0)
        random.seed(0)
        print(json.dumps([name, PATTERNS[name](), float(torch.rand(1))]))
