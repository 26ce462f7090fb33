"""Models of timm, Hugging Face and RobustBench, against each library's own pipeline."""

import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from subjects import everything, opened, save_image, save_photos

from ioaf_adapters.sources import SourceError

RESNET = "resnet18.a1_in1k"


@pytest.mark.download
@pytest.mark.slow
def test_timm_gives_the_logits_of_its_own_pipeline(project):
    photos = save_photos(project / "data", timm.data.ImageNetInfo().index_to_label_name, count=4)
    subject = opened(f"timm:{RESNET}", "data")
    x, y = everything(subject)
    network = timm.create_model(RESNET, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    inputs = torch.stack([transform(Image.open(file)) for file, _ in photos])
    assert torch.equal(subject.model(x), network(inputs))
    assert y.tolist() == [label for _, label in photos]

    np.savez("bytes.npz", x=np.asarray(Image.open(photos[0][0]).resize((90, 60)))[None], y=[0])
    small, _ = everything(opened(f"timm:{RESNET}", "bytes.npz"))
    expected = transform(Image.fromarray(np.load("bytes.npz")["x"][0]))
    assert torch.equal(subject.model(small), network(expected[None]))
    np.savez("cropped.npz", x=(255 * x).round().permute(0, 2, 3, 1).double(), y=y)
    assert torch.equal(everything(opened(f"timm:{RESNET}", "cropped.npz"))[0], x)
    np.savez("normalised.npz", x=inputs, y=y)
    with pytest.raises(SourceError, match="without their normalisation"):
        opened(f"timm:{RESNET}", "normalised.npz")


@pytest.mark.download
@pytest.mark.costly
def test_a_model_of_the_hub_gives_the_logits_of_its_own_pipeline(project):
    name = "microsoft/resnet-50"
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    photos = save_photos(project / "data", network.config.id2label.get, count=4)
    subject = opened(f"hf:{name}", "data")
    x, y = everything(subject)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    inputs = processor([Image.open(file) for file, _ in photos], return_tensors="pt")
    assert torch.allclose(subject.model(x), network(**inputs).logits, atol=1e-3)
    assert y.tolist() == [label for _, label in photos]


def save_vit(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, image_size=32, id2label={0: "Dog", 1: "cat", 2: "bird"}
    )
    network = kind(config).eval()
    network.save_pretrained("saved")
    return network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "image_mean": [0.2, 0.4, 0.7]}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": 32}),  # It takes BGR.
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True}),
    ],
)
def test_a_local_folder_of_hugging_face_keeps_its_processor_and_its_names(project, kind, settings):
    network = save_vit(transformers.ViTForImageClassification)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("saved")
    photos = [Image.fromarray(np.random.randint(0, 256, (50, 70, 3), np.uint8)) for _ in range(2)]
    save_image(project / "data" / "cat" / "a.png", photos[0])
    save_image(project / "data" / "dog" / "b.png", photos[1])
    subject = opened("hf:saved", "data")
    x, y = everything(subject)
    expected = network(**processor(photos, return_tensors="pt")).logits
    assert torch.allclose(subject.model(x), expected, atol=1e-5)
    assert 0 <= x.min() < x.max() <= 1
    assert y.tolist() == [1, 0]


def test_a_backbone_without_a_trained_head_is_refused(project):
    save_vit(transformers.ViTModel)
    transformers.ViTImageProcessor().save_pretrained("saved")
    save_image(project / "data" / "cat" / "a.png", np.zeros((8, 8), np.uint8))
    with pytest.raises(SourceError, match=r"no weights for classifier\.bias"):
        opened("hf:saved", "data")


def test_robustbench_loads_its_weights_and_asks_which_entry_is_meant(project):
    robustbench = pytest.importorskip("robustbench")
    network = robustbench.model_zoo.cifar10.linf["Wong2020Fast"]["model"]().eval()
    (project / "models" / "cifar10" / "Linf").mkdir(parents=True)
    torch.save(network.state_dict(), "models/cifar10/Linf/Wong2020Fast.pt")
    np.savez("data.npz", x=np.random.randint(0, 256, (2, 32, 32, 3), np.uint8), y=[0, 1])
    with pytest.raises(SourceError, match="robustbench:cifar10/Linf/Wong2020Fast or"):
        opened("robustbench:Wong2020Fast", "data.npz")
    subject = opened("robustbench:cifar10/Wong2020Fast", "data.npz")
    x, _ = everything(subject)
    assert torch.equal(subject.model(x), network(x))


@pytest.mark.parametrize(
    ("kind", "package"), [("timm", "timm"), ("hf", "transformers"), ("robustbench", "robustbench")]
)
def test_a_missing_package_is_named(project, monkeypatch, kind, package):
    monkeypatch.setitem(sys.modules, package, None)
    np.savez("data.npz", x=np.zeros((3, 4)), y=np.zeros(3))
    with pytest.raises(SourceError, match=f"needs a package: pip install .*{package}"):
        opened(f"{kind}:any", "data.npz")
