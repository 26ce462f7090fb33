"""Builds the zoo's small CNN in a graph, from the file that the tests have saved."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

SAVED = np.load("digits.npz")
IMAGES = SAVED["images"]  # They have shape (n, 28, 28, 1).
LABELS = SAVED["labels"]


def weight(name):
    with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
        value = SAVED[name]
        return tf.get_variable(name, value.shape, initializer=tf.constant_initializer(value))


def logits_of(images, keep_prob=None):
    hidden = images
    for layer in ("0", "2"):
        hidden = tf.pad(hidden, [[0, 0], [2, 2], [2, 2], [0, 0]])
        hidden = tf.nn.conv2d(hidden, weight(f"kernel{layer}"), [1, 2, 2, 1], "VALID")
        hidden = tf.nn.relu(hidden + weight(f"bias{layer}"))
    hidden = tf.reshape(tf.transpose(hidden, [0, 3, 1, 2]), [-1, 32 * 7 * 7])
    hidden = tf.nn.relu(tf.matmul(hidden, weight("kernel5")) + weight("bias5"))
    if keep_prob is not None:
        hidden = tf.nn.dropout(hidden, keep_prob=keep_prob)
    return tf.matmul(hidden, weight("kernel7")) + weight("bias7")


def rounded(images):
    """Round to eight levels. The gradient is zero, where that of `tf.round` alone is None."""
    return tf.round(images * 7) / 7 + 0 * images


def new_session():
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


def save(name, clean, labels, results):
    np.savez(f"{name}.npz", clean=clean, labels=labels, results=results)


def run_each(functions):
    """Run the functions that the command line names, each with its own digits and graph."""
    for number, name in enumerate(sys.argv[1:]):
        rows = slice(32 * number, 32 * number + 32)
        with tf.Graph().as_default():
            accuracy, results = functions[name](IMAGES[rows], LABELS[rows])
        if accuracy is not None:
            print(f"{name} accuracy: {accuracy:.2%}")
            save(name, IMAGES[rows], LABELS[rows], results)
