"""Takes gradients in many ways. A comment on a line says how the report must list that line."""

import hashlib
import sys

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x = tf.random.uniform((8, 6, 6, 1))
y = tf.range(8) % 3
model = keras.Sequential(
    [
        keras.Input((6, 6, 1)),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(3),
    ]
)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile("adam", cross_entropy)
optimiser = keras.optimizers.SGD(0.1)
results = []


def train_step(inputs):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(inputs, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimiser.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


def ordinary_training():
    model.fit(x, y, epochs=2, verbose=0)
    train_step(x)
    tf.function(train_step)(x)
    w = tf.Variable(tf.zeros((36, 3)))
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, tf.reshape(x, (8, 36)) @ w)
    results.append(tape.gradient(loss, w))
    first, second = tf.Variable(tf.ones((36, 4))), tf.Variable(tf.ones((4, 3)))
    temperature = tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        hidden = tf.recompute_grad(tf.tanh)(tf.reshape(x, (8, 36)) @ first)
        loss = cross_entropy(y, hidden @ second / temperature)
    results.extend(tape.gradient(loss, [first, second]))
    results.append(tape.gradient(loss, temperature))


def pgd(inputs):
    points = inputs
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(points)
            loss = cross_entropy(y, model(points))
        points += 0.01 * tf.sign(tape.gradient(loss, points))  # not-covered
    return points


@tf.function
def compiled_loop(points):
    for _ in tf.range(3):
        (gradient,) = tf.gradients(cross_entropy(y, model(points)), points)  # not-covered
        points += 0.01 * tf.sign(gradient)
    return points


def carlini_wagner():
    flat = tf.reshape(x, (8, 36))
    w = tf.Variable(flat)
    adam = keras.optimizers.Adam()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = -cross_entropy(y, model(tf.reshape(tf.tanh(w), x.shape)))
        adam.apply_gradients([(tape.gradient(loss, w), w)])  # not-covered
    return w


def saliency():
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        scores = model(x)
    results.append(tape.jacobian(scores, sources=x))  # not-covered
    results.append(tape.batch_jacobian(scores, x))  # not-covered


def fgsm_for_training(inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = cross_entropy(y, model(inputs))
    return inputs + 0.1 * tf.sign(tape.gradient(loss, inputs))  # training-loop


def fgsm_for_validation(inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = cross_entropy(y, model(inputs))
    return inputs + 0.1 * tf.sign(tape.gradient(loss, inputs))  # not-covered


@tf.function
def adversarial_step(points):
    for _ in tf.range(2):
        with tf.GradientTape() as tape:
            tape.watch(points)
            loss = cross_entropy(y, model(points))
        points += 0.01 * tf.sign(tape.gradient(loss, points))  # training-loop
    train_step(points)


@tf.function
def fgsm_for_both(inputs):
    gradient = tf.gradients(cross_entropy(y, model(inputs)), [inputs])[0]  # not-covered
    return inputs + 0.1 * tf.sign(gradient)


def adversarial_training():
    for _ in range(2):
        train_step(fgsm_for_training(x))
        predicted = np.argmax(model(fgsm_for_validation(x)), 1)
        print("accuracy", np.mean(predicted == y))
    adversarial_step(x)
    tf.function(lambda: train_step(fgsm_for_both(x)))()


ordinary_training()
print("torch" in sys.modules)
if "--attack" in sys.argv:
    adversarial_training()
    saliency()
    results += [pgd(x), compiled_loop(x), carlini_wagner(), fgsm_for_both(x)]
results += [*model.weights, tf.random.uniform((3,)), np.random.rand(3)]
print(hashlib.sha1(b"".join(np.asarray(result).tobytes() for result in results)).hexdigest())
