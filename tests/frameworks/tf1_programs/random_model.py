"""Attacks a seeded random model whose BatchNorm updates itself, and prints a digest of everything.

It has been ported to `compat.v1`, and so also runs without `ioaf run`. With the argument
"functional", it keeps today's variables, branches and loops, and only turns eager execution off.
"""

import hashlib
import random
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from digits_model import IMAGES, LABELS, logits_of, new_session

if sys.argv[1:] == ["functional"]:
    tf.disable_eager_execution()
    tf.experimental.output_all_intermediates(True)
else:
    tf.disable_v2_behavior()
tf.set_random_seed(0)
np.random.seed(0)
random.seed(0)
calls = []


def jitter(images):
    calls.append(len(images))
    return np.random.normal(0, 0.01, images.shape).astype(np.float32)


def network(images):
    normalised, mean, _ = tf.nn.fused_batch_norm(images, [0.3], [0.1], is_training=True)
    with tf.control_dependencies([tf.assign_sub(moving_mean, 0.1 * (moving_mean - mean[0]))]):
        images = tf.identity(normalised)
    noisy = tf.cond(
        is_noisy, lambda: images + 0.1 * tf.random_normal(tf.shape(images)), lambda: images
    )
    noise = tf.stop_gradient(tf.py_func(jitter, [images], tf.float32))
    return logits_of(tf.reshape(noisy + noise, [-1, 28, 28, 1]), keep_prob=0.9)


def pgd(x_nat, y, epsilon):
    point = x_nat
    for _ in range(5):
        step = epsilon / 3 * np.sign(sess.run(gradient, {x: point, labels: y}))
        point = np.clip(np.clip(point + step, x_nat - epsilon, x_nat + epsilon), 0, 1)
    return point


def show(name, values):
    print(name, hashlib.sha256(np.asarray(values).tobytes()).hexdigest().replace("0", "x"))


x = tf.placeholder(tf.float32, [None, 28, 28, 1])
labels = tf.placeholder(tf.int64, [None])
is_noisy = tf.placeholder_with_default(True, ())
moving_mean = tf.Variable(0.0, trainable=False)
logits_of(x)
logits = network(x)
(gradient,) = tf.gradients(tf.losses.sparse_softmax_cross_entropy(labels, logits), x)
correct = tf.reduce_sum(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.int32))
sess = new_session()

total = 0
results = []
for rows in (slice(0, 16), slice(16, 32)):
    results.append(pgd(IMAGES[rows], LABELS[rows], 0.08))
    total += sess.run(correct, {x: results[-1], labels: LABELS[rows]})
print(f"accuracy: {total / 32:.2%}")

# This attack's points depend on a data set's next batch, which no run of ours may consume.
batches = tf.data.Dataset.from_tensor_slices(IMAGES[200:232]).batch(4)
delta = tf.Variable(tf.zeros([4, 28, 28, 1]))
points = tf.data.make_one_shot_iterator(batches).get_next() + delta
loss = tf.reduce_sum(tf.reduce_max(logits_of(points), 1))
step = tf.train.GradientDescentOptimizer(0.01).minimize(loss, var_list=[delta])
sess.run(delta.initializer)
sess.run(step)
show("next batch", sess.run(points))
show("results", results)
show("next logits", sess.run(logits, {x: IMAGES[100:104]}))
show("moving mean", sess.run(moving_mean))
show("new operation", sess.run(tf.random_uniform([4])))
show("streams", [np.random.rand(), random.random()])
show("calls", calls)
