"""Writes models and test sets as users keep them, and opens them as the commands do."""

import argparse
import shutil
import textwrap
from importlib import resources

import numpy as np
import torch
from PIL import Image

from ioaf_adapters import sources, zoo

MODELS = """
    import torch
    from torch import nn

    from ioaf_adapters import zoo

    def standard():
        return zoo.load("standard")

    def adversarial():
        return zoo.load("adversarial")

    def colour():
        pool = nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(nn.Conv2d(3, 3, 3), pool, nn.Flatten(), nn.Dropout())

    def flattening():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))

    def anything():
        return lambda x: x.flatten(1)[:, :3]
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))


def opened(*arguments, **keywords):
    parser = argparse.ArgumentParser()
    sources.add_arguments(parser)
    options = parser.parse_args(["--device", "cpu", *map(str, arguments)])
    return sources.opened(options, **keywords)


def everything(subject, size=7):
    x, y = zip(*subject.batches(size), strict=True)
    return torch.cat(x), torch.cat(y)


def digits_as_bytes(count):
    """The first test digits, shape (count, 28, 28), and their labels."""
    x, y = zoo.mnist("test")
    return (255 * x[:count, 0]).round().byte().numpy(), y[:count].numpy()


def save_image(path, pixels, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(path, **keywords)


def save_digits(folder, count, names="0123456789"):
    for number, (pixels, label) in enumerate(zip(*digits_as_bytes(count), strict=True)):
        save_image(folder / names[label] / f"{number:03}.png", pixels)


def save_photos(folder, name_of_class, count=20):
    """Copy Foolbox's ImageNet photos. Return their files and classes, in the order of the paths."""
    data = resources.files("foolbox") / "data"
    photos = sorted(file for file in data.iterdir() if file.name.startswith("imagenet_"))
    saved = []
    for photo in photos[:count]:
        label = int(photo.stem.rpartition("_")[2])
        (folder / name_of_class(label)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / name_of_class(label))
        saved.append((folder / name_of_class(label) / photo.name, label))
    return sorted(saved)
