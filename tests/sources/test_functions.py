"""A model or data that a function returns."""

import numpy as np
import pytest
import torch
from subjects import digits_as_bytes, everything, opened, write

from ioaf_adapters.sources import SourceError, function_named

DATA = """
    import torch
    from PIL import Image
    from subjects import digits_as_bytes
    from torch.utils.data import *

    raw, labels = digits_as_bytes(20)
    x = torch.from_numpy(raw)[:, None].float() / 255
    dataset = TensorDataset(x, torch.from_numpy(labels))

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(zip(x, labels))

    def padded(items):
        inputs, y = default_collate(items)
        return {"image": torch.nn.functional.pad(inputs, (0, 0, 0, 1)), "label": y}

    tensors = lambda: (x, labels.tolist())
    arrays = lambda: {"images": raw, "labels": labels}
    pictures = lambda: [(Image.fromarray(image), y) for image, y in zip(raw, labels)]
    shuffled = lambda: DataLoader(dataset, batch_size=3, shuffle=True, drop_last=True)
    sharded = lambda: DataLoader(dataset, sampler=DistributedSampler(dataset, 2, 0))
    streamed = lambda: DataLoader(Stream(), batch_size=3)
    part = lambda: DataLoader(dataset, sampler=SubsetRandomSampler([7, 2, 4]))
    cut = TensorDataset(x[:, :, :27], dataset.tensors[1])
    collated = lambda: DataLoader(cut, collate_fn=padded)
"""


@pytest.mark.parametrize(
    "name",
    ["tensors", "arrays", "dataset", "pictures", "shuffled", "sharded", "streamed", "Stream"],
)
def test_each_kind_of_data_gives_all_samples_in_order(project, name):
    write(project / "data.py", DATA)
    x, y = digits_as_bytes(20)
    inputs, labels = everything(opened("models.py:standard", f"data.py:{name}"))
    assert torch.equal(inputs, torch.from_numpy(x)[:, None].float() / 255)
    assert labels.tolist() == y.tolist()


def test_a_loader_keeps_its_subset_and_its_collate_function(project):
    write(project / "data.py", DATA)
    _, y = digits_as_bytes(20)
    assert everything(opened("models:standard", "data:part"))[1].tolist() == y[[2, 4, 7]].tolist()
    assert everything(opened("models:standard", "data:collated"))[0].shape == (20, 1, 28, 28)


def test_random_data_is_the_same_in_every_run(project):
    source = """
        import random, numpy, torch

        class Noisy:
            def __init__(self):
                self.x = torch.rand(9, 3)

            def __len__(self):
                return 9

            def __getitem__(self, index):
                return self.x[index] + torch.rand(3) + numpy.random.rand() + random.random(), 0
    """
    write(project / "data.py", source)
    first, _ = everything(opened("models.py:anything", "data.py:Noisy"), size=2)
    torch.manual_seed(5)
    second, _ = everything(opened("models.py:anything", "data.py:Noisy"), size=4)
    assert torch.equal(first, second)


def test_a_file_imports_its_neighbours_and_parses_no_arguments_of_ours(project):
    write(project / "code" / "neighbour.py", "WIDTH = 4")
    source = """
        import argparse, torch, neighbour
        argparse.ArgumentParser().parse_args()

        def load():
            return torch.nn.Sequential(torch.nn.Linear(neighbour.WIDTH, 2), torch.nn.Dropout())

        if __name__ == "__main__":
            raise SystemExit("training began")
    """
    write(project / "code" / "random.py", source)
    np.savez("data.npz", x=np.random.rand(3, 4), y=np.zeros(3))
    subject = opened("code/random.py:load", "data.npz")
    assert not subject.model.training
    assert (subject.name, subject.classes) == ("random.py:load", 2)
    assert function_named("code/random.py:load") is function_named(f"{project}/code/random.py:load")


def test_mean_and_std_are_applied_inside_the_model(project):
    x = np.random.rand(4, 3, 8, 8).astype(np.float32)
    np.savez("data.npz", x=x, y=np.zeros(4))
    plain = opened("models.py:colour", "data.npz").model
    subject = opened("models.py:colour", "data.npz", "--mean", ".1,.2,.3", "--std", ".5")
    inputs, _ = everything(subject)
    assert np.array_equal(inputs, x)
    normalised = (inputs - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5
    assert torch.allclose(subject.model(inputs), plain(normalised))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models.py", "as in models.py:load_model"),
        ("data.npz", "builds the network and loads its weights"),
        ("resnet18", "timm:NAME"),
        ("missing.py:load", "there is no file missing.py"),
        ("missing:load", "there is no module missing"),
        ("models.py:load", "has no 'load': it defines standard, adversarial"),
        ("bad.py:weights", "gave a dict.*Load the weights"),
        ("bad.py:failing", r"ZeroDivisionError.*at bad.py:2"),
        ("worse.py:load", "worse.py failed as it was imported.*No module named 'absent'"),
        ("timm:resnet81", "similar names are .*resnet18"),
    ],
)
def test_a_bad_model_is_explained(project, model, message):
    write(project / "bad.py", "weights = lambda: {}\nfailing = lambda: 1 / 0")
    write(project / "worse.py", "import absent")
    np.savez("data.npz", x=np.zeros((3, 4)), y=np.zeros(3))
    with pytest.raises(SourceError, match=message):
        opened(model, "data.npz")
