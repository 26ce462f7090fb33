"""Hand-written attacks in the styles of the papers of 2017 to 2019. Each has a graph of its own."""

import numpy as np
import tensorflow as tf
from digits_model import logits_of, new_session, rounded, run_each

EPS = 0.08


class Classifier:
    def __init__(self, network):
        self.x = tf.placeholder(tf.float32, [None, 28, 28, 1])
        self.y = tf.placeholder(tf.int64, [None])
        self.logits = network(self.x)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=self.y, logits=self.logits)
        (self.gradient,) = tf.gradients(tf.reduce_sum(losses), self.x)
        self.predictions = tf.argmax(self.logits, 1)
        self.num_correct = tf.reduce_sum(tf.cast(tf.equal(self.predictions, self.y), tf.int64))


def pgd(sess, model, x_nat, y, epsilon, top=1, feed=()):
    x = np.clip(x_nat + np.random.uniform(-epsilon, epsilon, x_nat.shape), 0, top)
    for _ in range(10):
        gradient = sess.run(model.gradient, {model.x: x, model.y: y, **dict(feed)})
        x += epsilon / 4 * np.sign(gradient)
        x = np.clip(np.clip(x, x_nat - epsilon, x_nat + epsilon), 0, top)
    return x


def fed_steps(images, labels):
    keep_prob = tf.placeholder(tf.float32)
    mean = images.mean(0, keepdims=True)
    model = Classifier(lambda x: logits_of(x - mean + mean, keep_prob))
    results = []
    correct = 0
    with new_session() as sess:
        for start in (0, 16):
            x = images[start : start + 16]
            y = labels[start : start + 16]
            adversarial = pgd(sess, model, x, y, EPS, feed={keep_prob: 1.0})
            correct += sess.run(model.num_correct, {model.x: adversarial, model.y: y, keep_prob: 1})
            results.append(adversarial)
    return correct / 32, np.concatenate(results)


def behind_rounding(images, labels):
    model = Classifier(lambda x: logits_of(rounded(x)))
    with new_session() as sess:
        adversarial = pgd(sess, model, images, labels, EPS)
        predictions = model.predictions.eval({model.x: adversarial})
    return np.mean(predictions == labels), adversarial


def bytes_through_control_flow(images, labels):
    is_training = tf.placeholder_with_default(False, ())

    def network(x):
        x = tf.map_fn(lambda image: image / 255, x)
        return logits_of(tf.cond(is_training, lambda: x + tf.random_normal([1]), lambda: x))

    model = Classifier(network)
    as_bytes = (images * 255).round().astype(np.uint8)
    with new_session() as sess:
        adversarial = pgd(sess, model, as_bytes, labels, 255 * EPS, top=255)
        correct = sess.run(model.num_correct, {model.x: adversarial, model.y: labels})
    return correct / 32, adversarial / 255


def step_in_the_graph(images, labels):
    epsilon = 0.08
    model = Classifier(logits_of)
    stepped = tf.stop_gradient(tf.clip_by_value(model.x + epsilon * tf.sign(model.gradient), 0, 1))
    is_correct = tf.equal(tf.argmax(logits_of(stepped), 1), model.y)
    accuracy = tf.reduce_mean(tf.cast(is_correct, tf.float32))
    with new_session() as sess:
        return sess.run([accuracy, stepped], {model.x: images, model.y: labels})


class VariableAttack:
    """Optimises the image as a variable. The rounding gets the gradient of the identity."""

    def __init__(self, epsilon):
        self.epsilon = epsilon
        self.image = tf.Variable(np.zeros((1, 28, 28, 1), np.float32))
        self.clean = tf.placeholder(tf.float32, [1, 28, 28, 1])
        self.label = tf.placeholder(tf.int32, [1])
        change = tf.clip_by_value(
            tf.clip_by_value(self.image, 0, 1) - self.clean, -epsilon, epsilon
        )
        self.project = tf.assign(self.image, self.clean + change)
        self.defended = rounded(self.image)
        self.smooth = self.image * 1.0
        logits = logits_of(self.smooth)
        mask = tf.one_hot(self.label, 10)
        loss = tf.reduce_sum(mask * logits, 1) - tf.reduce_max(logits - 1e4 * mask, 1)
        self.loss = tf.reduce_sum(loss)
        self.steps = tf.train.get_or_create_global_step()
        optimiser = tf.train.GradientDescentOptimizer(epsilon / 4)
        ((gradient, _),) = optimiser.compute_gradients(self.loss, [self.image])
        self.train = optimiser.apply_gradients([(tf.sign(gradient), self.image)], self.steps)

    def perturb(self, x, y, sess):
        sess.run(self.image.initializer)
        sess.run(self.project, {self.clean: x})
        for _ in range(10):
            sess.run(self.train, {self.label: y, self.smooth: sess.run(self.defended)})
            sess.run(self.project, {self.clean: x})
        return sess.run(self.image)


def variable_and_separate_defence(images, labels):
    images[:] = 0.1 + 0.8 * images  # The attack then starts at `x - eps` in every pixel.
    model = Classifier(logits_of)
    raw = tf.placeholder(tf.float32, [1, 28, 28, 1])
    defence = rounded(raw)
    attack = VariableAttack(EPS)
    results = []
    correct = 0
    with new_session() as sess:
        for image, label in zip(images, labels, strict=True):
            adversarial = attack.perturb(image[None], [label], sess)
            defended = sess.run(defence, {raw: adversarial})
            correct += sess.run(model.predictions, {model.x: defended})[0] == label
            results.append(adversarial)
    return correct / 32, np.concatenate(results)


class MinimumNormAttack:
    """Minimises the L2 distance and a margin in tanh space, as Carlini and Wagner do."""

    def __init__(self, shape):
        modifier = tf.Variable(tf.zeros(shape))
        self.start = tf.Variable(tf.zeros(shape))
        self.mask = tf.Variable(tf.zeros([shape[0], 10]))
        self.image = tf.tanh(modifier + self.start) * 0.5 + 0.5
        self.logits = logits_of(self.image)
        clean = tf.tanh(self.start) * 0.5 + 0.5
        self.distance = tf.reduce_sum(tf.square(self.image - clean), [1, 2, 3])
        rival = tf.reduce_max((1 - self.mask) * self.logits - 1e4 * self.mask, 1)
        margin = tf.maximum(0.0, tf.reduce_sum(self.mask * self.logits, 1) - rival)
        loss = tf.reduce_sum(self.distance + margin)
        self.train = tf.train.AdamOptimizer(0.3).minimize(loss, var_list=[modifier])

    def attack(self, images, labels, sess):
        best = np.zeros_like(images)
        best_distance = np.full(len(images), np.inf)
        images = np.arctanh((2 * images - 1) * 0.999999)
        self.start.load(images, sess)
        self.mask.load(np.eye(10)[labels], sess)
        for _ in range(40):
            _, distance, logits, image = sess.run(
                [self.train, self.distance, self.logits, self.image]
            )
            is_better = (logits.argmax(1) != labels) & (distance < best_distance)
            is_taken = is_better | np.isinf(best_distance)
            best[is_taken] = image[is_taken]
            best_distance[is_better] = distance[is_better]
        return best


def minimum_norm(images, labels):
    model = Classifier(logits_of)
    attack = MinimumNormAttack(images.shape)
    with new_session() as sess:
        adversarial = attack.attack(images, labels, sess)
        correct = sess.run(model.num_correct, {model.x: adversarial, model.y: labels})
    return correct / 32, adversarial


def loop_in_the_graph(images, labels):
    x = tf.placeholder(tf.float32, [None, 28, 28, 1])
    logits_of(x)

    def step(point):
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits_of(point))
        return point + EPS / 4 * tf.sign(tf.gradients(loss, point)[0])

    result = tf.while_loop(lambda _: True, step, [x], maximum_iterations=4)
    with new_session() as sess:
        return None, sess.run(result, {x: images})


def saliency(images, labels):
    model = Classifier(logits_of)
    with new_session() as sess:
        return None, sess.run(model.gradient, {model.x: images, model.y: labels})


np.random.seed(0)
run_each(globals())
