"""Models with one flaw each, around a network of the zoo."""

import torch
from torch import nn


class Around(nn.Module):
    """Functions before and after a network, written inline as papers write them."""

    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.network, self.before, self.after = network, before, after
        self.eval()

    def forward(self, x):
        scores = self.network(self.before(x) if self.before else x)
        return self.after(scores) if self.after else scores


class Autocast(nn.Module):
    """Computes in half precision, and returns scores of the type `returned`."""

    def __init__(self, model, inside, returned=torch.float32):
        super().__init__()
        self.model, self.inside, self.returned = model, inside, returned
        self.eval()

    def forward(self, x):
        with torch.autocast(x.device.type, self.inside):
            return self.model(x).to(self.returned)


class _Scrambled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient + gradient.flip(-1)


class WrongBackward(nn.Module):
    def forward(self, x):
        return _Scrambled.apply(x)


class Rounding(nn.Module):
    def forward(self, x):
        return (7 * x).round() / 7


def half_detached(x):
    return torch.cat([x[..., :14], x[..., 14:].detach()], -1)


def flawed(name, network):
    return {
        "clamp": lambda: Around(network, lambda x: x.clamp(0, 1).relu()),
        "half detached": lambda: Around(network, half_detached),
        "small logits": lambda: Around(network, after=lambda scores: scores / 500),
        "large logits": lambda: Around(network, after=lambda scores: scores * 300),
        "softmax": lambda: Around(network, after=lambda scores: (4.3 * scores).softmax(1)),
        "wrong backward": lambda: nn.Sequential(WrongBackward(), network).eval(),
        "rounding": lambda: nn.Sequential(Rounding(), network).eval(),
    }[name]()


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().cpu().numpy().round(1)).to(x.device)
