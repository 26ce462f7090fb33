"""Defences with no layer of their own, each as a plain function around a network.

A line that ends in `# obstacle` is the one to be named.
"""

import io
import warnings

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

DEFENCES = {}


def defence(function):
    DEFENCES[function.__name__] = function
    return function


@defence
def under_no_grad(network, x):
    with torch.no_grad():  # obstacle
        x = functional.avg_pool2d(x, 3, 1, 1) / 2 + x / 2
    return network(x)


@defence
def under_inference_mode(network, x):
    with torch.inference_mode():
        x = x.clamp(0.02, 0.98)  # obstacle
    return network(x.clone())


@defence
def detached(network, x):
    assert (x.detach() > -1).all()
    features = network[:4](x).detach()  # obstacle
    return network[4:](features)


@defence
def through_data(network, x):
    return network(x.data * 0.9)  # obstacle


@defence
def rounded(network, x):
    return network(torch.round(x * 15) / 15)  # obstacle


@defence
def rounded_in_place(network, x):
    x = x.clone()
    x.mul_(15).add_(0.5).floor_().div_(15)  # obstacle
    return network(x)


@defence
def by_remainder(network, x):
    return network(x - x % 0.05)  # obstacle


@defence
def low_bits_cleared(network, x):
    levels = (x * 255).to(torch.uint8)  # obstacle
    return network(((levels >> 3) << 3).float() / 255)


@defence
def by_palette(network, x):
    palette = torch.linspace(0, 1, 12, device=x.device)
    return network(palette[(x[..., None] - palette).abs().argmin(-1)])  # obstacle


@defence
def by_table(network, x):
    table = torch.linspace(0, 1, 32, device=x.device) ** 0.9
    return network(table[(x * 31).long()])  # obstacle


@defence
def thermometer(network, x):
    levels = torch.linspace(0.03, 0.97, 16, device=x.device).view(1, -1, 1, 1)
    return network((x > levels).float().mean(1, keepdim=True))  # obstacle


@defence
def by_equal_levels(network, x):
    levels = (x * 15).long()  # obstacle
    return network(sum((levels == each) * each / 15 for each in range(16)))


@defence
def by_signs(network, x):
    steps = [torch.sign(x - level) for level in np.linspace(0.05, 0.95, 10)]  # obstacle
    return network((sum(steps) / 10 + 1) / 2)


@defence
def by_masks(network, x):
    output = torch.zeros_like(x)
    for level in np.linspace(0.1, 1, 10):
        output[x >= level - 0.05] = level  # obstacle
    return network(output)


@defence
def low_pass(network, x):
    spectrum = torch.fft.fft2(x.detach())  # obstacle
    spectrum[..., 13:16, :] = 0
    return network(torch.fft.ifft2(spectrum).real)


@defence
def through_numpy(network, x):
    pixels = x.permute(0, 2, 3, 1).cpu().numpy()  # obstacle
    pixels = np.round(pixels * 20) / 20
    return network(torch.tensor(pixels).permute(0, 3, 1, 2).to(x))


@defence
def features_through_numpy(network, x):
    features = np.round(network[:6](x).cpu().numpy(), 1)  # obstacle
    return network[6:](torch.from_numpy(features).to(x))


@defence
def each_through_pil(network, x):
    output = x.clone()
    for row, image in enumerate(x):
        file = io.BytesIO()
        pixels = (image[0].cpu().numpy() * 255).astype(np.uint8)  # obstacle
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        output[row, 0] = torch.from_numpy(np.array(Image.open(file))) / 255
    return network(output)


@defence
def one_at_a_time(network, x):
    scores = []
    for image in x:
        pixels = np.array(image.tolist(), np.float32).round(2)  # obstacle
        scores.append(network(torch.from_numpy(pixels)[None].to(x)))
    return torch.cat(scores)


@defence
def inner_descent(network, x):
    z = x.detach().clone()  # obstacle
    for _ in range(3):
        with torch.enable_grad():
            z.requires_grad_()
            loss = (z - x.detach()).square().sum() + 0.1 * z.diff().square().sum()
            (gradient,) = torch.autograd.grad(loss, z)
        z = (z - 0.3 * gradient).detach()
    return network(z)


@defence
def inner_optimiser(network, x):
    z = torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.SGD([z], 0.45)
    for _ in range(3):
        with torch.enable_grad():
            optimiser.zero_grad()
            (z - x.detach()).square().sum().backward()  # obstacle
        optimiser.step()
    return network(z)


@defence
def before_torchscript(network, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(torch.nn.Softplus(50))
    return network(scripted(x.detach()))  # obstacle


@defence
def gradient_hook(network, x):
    if (x := x.clone()).requires_grad:
        x.register_hook(torch.neg)  # obstacle
    return network(x)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod  # obstacle
    def backward(context, gradient):
        return -gradient


@defence
def wrong_backward(network, x):
    return network(_Reversed.apply(x))


@defence
def hard_label(network, x):
    return functional.one_hot(network(x).argmax(1), 10).float()  # obstacle


@defence
def tiled_vote(network, x):
    copies = x.repeat(3, 1, 1, 1)
    labels = network(copies + 0.02 * torch.randn_like(copies)).max(1)[1]  # obstacle
    return functional.one_hot(labels.view(3, -1), 10).sum(0).float()


@defence
def interleaved_vote(network, x):
    copies = x.repeat_interleave(3, 0)
    scores = network(copies + 0.02 * torch.randn_like(copies)).view(len(x), 3, 10)
    return functional.one_hot(scores.argmax(2).mode(1).values, 10).float()  # obstacle


@defence
def counted_in_numpy(network, x):
    counts = []
    for image in x:
        copies = image + 0.02 * torch.randn(3, *image.shape, device=x.device)
        labels = network(copies).cpu().numpy().argmax(1)  # obstacle
        counts.append(np.bincount(labels, minlength=10))
    return torch.tensor(np.array(counts)).to(x)
