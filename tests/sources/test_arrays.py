"""An npz, however its arrays are stored."""

import tracemalloc

import numpy as np
import pytest
import torch
from subjects import digits_as_bytes, everything, opened, write

from ioaf_adapters.sources import SourceError

STORED_INPUTS = {
    "bytes": lambda x: x,
    "channels first": lambda x: x[:, None],
    "channels last": lambda x: x[..., None],
    "rows": lambda x: x.reshape(len(x), -1),
    "float32": lambda x: x.astype(np.float32) / 255,
    "float64": lambda x: (x.astype(np.float32) / 255).astype(np.float64),
    "big-endian": lambda x: (x.astype(np.float32) / 255).astype(">f4"),
    "by column": np.asfortranarray,
}
STORED_LABELS = {
    "a column": lambda y: y[:, None],
    "floats": lambda y: y.astype(np.float64),
    "uint16": lambda y: y.astype(np.uint16),
    "texts": lambda y: y.astype(str),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("kind", STORED_INPUTS)
def test_digits_reach_the_model_in_the_same_bits(project, kind, save):
    x, y = digits_as_bytes(20)
    save("data.npz", x=STORED_INPUTS[kind](x), y=y)
    subject = opened("models.py:standard", "data.npz")
    for _ in range(2):
        inputs, labels = everything(subject)
        assert torch.equal(inputs, torch.from_numpy(x)[:, None].float() / 255)
        assert labels.tolist() == y.tolist()


@pytest.mark.parametrize("kind", STORED_LABELS)
def test_labels_become_classes(project, kind):
    x, y = digits_as_bytes(20)
    np.savez("data.npz", x=x, y=STORED_LABELS[kind](y))
    _, labels = everything(opened("models.py:standard", "data.npz"))
    assert labels.dtype == torch.int64
    assert labels.tolist() == y.tolist()


@pytest.mark.parametrize("scale", [1, 255])
def test_floats_outside_the_unit_range_and_any_y_pass_unchanged(project, scale):
    x = scale * np.random.randn(9, 5).astype(np.float32)
    y = np.arange(9.0)[:, None]
    np.savez("data.npz", x=x, y=y)
    inputs, labels = everything(opened("models.py:anything", "data.npz", y_as_stored=True))
    assert np.array_equal(inputs, x)
    assert np.array_equal(labels, y)


def test_colours_go_where_the_model_takes_them(project):
    x = np.random.randint(0, 256, (5, 8, 8, 3), np.uint8)
    pixels = torch.from_numpy(x).float() / 255
    np.savez("data.npz", x=x, y=np.zeros(5))
    first = pixels.permute(0, 3, 1, 2)
    assert torch.equal(everything(opened("models.py:colour", "data.npz"))[0], first)
    with pytest.raises(SourceError, match="--layout NCHW or --layout NHWC"):
        opened("models.py:flattening", "data.npz")
    for layout, expected in [("NCHW", first), ("NHWC", pixels)]:
        subject = opened("models.py:flattening", "data.npz", "--layout", layout)
        assert torch.equal(everything(subject)[0], expected)


def test_a_model_of_doubles_gets_doubles(project):
    write(project / "double.py", "import torch\nmodel = torch.nn.Linear(5, 2).double()")
    x = np.random.rand(4, 5)
    np.savez("data.npz", x=x, y=np.zeros(4))
    assert np.array_equal(everything(opened("double.py:model", "data.npz"))[0], x)


@pytest.mark.parametrize(
    "keys", [("x_test", "y_test"), ("X", "Y"), ("images", "labels"), ("arr_0", "arr_1")]
)
def test_the_usual_keys_are_found_beside_a_training_set(project, keys):
    x, y = digits_as_bytes(20)
    np.savez("data.npz", x_train=x[5:], y_train=y[5:], **{keys[0]: x[:5], keys[1]: y[:5]})
    subject = opened("models.py:standard", "data.npz")
    assert len(subject) == 5
    assert f"the inputs are {keys[0]}, and the labels {keys[1]}" in subject.notes
    assert len(opened("models.py:standard", "data.npz", "--keys", "x_train,y_train")) == 15


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.zeros((2, 4)), "b": np.zeros(2)}, "holds a, b.*--keys"),
        ({"x": np.zeros((2, 4)), "y": np.zeros(3)}, r"shape \(2, 4\).*shape \(3,\)"),
        ({"x": np.zeros((0, 4)), "y": np.zeros(0)}, "no samples"),
        ({"x": np.array([[1], None], object), "y": np.zeros(2)}, "pickled objects"),
        ({"x": np.eye(4, dtype=np.uint8), "y": np.zeros(4)}, "--divide-by 1"),
        ({"x": np.zeros((2, 1, 9, 9)), "y": np.zeros(2)}, r"fails on .*\(2, 1, 9, 9\)"),
    ],
)
def test_bad_arrays_are_explained(project, arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(SourceError, match=message):
        opened("models.py:standard", "data.npz")


def test_a_damaged_file_is_named(project):
    x, y = digits_as_bytes(200)
    np.savez("data.npz", x=x, y=y)
    content = bytearray((project / "data.npz").read_bytes())
    content[100_000] ^= 1
    (project / "data.npz").write_bytes(content)
    with pytest.raises(SourceError, match=r"x in data\.npz is damaged"):
        everything(opened("models.py:standard", "data.npz"))
    (project / "data.npz").write_bytes(content[:5000])
    with pytest.raises(SourceError, match="cut short"):
        opened("models.py:standard", "data.npz")


def test_a_large_file_is_never_read_whole(project):
    np.savez_compressed("data.npz", x=np.full((4000, 5000), 7, np.uint8), y=np.zeros(4000))
    tracemalloc.start()
    count = sum(len(x) for x, _ in opened("models.py:anything", "data.npz").batches(50))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000
    assert peak < 5_000_000  # The array has 20 MB.


def test_samples_are_the_first_unless_they_are_sorted_by_class(project):
    x, y = digits_as_bytes(300)
    np.savez("data.npz", x=x, y=y)
    _, labels = everything(opened("models.py:standard", "data.npz", "--samples", 40))
    assert labels.tolist() == y[:40].tolist()

    np.savez("data.npz", x=x[y.argsort()], y=np.sort(y))
    _, labels = everything(opened("models.py:standard", "data.npz", "--samples", 40))
    chosen = np.random.RandomState(0).permutation(300)[:40]
    assert labels.tolist() == np.sort(y)[np.sort(chosen)].tolist()
