"""TensorFlow's twins of the defences in `inline.py`, and further ways to write them.

A line that ends in `# obstacle` is the one to be named.
"""

import io

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

DEFENCES = {}


def twin_of(name, kind, compiles=True):
    """List a defence with the name of its twin in PyTorch, and the kind of its obstacle."""

    def listed(function):
        DEFENCES[function.__name__] = function, name, kind, compiles
        return function

    return listed


DETOUR = "detour outside TensorFlow"


def in_twentieths(pixels):
    return np.round(pixels * 20) / 20


@twin_of("rounded", "round")
def rounded(network, x):
    return network(tf.round(x * 15) / 15)  # obstacle


_ROUNDING = keras.layers.Lambda(lambda x: keras.ops.round(x * 15) / 15)  # obstacle


@twin_of("rounded", "round")
def rounded_in_a_lambda(network, x):
    return network(_ROUNDING(x))


class Flooring(keras.layers.Layer):
    def call(self, x):
        return tf.floor(x * 15 + 0.5) / 15  # obstacle


_FLOORING = Flooring()


@twin_of("rounded_in_place", "floor")
def floored_in_a_layer(network, x):
    return network(_FLOORING(x))


@twin_of("rounded", "round")
def rounded_in_a_loop(network, x):
    def each(image):
        return tf.round(image * 15) / 15  # obstacle

    return network(tf.map_fn(each, x))


@twin_of("rounded", "round")
def rounded_in_a_branch(network, x):
    def if_bright():
        return tf.round(x * 15) / 15  # obstacle

    return network(tf.cond(tf.reduce_max(x) > 0.5, if_bright, lambda: x))


@twin_of("rounded", "round")
def rounded_with_its_own_bpda(network, x):
    levels = tf.round(x * 15) / 15  # obstacle
    return network(x + tf.stop_gradient(levels - x))


@twin_of("through_data", "stop_gradient")
def stopped(network, x):
    tf.debugging.assert_greater(tf.stop_gradient(x), -1.0)
    return network(tf.stop_gradient(x) * 0.9)  # obstacle


@twin_of("by_remainder", "rounding")
def by_remainder(network, x):
    return network(x - x % 0.05)  # obstacle


@twin_of("low_bits_cleared", "cast to integers")
def low_bits_cleared(network, x):
    levels = tf.cast(x * 255, tf.uint8)  # obstacle
    cleared = tf.bitwise.left_shift(tf.bitwise.right_shift(levels, 3), 3)
    return network(tf.cast(cleared, tf.float32) / 255)


@twin_of("low_bits_cleared", "cast to integers")
def by_arithmetic_on_integers(network, x):
    levels = tf.cast(x * 255, tf.int32)  # obstacle
    levels = tf.reshape(tf.clip_by_value(levels // 8 * 8, 0, 255), [-1, 1, 28, 28])
    return network(tf.cast(levels, tf.float32) / 255)


@twin_of("by_palette", "argmin")
def by_palette(network, x):
    palette = tf.linspace(0.0, 1.0, 12)
    return network(tf.gather(palette, tf.argmin(tf.abs(x[..., None] - palette), -1)))  # obstacle


@twin_of("by_table", "cast to integers")
def by_table(network, x):
    table = tf.linspace(0.0, 1.0, 32) ** 0.9
    return network(tf.gather(table, tf.cast(x * 31, tf.int32)))  # obstacle


@twin_of("by_one_hot", "cast to integers")
def by_one_hot(network, x):
    levels = tf.cast(x * 15, tf.int32)  # obstacle
    return network(tf.reduce_sum(tf.one_hot(levels, 16) * tf.range(16.0) / 15, -1))


@twin_of("thermometer", "comparison")
def thermometer(network, x):
    levels = tf.reshape(tf.linspace(0.03, 0.97, 16), [1, -1, 1, 1])
    return network(tf.reduce_mean(tf.cast(x > levels, tf.float32), 1, keepdims=True))  # obstacle


@twin_of("by_signs", "sign")
def by_signs(network, x):
    steps = [tf.sign(x - float(level)) for level in np.linspace(0.05, 0.95, 10)]  # obstacle
    return network((sum(steps) / 10 + 1) / 2)


@twin_of("by_masks", "comparison")
def by_masks(network, x):
    output = tf.zeros_like(x)
    for level in np.linspace(0.1, 1, 10).tolist():
        output = tf.where(x >= level - 0.05, level, output)  # obstacle
    return network(output)


@twin_of("through_numpy", DETOUR, compiles=False)
def through_numpy(network, x):
    pixels = tf.transpose(x, [0, 2, 3, 1]).numpy()  # obstacle
    pixels = in_twentieths(pixels)
    return network(tf.transpose(tf.constant(pixels), [0, 3, 1, 2]))


@twin_of("through_numpy", DETOUR, compiles=False)
def through_asarray(network, x):
    pixels = np.asarray(x)  # obstacle
    return network(in_twentieths(pixels))


@twin_of("through_numpy", DETOUR, compiles=False)
def through_numpy_with_its_own_bpda(network, x):
    pixels = in_twentieths(np.asarray(x))  # obstacle
    return network(x + tf.stop_gradient(pixels - x))


@twin_of("through_numpy", DETOUR)
def through_numpy_function(network, x):
    pixels = tf.numpy_function(in_twentieths, [x], tf.float32)  # obstacle
    return network(tf.ensure_shape(pixels, x.shape))


@twin_of("through_numpy", DETOUR)
def through_py_function(network, x):
    pixels = tf.py_function(in_twentieths, [x], tf.float32)  # obstacle
    return network(tf.ensure_shape(pixels, x.shape))


@twin_of("through_numpy", DETOUR)
def each_through_numpy_function(network, x):
    def each(image):
        return tf.numpy_function(in_twentieths, [image], tf.float32)  # obstacle

    return network(tf.ensure_shape(tf.map_fn(each, x), x.shape))


@twin_of("each_through_pil", DETOUR, compiles=False)
def each_through_pil(network, x):
    images = []
    for image in x:
        file = io.BytesIO()
        pixels = (image[0].numpy() * 255).astype(np.uint8)  # obstacle
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        images.append(tf.constant(np.array(Image.open(file)) / 255, tf.float32))
    return network(tf.stack(images)[:, None])


@twin_of("by_tensorflows_jpeg", "cast to integers")
def each_through_jpeg(network, x):
    def each(image):
        return tf.image.adjust_jpeg_quality(image, 90)  # obstacle

    images = tf.map_fn(each, tf.transpose(x, [0, 2, 3, 1]))
    return network(tf.ensure_shape(tf.transpose(images, [0, 3, 1, 2]), x.shape))


@twin_of("one_at_a_time", DETOUR, compiles=False)
def one_at_a_time(network, x):
    images = np.array(x).round(2)  # obstacle
    return tf.concat([network(image[None]) for image in images], 0)


@twin_of("descended", "assignment to a variable", compiles=False)
def inner_optimiser(network, x):
    z = tf.Variable(tf.zeros_like(x))
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(z - x))
        z.assign_sub(0.45 * tape.gradient(loss, z))  # obstacle
    return network(z.read_value())


@tf.custom_gradient
def _reversed(x):
    def backward(gradient):  # obstacle
        return -gradient

    return tf.identity(x), backward


@twin_of("wrong_backward", "custom backward")
def wrong_backward(network, x):
    return network(_reversed(x))
