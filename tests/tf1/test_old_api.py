"""The parts of --legacy for TensorFlow 1 that need no TensorFlow."""

import gzip
import runpy
import struct

import numpy as np
import pytest

from ioaf_adapters.tf1.old_api import mnist

ASKS = """
import sys
from ioaf_adapters.tf1.old_api.detection import is_for_tensorflow_1
answer = is_for_tensorflow_1(sys._getframe())
def never_called():
"""


@pytest.mark.parametrize(
    ("main", "model", "is_old"),
    [
        ("import tensorflow as tf; tf.Session()", "", True),
        ("from tensorflow import placeholder", "", True),
        ("from keras import backend as K; K.gradients", "", True),
        ("from cleverhans.attacks import SPSA", "", True),
        ("from nets.model import build", "from . import layers", True),
        ("import tensorflow as tf; tf.function", "from . import layers", False),
        ("import tensorflow as tf; tf.keras.layers; 'tf.Session'", "", False),
        ("import tensorflow.compat.v1 as tf; tf.Session()", "", False),
        ("import requests as tf; tf.Session()", "", False),
        ("import nets.model", "print 'Python 2'", False),
    ],
)
def test_a_program_is_old_if_its_own_files_use_an_old_name(
    main, model, is_old, tmp_path, monkeypatch
):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "model.py").write_text(model)
    (tmp_path / "nets" / "layers.py").write_text("import tensorflow as tf; tf.get_variable")
    (tmp_path / "main.py").write_text(f"{ASKS}    {main}")
    monkeypatch.syspath_prepend(tmp_path)
    assert runpy.run_path(str(tmp_path / "main.py"))["answer"] is is_old


@pytest.fixture
def files(tmp_path):
    """Ten images for training and ten for testing. Each has its label's value in every pixel."""
    labels = np.arange(10, dtype=np.uint8)
    images = np.broadcast_to(labels[:, None, None], (10, 28, 28))
    for part in ("train", "t10k"):
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            content = gzip.compress(header + values.tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(content)
    return tmp_path


def test_mnist_is_read_in_the_form_that_is_asked_for(files):
    flat = mnist.read_data_sets(files, validation_size=2)
    assert flat.test.images.shape == (10, 784) and flat.test.images.dtype == np.float32
    assert flat.test.images[:, 0] == pytest.approx(np.arange(10) / 255)
    assert flat.validation.labels.tolist() == [0, 1] and flat.train.num_examples == 8

    other = mnist.read_data_sets(
        files, one_hot=True, dtype=np.uint8, reshape=False, validation_size=0
    )
    assert other.test.images.shape == (10, 28, 28, 1) and other.test.images.max() == 9
    assert (other.test.labels == np.eye(10)).all()


def test_each_epoch_has_every_sample_once_with_its_label(files):
    train = mnist.read_data_sets(files, dtype=np.uint8, validation_size=0).train
    images, labels = map(np.concatenate, zip(*(train.next_batch(4) for _ in range(5)), strict=True))
    assert (images[:, 0] == labels).all()
    assert sorted(labels[:10]) == sorted(labels[10:]) == list(range(10))
    assert train.epochs_completed == 1
