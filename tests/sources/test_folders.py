"""A folder of images by class, as people keep one."""

import numpy as np
import pytest
import torch
from PIL import Image
from subjects import everything, opened, save_digits, save_image, write
from torchvision import datasets, transforms

from ioaf_adapters.sources import SourceError

GREY = np.tile(np.arange(0, 240, 20, dtype=np.uint8), (8, 1))
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def save_classes(folder, names):
    for name in names:
        save_image(folder / name / "image.png", GREY)


def labels_of(project, classes, *arguments):
    model = f"def model():\n    return lambda x: x.flatten(1)[:, :1].repeat(1, {classes})"
    write(project / f"with_{classes}.py", model)
    return everything(opened(f"with_{classes}.py:model", "data", *arguments))[1].tolist()


def test_images_of_mixed_sizes_are_read_as_torchvision_reads_them(project):
    for name, size in [("a/1.JPG", (50, 33)), ("B/2.jpeg", (31, 64)), ("c/more/3.png", (40, 40))]:
        save_image(project / "data" / name, np.random.randint(0, 256, (*size, 3), np.uint8))
    steps = [transforms.Resize(24), transforms.CenterCrop(21), transforms.ToTensor()]
    expected = datasets.ImageFolder("data", transforms.Compose(steps))
    for stray in [".DS_Store", "a/._1.jpg", "a/Thumbs.db", "README", ".ipynb_checkpoints/x.png"]:
        write(project / "data" / stray, "no image")

    with pytest.raises(SourceError, match=r"2\.jpeg has shape \(3, 31, 64\).*1\.JPG.*--resize"):
        opened("models.py:colour", "data")
    subject = opened("models.py:colour", "data", "--resize", 24, "--crop", 21)
    x, y = everything(subject)
    assert torch.equal(x, torch.stack([image for image, _ in expected]))
    assert y.tolist() == expected.targets
    assert "the classes are in sorted order: B is 0, a is 1, c is 2" in subject.notes
    assert any(note.endswith("class: README") for note in subject.notes)


def test_every_kind_of_image_gives_the_same_pixels(project):
    image = Image.fromarray(GREY)
    folder = project / "data" / "0"
    for mode in ["L", "LA", "P", "RGB", "RGBA"]:
        save_image(folder / f"{mode}.png", image.convert(mode))
    save_image(folder / "cmyk.tiff", image.convert("CMYK"))
    save_image(folder / "deep.png", GREY.astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned.
    save_image(folder / "turned.png", image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    x, _ = everything(opened("models.py:colour", "data"))
    assert torch.equal(x, (torch.from_numpy(GREY).float() / 255).expand(8, 3, 8, 12))


def test_a_damaged_image_is_named(project):
    save_digits(project / "data", 100)
    last = sorted((project / "data" / "9").iterdir())[-1]
    last.write_bytes(last.read_bytes()[:100])
    with pytest.raises(SourceError, match=f"{last.name} cannot be read"):
        everything(opened("models.py:standard", "data"))


def test_numbers_are_classes_and_do_not_sort_as_texts(project):
    save_classes(project / "data", ["0", "2", "10"])
    assert labels_of(project, 11) == [0, 10, 2]
    with pytest.raises(SourceError, match="names a class 10, but the model's are 0 to 2"):
        labels_of(project, 3)
    assert labels_of(project, 3, "--classes", "sorted") == [0, 1, 2]


def test_wordnet_ids_and_names_of_imagenet_give_its_classes(project):
    save_classes(project / "data", ["Golden_Retriever", "n01443537", "n03394916-french horn"])
    assert labels_of(project, 1000) == [207, 1, 566]
    save_classes(project / "data", ["crane"])
    with pytest.raises(SourceError, match=r"'crane' may be class 134 .* or 517"):
        labels_of(project, 1000)


def test_a_subset_of_unknown_names_is_not_guessed(project):
    save_classes(project / "data", ["cat", "dog"])
    with pytest.raises(SourceError, match=r"names 2 classes .* has 3.*--classes FILE"):
        labels_of(project, 3)
    (project / "data" / "bird").mkdir()
    assert labels_of(project, 3) == [1, 2]


def test_a_file_may_name_the_classes(project):
    save_digits(project / "data", 60, WORDS)
    (project / "names.txt").write_text("\r\n".join(map(str.title, WORDS)) + "\r\n", "utf-8-sig")
    subject = opened("models.py:standard", "data", "--classes", "names.txt")
    x, y = everything(subject)
    assert x.shape == (60, 1, 28, 28)
    assert (subject.model(x).argmax(1) == y).float().mean() > 0.9
    (project / "names.txt").write_text("\n".join(["name", *WORDS]))
    with pytest.raises(SourceError, match="has 11 lines, and the model 10 classes"):
        opened("models.py:standard", "data", "--classes", "names.txt")


def test_samples_come_from_all_classes(project):
    save_digits(project / "data", 200)
    _, y = everything(opened("models.py:standard", "data", "--samples", 20))
    assert len(y) == 20
    assert len(y.unique()) > 5


@pytest.mark.parametrize(
    ("file", "message"),
    [("data/a.png", "no folder with images"), ("data/val/0/a.png", "give one of data/val")],
)
def test_a_folder_without_classes_is_explained(project, file, message):
    save_image(project / file, GREY)
    with pytest.raises(SourceError, match=message):
        opened("models.py:colour", "data")
