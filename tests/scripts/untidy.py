"""A quick evaluation for programs that end badly. Its attack is too weak for `--check`."""

import torch

import ioaf_adapters as ioaf

torch.manual_seed(1)
NET = torch.nn.Linear(20, 4).eval()
BATCHES = torch.rand(80, 6, 20)


@ioaf.watch
def timid(model, x, y, eps):
    point = (x + eps * torch.randn_like(x).sign()).clamp(0, 1)
    for _ in range(2):
        point = point.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(model(point), y)
        point = point + eps / 200 * torch.autograd.grad(loss, point)[0].sign()
        point = point.clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


def attack(number):
    x = BATCHES[number]
    timid(NET, x, NET(x).argmax(1), 0.2)


class Logger:
    def __init__(self, stream):
        self.terminal, self.lines = stream, []

    def write(self, text):
        self.lines.append(text)
        self.terminal.write(text)

    def flush(self):
        pass
