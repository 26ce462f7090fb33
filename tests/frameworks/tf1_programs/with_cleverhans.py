"""Uses CleverHans 3.1 as its tutorials do. Each use has a graph of its own."""

import numpy as np
import tensorflow as tf
from cleverhans import attacks
from cleverhans.model import CallableModelWrapper
from cleverhans.utils_tf import model_eval
from digits_model import logits_of, new_session, run_each

BOX = {"clip_min": 0.0, "clip_max": 1.0}
ONE_HOT = np.eye(10, dtype=np.float32)


class Setting:
    def __init__(self):
        self.x = tf.placeholder(tf.float32, [None, 28, 28, 1])
        self.y = tf.placeholder(tf.float32, [None, 10])
        self.model = CallableModelWrapper(logits_of, "logits")
        self.logits = self.model.get_logits(self.x)
        self.sess = new_session()

    def accuracy(self, logits, images, labels):
        arguments = self.sess, self.x, self.y, logits, images, ONE_HOT[labels]
        return model_eval(*arguments, args={"batch_size": 20})  # It pads the second batch.


def symbolic_without_labels(images, labels):
    setting = Setting()
    result = attacks.FastGradientMethod(setting.model).generate(setting.x, eps=0.08, **BOX)
    batches = []
    kept = tf.py_func(lambda points: batches.append(points.copy()) or True, [result], tf.bool)
    with tf.control_dependencies([kept]):
        logits = tf.identity(setting.model.get_logits(result))
    return setting.accuracy(logits, images, labels), np.concatenate(batches)[:32]


def on_arrays(images, labels):
    setting = Setting()
    attack = attacks.MadryEtAl(setting.model, sess=setting.sess)
    results = attack.generate_np(images, y=ONE_HOT[labels], eps=0.08, eps_iter=0.02, **BOX)
    return setting.accuracy(setting.logits, results, labels), results


def too_few_steps(images, labels):
    setting = Setting()
    attack = attacks.BasicIterativeMethod(setting.model, sess=setting.sess)
    options = {"ord": 2, "eps": 2.0, "eps_iter": 0.05, "nb_iter": 2}
    results = attack.generate_np(images, y=ONE_HOT[labels], **options, **BOX)
    predictions = setting.sess.run(setting.logits, {setting.x: results}).argmax(1)
    return np.mean(predictions == labels), results


def minimum_norm(images, labels):
    setting = Setting()
    attack = attacks.CarliniWagnerL2(setting.model, sess=setting.sess)
    options = {"binary_search_steps": 1, "max_iterations": 20, "learning_rate": 0.2}
    results = attack.generate_np(
        images, y=ONE_HOT[labels], batch_size=32, initial_const=10, **options
    )
    return setting.accuracy(setting.logits, results, labels), results


def unknown_threat(images, labels):
    setting = Setting()
    attack = attacks.VirtualAdversarialMethod(setting.model, sess=setting.sess)
    return None, setting.sess.run(attack.generate(setting.x), {setting.x: images})


def trained_on(images, labels):
    setting = Setting()
    result = attacks.FastGradientMethod(setting.model).generate(setting.x, eps=0.08, **BOX)
    loss = tf.losses.softmax_cross_entropy(setting.y, logits_of(tf.stop_gradient(result)))
    train_step = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    for _ in range(3):
        setting.sess.run(train_step, {setting.x: images, setting.y: ONE_HOT[labels]})
    return None, None


run_each(globals())
