"""Trains on an attack's results with the old names, and then evaluates the trained model."""

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.examples.tutorials.mnist import input_data

tf.app.flags.DEFINE_float("epsilon", 0.1, "the size of the perturbation")
FLAGS = tf.app.flags.FLAGS


class Model:
    def __init__(self):
        self.offset = tf.Variable(tf.zeros([10]))  # This comes before any name of the old API.
        self.x = tf.placeholder(tf.float32, [None, 784])
        self.y = tf.placeholder(tf.float32, [None, 10])
        self.is_training = tf.placeholder(tf.bool, [])
        hidden = tf.layers.dense(
            self.x, 64, kernel_initializer=tf.contrib.layers.xavier_initializer()
        )
        hidden = slim.batch_norm(
            hidden, decay=0.5, is_training=self.is_training, updates_collections=None
        )
        self.logits = slim.fully_connected(tf.nn.relu(hidden), 10, activation_fn=None) + self.offset
        self.loss = tf.losses.softmax_cross_entropy(self.y, self.logits)
        (self.gradient,) = tf.gradients(self.loss, self.x)
        is_correct = tf.equal(tf.argmax(self.logits, 1), tf.argmax(self.y, 1))
        self.accuracy = tf.reduce_mean(tf.cast(is_correct, tf.float32))

    def feed(self, x, y, is_training=False):
        return {self.x: x, self.y: y, self.is_training: is_training}


def perturb(sess, model, x_nat, y, epsilon):
    x = x_nat.copy()
    for _ in range(3):
        x += epsilon / 2 * np.sign(sess.run(model.gradient, model.feed(x, y)))
        x = np.clip(np.clip(x, x_nat - epsilon, x_nat + epsilon), 0, 1)
    return x


def main(_):
    tf.set_random_seed(0)
    mnist = input_data.read_data_sets("mnist", one_hot=True, validation_size=100, seed=0)
    model = Model()
    global_step = tf.contrib.framework.get_or_create_global_step()
    train_step = tf.train.AdamOptimizer(0.01).minimize(model.loss, global_step)
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        for _ in range(60):
            x, y = mnist.train.next_batch(50)
            adversarial = perturb(sess, model, x, y, FLAGS.epsilon)
            sess.run(model.accuracy, model.feed(adversarial, y))
            sess.run(train_step, model.feed(adversarial, y, is_training=True))
        print("weights", sum(sess.run(tf.trainable_variables())[1].flatten().tolist()))

        x = mnist.test.images[:40]
        y = mnist.test.labels[:40]
        adversarial = perturb(sess, model, x, y, FLAGS.epsilon)
        print(f"accuracy: {sess.run(model.accuracy, model.feed(adversarial, y)):.2%}")


tf.app.run()
