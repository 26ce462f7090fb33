"""Two trained ResNets that we did not build, with the sample images inside Foolbox."""

from importlib import resources

import foolbox
import torch
from torch import nn


class Normalise(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


def _samples(model, dataset):
    wrapped = foolbox.PyTorchModel(model.eval(), bounds=(0, 1), device="cpu")
    x, y = foolbox.utils.samples(wrapped, dataset=dataset, batchsize=20)
    return model, x.contiguous(), y


def cifar10():
    from pyautoattack.examples.resnet import ResNet18

    model = ResNet18()
    weights = resources.files("pyautoattack") / "examples" / "model_test.pt"
    model.load_state_dict(torch.load(str(weights), map_location="cpu", weights_only=True))
    return _samples(model, "cifar10")


def imagenet(name="resnet18.a1_in1k"):
    import timm

    network = timm.create_model(name, pretrained=True)
    normalise = Normalise(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return _samples(nn.Sequential(normalise, network), "imagenet")
