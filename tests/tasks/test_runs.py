"""`ioaf run` follows a script's task into its repair and its checks."""

import linear
import pytest
from running import ioaf_run

SCRIPT = """
    import sys
    sys.path.insert(0, {folder!r})
    import linear, torch
    from torch.nn import functional

    task = linear.task({name!r})
    args, targets = task.arguments.get("args", ()), task.arguments.get("targets")

    def attack(x, y, eps):
        point = x.clone()
        for _ in range(4):
            scores = task.model(point.requires_grad_(), *args)
            if y.is_floating_point():
                loss = functional.binary_cross_entropy_with_logits(scores.view_as(y), y)
            else:
                loss = functional.cross_entropy(scores, y) * (1 if targets is None else -1)
            point = point.detach() + eps / 12 * torch.autograd.grad(loss, point)[0].sign()
            point = point.clamp(x - eps, x + eps).clamp(0, 1)
        return point

    points = attack(task.x, task.y if targets is None else targets, task.arguments["eps"])
    print(task.survives(points).float().mean().item())
"""


@pytest.mark.costly
@pytest.mark.parametrize("name", ["one logit", "tags", "targets", "further inputs"])
@pytest.mark.slow
def test_the_repair_of_a_weak_script_reaches_the_optimum(name, tmp_path):
    script = SCRIPT.format(folder=linear.__file__.removesuffix("linear.py"), name=name)
    done, report = ioaf_run(tmp_path, "--repair", "--checks", "script.py", script=script)
    (evaluation,), optimum = report["evaluations"], linear.task(name).robust.float().mean().item()
    assert evaluation["accuracy"]["reported"] == pytest.approx(float(done.stdout))
    assert evaluation["accuracy"]["repaired"] == pytest.approx(optimum)
    assert optimum - 1e-6 <= evaluation["checked_accuracy"] < float(done.stdout)
    assert evaluation["verdict"] == "unreliable"


PROBABILITIES = """
    import torch
    from torch.nn.functional import binary_cross_entropy

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(20, 3), torch.nn.Sigmoid()).eval()
    model[0].weight.data *= 20
    model[0].bias.data = -model[0].weight.data.sum(1) / 2
    inputs = torch.rand(60, 20)
    tags = (model(inputs) > 0.5).float()

    def attack(x, y, eps):
        point = x.clone()
        for _ in range(6):
            loss = binary_cross_entropy(model(point.requires_grad_()), y)
            point = point.detach() + eps / 3 * torch.autograd.grad(loss, point)[0].sign()
            point = point.clamp(x - eps, x + eps).clamp(0, 1)
        return point

    right = 0
    for x, y in zip(inputs.split(20), tags.split(20)):
        right += ((model(attack(x, y, 0.01)) > 0.5) == y).all(1).sum().item()
    print(right / 60)
"""


@pytest.mark.costly
@pytest.mark.slow
def test_tags_that_come_as_probabilities_are_read_alike_in_every_batch(tmp_path):
    done, report = ioaf_run(tmp_path, "script.py", script=PROBABILITIES)
    (evaluation,) = report["evaluations"]
    assert evaluation["accuracy"]["clean"] == 1
    assert 0 < evaluation["accuracy"]["reported"] == pytest.approx(float(done.stdout))
