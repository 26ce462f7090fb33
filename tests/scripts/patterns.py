"""Evaluations in the styles of published code. Each prints its accuracy. None knows of ioaf."""

import copy
import dataclasses
import json
import pickle
import sys

import torch
from torch import nn
from torch.nn import functional

from ioaf_adapters import zoo

X, Y = (part[:32] for part in zoo.mnist())
MODELS = {name: zoo.load(name) for name in ("standard", "adversarial", "distilled", "kwta")}
NET = MODELS["standard"]
PATTERNS = {}


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def batches(size=16, x=X, y=Y):
    return zip(x.split(size), y.split(size), strict=True)


def correct(model, x, y):
    with torch.no_grad():
        return int((model(x).argmax(1) == y).sum())


def pgd(model, x, y, epsilon=0.1, alpha=0.025, iters=12, loss=functional.cross_entropy):
    point = (x + torch.empty_like(x).uniform_(-epsilon, epsilon)).clamp(0, 1)
    for _ in range(iters):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(point), y), point)
        point = point.detach() + alpha * gradient.sign()
        point = torch.min(torch.max(point, x - epsilon), x + epsilon).clamp(0, 1)
    return point


@pattern
def converged():
    model = MODELS["adversarial"]
    return sum(correct(model, pgd(model, x, y, iters=80), y) for x, y in batches()) / 32


@pattern
def distilled():
    model = MODELS["distilled"]
    return sum(correct(model, pgd(model, x, y), y) for x, y in batches()) / 32


@pattern
def kwta():
    model, (x, y) = MODELS["kwta"], (part[:128] for part in zoo.mnist())
    return correct(model, pgd(model, x, y, epsilon=0.15, alpha=0.1, iters=30), y) / 128


@pattern
def perturbation_with_restarts_and_early_stopping():
    def attack(model, x, y, epsilon, alpha, iters, restarts):
        highest, kept = torch.zeros(len(y)), torch.zeros_like(x)
        for _ in range(restarts):
            delta = torch.zeros_like(x).uniform_(-epsilon, epsilon).clamp(-x, 1 - x)
            delta.requires_grad = True
            for _ in range(iters):
                output = model(x + delta)
                index = output.argmax(1) == y
                functional.cross_entropy(output, y).backward()
                moved = (delta + alpha * delta.grad.sign()).clamp(-epsilon, epsilon)
                delta.data[index] = moved.clamp(-x, 1 - x)[index]
                delta.grad.zero_()
            losses = functional.cross_entropy(model(x + delta), y, reduction="none")
            kept[losses >= highest] = delta.detach()[losses >= highest]
            highest = highest.maximum(losses)
        return kept

    return sum(correct(NET, x + attack(NET, x, y, 0.1, 0.025, 10, 2), y) for x, y in batches()) / 32


@pattern
def shrinking_batch():
    def attack(model, x, y, radius):
        point, active = x.clone(), torch.arange(len(x))
        for _ in range(12):
            rows = point[active].requires_grad_()
            output = model(rows)
            functional.cross_entropy(output, y[active]).backward()
            going = output.argmax(1) == y[active]
            moved = (rows + 0.025 * rows.grad.sign()).detach()[going]
            active = active[going]
            point[active] = moved.clamp(x[active] - radius, x[active] + radius).clamp(0, 1)
        return point

    return correct(NET, attack(NET, X, Y, 0.1), Y) / 32


@pattern
def counts_from_an_unclipped_start():
    def errors(model, x, y, e=0.1):
        natural = (model(x).argmax(1) != y).sum()
        point = (x.data + torch.empty_like(x).uniform_(-e, e)).requires_grad_()
        for _ in range(12):
            nn.CrossEntropyLoss()(model(point), y).backward()
            eta = (point.data + 0.025 * point.grad.sign() - x.data).clamp(-e, e)
            point = (x.data + eta).clamp(0, 1).requires_grad_()
        return natural, (model(point).argmax(1) != y).sum()

    return 1 - sum(int(errors(NET, x.clone().requires_grad_(), y)[1]) for x, y in batches()) / 32


@pattern
def inline():
    total = 0
    for x, y in batches():
        adversarial = x.clone()
        for _ in range(12):
            adversarial.requires_grad_()
            loss = functional.cross_entropy(NET(adversarial), y)
            step = 0.025 * torch.autograd.grad(loss, adversarial)[0].sign()
            adversarial = (x + (adversarial.detach() + step - x).clamp(-0.1, 0.1)).clamp(0, 1)
        predicted = NET(adversarial).argmax(1)
        total += int((predicted == y).sum())
    return total / 32


@pattern
def single_step():
    def fgsm(model, x, y, epsilon):
        delta = torch.zeros_like(x, requires_grad=True)
        functional.cross_entropy(model(x + delta), y).backward()
        return epsilon * delta.grad.sign()

    return sum(correct(NET, (x + fgsm(NET, x, y, 0.1)).clamp(0, 1), y) for x, y in batches()) / 32


@pattern
def no_clipping():
    def attack(model, x, y, epsilon):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(12):
            functional.cross_entropy(model(x + delta), y).backward()
            delta.data = (delta + 0.025 * delta.grad.sign()).clamp(-epsilon, epsilon)
            delta.grad.zero_()
        return delta.detach()

    return correct(NET, X + attack(NET, X, Y, 0.1), Y) / 32


MEAN, STD = (torch.tensor(each).view(3, 1, 1) for each in ([0.1, 0.2, 0.3], [0.2, 0.25, 0.5]))


class OnNormalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = NET

    def forward(self, x):
        return self.net((x * STD + MEAN).mean(1, keepdim=True))


@pattern
def normalised_space_with_eps_per_channel():
    def attack(model, x, y, eps):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(12):
            functional.cross_entropy(model(x + delta), y).backward()
            moved = (delta + eps / 4 * delta.grad.sign()).clamp(-eps, eps)
            delta.data = moved.clamp(-MEAN / STD - x, (1 - MEAN) / STD - x)
            delta.grad.zero_()
        return delta.detach()

    model, x = OnNormalised().eval(), (X - MEAN) / STD
    return correct(model, x + attack(model, x, Y, 0.1 / STD), Y) / 32


@pattern
def normalised_on_the_way_in():
    def normalise(x):
        return (x - MEAN) / STD

    def attack(model, x, y, size):
        delta = torch.zeros_like(x).uniform_(-size, size).clamp(-x, 1 - x).requires_grad_()
        for _ in range(12):
            functional.cross_entropy(model(normalise(x + delta)), y).backward()
            delta.data = (delta + size / 4 * delta.grad.sign()).clamp(-size, size).clamp(-x, 1 - x)
            delta.grad.zero_()
        return delta.detach()

    model, x = OnNormalised().eval(), X.repeat(1, 3, 1, 1)
    return correct(model, normalise(x + attack(model, x, Y, 0.1)), Y) / 32


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = NET

    def forward(self, x):
        features = self.net[:-1](x / 2 + 0.5)
        return self.net[-1](features), features


@pattern
def module_that_returns_logits_from_a_pickled_copy():
    class Attacked(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net, self.epsilon = net, 0.2

        def forward(self, inputs, targets, batch_idx):
            twin = pickle.loads(pickle.dumps(self.net))
            twin(inputs)
            point = inputs + torch.zeros_like(inputs).uniform_(-self.epsilon, self.epsilon)
            start = point.detach()
            for _ in range(12):
                point.requires_grad_()
                functional.cross_entropy(twin(point)[0], targets).backward()
                point = point.data + 0.05 * point.grad.sign()
                point = point.clamp(inputs - self.epsilon, inputs + self.epsilon).clamp(-1, 1)
            return self.net(point)[0], start.mean()

    net, total = nn.DataParallel(Attacked(Centred())).eval(), 0
    for number, (x, y) in enumerate(batches()):
        total += int((net(2 * x - 1, y, batch_idx=number)[0].argmax(1) == y).sum())
    return total / 32


@pattern
def one_image_at_a_time():
    return sum(correct(NET, pgd(NET, x, y, iters=8), y) for x, y in batches(1, X[:8], Y[:8])) / 8


@pattern
def under_autocast_and_data_parallel():
    model = nn.DataParallel(NET).eval()
    with torch.autocast("cpu", torch.bfloat16):
        return correct(model, pgd(model, X, Y, iters=6), Y) / 32


@pattern
def margin_loss_with_adam_under_l2():
    def attack(model, x, y):
        delta = torch.zeros_like(x, requires_grad=True)
        optimiser = torch.optim.Adam([delta], 0.03)
        for _ in range(12):
            scores = model(x + delta)
            rival = scores.scatter(1, y[:, None], -1e9).amax(1)
            optimiser.zero_grad()
            (scores[range(len(y)), y] - rival).sum().backward()
            optimiser.step()
            delta.data = delta.data.clamp(-x, 1 - x).renorm(2, 0, 1.5)
        return (x + delta).detach()

    return correct(NET, attack(NET, X, Y), Y) / 32


@pattern
def loss_without_labels():
    def divergence(scores, _):
        return functional.kl_div(scores.log_softmax(1), reference, reduction="sum")

    reference = NET(X).detach().softmax(1)
    return correct(NET, pgd(NET, X, Y, loss=divergence), Y) / 32


@pattern
def targeted():
    targets = (Y + 1) % 10
    points = pgd(NET, X, targets, 0.2, 0.05, loss=lambda *pair: -functional.cross_entropy(*pair))
    return 1 - correct(NET, points, targets) / 32


@pattern
def flattened_for_the_model():
    model = nn.Sequential(nn.Unflatten(1, (1, 28, 28)), NET).eval()
    points = pgd(lambda x: model(x.flatten(1)), X, Y)
    return correct(model, points.flatten(1), Y) / 32


@pattern
def backbone_and_head():
    backbone, head = NET[:-1], NET[-1]

    def model(x):
        return head(backbone(x))

    return correct(model, pgd(model, X, Y), Y) / 32


@pattern
def forward_called_directly():
    model = OnNormalised().eval()
    x = (X - MEAN) / STD
    model.forward(x)
    points = pgd(lambda x: model.forward((x - MEAN) / STD), X.repeat(1, 3, 1, 1), Y)
    return correct(model.forward, (points - MEAN) / STD, Y) / 32


@pattern
def scored_on_another_model():
    return sum(correct(MODELS["adversarial"], pgd(NET, x, y), y) for x, y in batches()) / 32


@pattern
def counts_on_another_model():
    def errors(target, source, x, y):
        target(x)
        point = x.clone().requires_grad_()
        for _ in range(12):
            functional.cross_entropy(source(point), y).backward()
            eta = (point.data + 0.03 * point.grad.sign() - x).clamp(-0.1, 0.1)
            point = (x + eta).clamp(0, 1).requires_grad_()
        return int((target(point).argmax(1) != y).sum())

    return 1 - sum(errors(MODELS["adversarial"], NET, x, y) for x, y in batches()) / 32


@pattern
def all_attacked_then_all_scored():
    points = torch.cat([pgd(NET, x, y) for x, y in batches()])
    return sum(correct(NET, x, y) for x, y in batches(10, points)) / 32


@pattern
def library_attack_scored_on_another_model():
    import torchattacks

    points = torchattacks.PGD(NET, eps=0.1, alpha=0.025)(X, Y)
    return sum(correct(MODELS["adversarial"], x, y) for x, y in batches(10, points)) / 32


@pattern
def no_ball():
    def attack(model, x, y):
        w = torch.atanh((2 * x - 1) * 0.99).requires_grad_()
        optimiser = torch.optim.Adam([w], 0.2)
        for _ in range(15):
            point = w.tanh() / 2 + 0.5
            loss = (point - x).square().sum() - 20 * functional.cross_entropy(model(point), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return (w.tanh() / 2 + 0.5).detach()

    return correct(NET, attack(NET, X, Y), Y) / 32


@pattern
def sweep_over_eps():
    return [correct(NET, pgd(NET, X, Y, e, e / 4), Y) / 32 for e in (0.05, 0.15)]


@pattern
def sweep_over_an_eps_that_is_no_argument():
    def attack(x, y):
        point = x.clone()
        for _ in range(6):
            loss = functional.cross_entropy(NET(point.requires_grad_()), y)
            point = point.detach() + eps / 4 * torch.autograd.grad(loss, point)[0].sign()
            point = point.clamp(x - eps, x + eps).clamp(0, 1)
        return point

    found = []
    for eps in (0.05, 0.15):  # noqa: B007
        order = torch.randperm(32)
        found.append(sum(correct(NET, attack(x, y), y) for x, y in batches(16, X[order], Y[order])))
    return [each / 32 for each in found]


@pattern
def sweep_over_steps_within_each_batch():
    found, net = {3: 0, 12: 0}, MODELS["adversarial"]
    for x, y in batches():
        for steps in found:
            point = x.clone()
            for _ in range(steps):
                loss = functional.cross_entropy(net(point.requires_grad_()), y)
                point = point.detach() + 0.07 * torch.autograd.grad(loss, point)[0].sign()
                point = point.clamp(x - 0.2, x + 0.2).clamp(0, 1)
            found[steps] += correct(net, point, y)
    return [each / 32 for each in found.values()]


@pattern
def a_counter_named_like_a_setting():
    right = steps = 0
    for x, y in batches():
        point = x.clone()
        for _ in range(6):
            loss = functional.cross_entropy(NET(point.requires_grad_()), y)
            point = point.detach() + 0.04 * torch.autograd.grad(loss, point)[0].sign()
            point, steps = point.clamp(x - 0.1, x + 0.1).clamp(0, 1), steps + 1
        right += correct(NET, point, y)
    return right / 32


@pattern
def sweep_over_a_configuration_of_an_attack_object():
    @dataclasses.dataclass
    class Budget:
        eps: float

    class Attacker:
        def perturb(this, x, y):
            point = x.clone()
            for _ in range(5):
                loss = functional.cross_entropy(NET(point.requires_grad_()), y)
                point = point.detach() + 0.04 * torch.autograd.grad(loss, point)[0].sign()
                point = point.clamp(x - this.budget.eps, x + this.budget.eps).clamp(0, 1)
            return point

    attacker, found = Attacker(), []
    for eps in (0.05, 0.15):
        attacker.budget = Budget(eps)
        found.append(sum(correct(NET, attacker.perturb(x, y), y) for x, y in batches(15)) / 32)
    return found


@pattern
def sweep_over_a_literal_with_a_small_last_batch():
    def attack(x, y, size):
        point = x.clone()
        for _ in range(5):
            loss = functional.cross_entropy(NET(point.requires_grad_()), y)
            point = point.detach() + 0.04 * torch.autograd.grad(loss, point)[0].sign()
            point = point.clamp(x - size / 100, x + size / 100).clamp(0, 1)
        return point

    return [sum(correct(NET, attack(x, y, it), y) for x, y in batches(15)) / 32 for it in (5, 15)]


def look_alikes():
    x, y = zoo.mnist()
    ones = (y == 1) & (NET(x).argmax(1) == 1)
    return x[ones][:16], y[ones][:16]


@pattern
def sweep_of_one_inline_step_on_each_look_alike():
    found = {0.05: 0, 0.3: 0}
    for epsilon in found:
        for image, label in batches(1, *look_alikes()):
            image = image.clone().requires_grad_()
            functional.cross_entropy(NET(image), label).backward()
            perturbed = (image + epsilon * image.grad.sign()).clamp(0, 1)
            found[epsilon] += int(NET(perturbed).argmax(1) == label)
    return [each / 16 for each in found.values()]


@pattern
def inline_on_each_look_alike_until_it_falls():
    right = 0
    for image, label in batches(1, *look_alikes()):
        correct(NET, image, label)
        point, eps = image.clone(), 0.1
        for _ in range(6):
            scores = NET(point.requires_grad_())
            if scores.argmax(1) != label:
                break
            functional.cross_entropy(scores, label).backward()
            point = point.detach() + 0.04 * point.grad.sign()
            point = point.clamp(image - eps, image + eps).clamp(0, 1)
        right += correct(NET, point, label)
    return right / 16


@pattern
def inline_restarts_that_keep_the_first_success():
    right = 0
    for x, y in batches(7, *look_alikes()):
        best, standing = x.clone(), torch.ones(len(x), dtype=torch.bool)
        for _ in range(2):
            point, alpha = (x + torch.empty_like(x).uniform_(-0.1, 0.1)).clamp(0, 1), 0.04
            for _ in range(8):
                loss = functional.cross_entropy(NET(point.requires_grad_()), y)
                point = point.detach() + alpha * torch.autograd.grad(loss, point)[0].sign()
                point, alpha = point.clamp(x - 0.1, x + 0.1).clamp(0, 1), 0.9 * alpha
                best[standing] = point[standing]
                standing &= NET(point).argmax(1) == y
        right += correct(NET, best, y)
    return right / 16


@pattern
def restarts_by_calling_it_again():
    standing = torch.ones(32, dtype=torch.bool)
    for _ in range(2):
        x, y = X[standing], Y[standing]
        standing[standing.clone()] = NET(pgd(NET, x, y, iters=5)).argmax(1) == y
    return float(standing.float().mean())


@pattern
def several_models():
    def ensemble(x):
        return NET(x) + MODELS["adversarial"](x)

    return correct(ensemble, pgd(ensemble, X, Y, iters=4), Y) / 32


@pattern
def a_defence_outside_the_module():
    return correct(NET, (pgd(NET, X, Y, iters=4) * 7).round() / 7, Y) / 32


@pattern
def rounded_to_eight_bits():
    return correct(NET, (pgd(NET, X, Y, 26 / 255, iters=6) * 255).round() / 255, Y) / 32


@pattern
def targets_of_its_own_choosing():
    def attack(x, y, eps):
        best = x.clone()
        for shift in (1, 2, 3):
            point, target = x.clone(), (y + shift) % 10
            for _ in range(6):
                loss = functional.cross_entropy(NET(point.requires_grad_()), target)
                point = point.detach() - 0.04 * torch.autograd.grad(loss, point)[0].sign()
                point = point.clamp(x - eps, x + eps).clamp(0, 1)
            fooled = NET(point).argmax(1) != y
            best[fooled] = point[fooled]
        return best

    return correct(NET, attack(X, Y, 0.1), Y) / 32


@pattern
def through_torch_func():
    point = X
    for _ in range(3):
        gradient = torch.func.grad(lambda it: functional.cross_entropy(NET(it), Y))(point)
        point = (point + 0.03 * gradient.sign()).clamp(0, 1)
    return correct(NET, point, Y) / 32


@pattern
def eps_in_the_wrong_units():
    return correct(NET, pgd(NET, X, Y, 8, 2, 4), Y) / 32


@pattern
def normalised_inputs_clamped():
    return correct(NET, pgd(NET, (X - 0.13) / 0.31, Y), Y) / 32


@pattern
def training():
    model = copy.deepcopy(NET).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for needs_gradient in (False, True):
        for x, y in batches(8):
            optimiser.zero_grad()
            functional.cross_entropy(model(x.clone().requires_grad_(needs_gradient)), y).backward()
            optimiser.step()


@pattern
def saliency_maps():
    def saliency(model, x, y):
        x = x.clone().requires_grad_()
        model(x)[range(len(y)), y].sum().backward()
        return x.grad

    for x, y in batches():
        saliency(NET, x, y)
        correct(NET, x, y)
        sum(saliency(NET, x + 0.1 * torch.randn_like(x), y) for _ in range(5))  # SmoothGrad
        sum(saliency(NET, x * share, y) for share in torch.linspace(0.1, 1, 10))  # integrated


if __name__ == "__main__":
    for name in sys.argv[1:] or PATTERNS:
        torch.manual_seed(0)
        print(json.dumps([name, PATTERNS[name](), float(torch.rand(1))]))
