"""`ioaf run` gives a library's attack in TensorFlow or JAX a true accuracy, and follows it up."""

import numpy as np
import pytest
from evaluating import linear_layer, set_up, truly_robust
from running import ioaf_run
from subjects import write

from ioaf_adapters import cli

EPS = 0.03
NETS = """
    import jax, keras, numpy as np

    kernel, bias = np.load("linear.npz").values()

    def in_keras():
        model = keras.Sequential(
            [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)]
        )
        model.set_weights([kernel, bias])
        return model

    def in_jax():
        return jax.jit(lambda x: x.reshape(len(x), -1) @ kernel + bias)
"""
SCRIPT = f"""
    import foolbox, jax, nets, numpy as np, tensorflow as tf
    from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method

    x, y = np.load("digits.npz").values()
    x = x[..., None].astype("f") / 255
    model = nets.in_keras()
    box = dict(clip_min=0, clip_max=1)

    def fgsm(rows):
        return fast_gradient_method(model, x[rows], {EPS}, np.inf, y=y[rows], **box)

    def accuracy(model, points):
        return np.mean(np.argmax(model(points), 1) == y)

    points = np.concatenate([fgsm(slice(0, 20)), fgsm(slice(20, 40))])
    print(f"robust accuracy: {{accuracy(model, points):.1%}}")

    network = nets.in_jax()
    pgd = foolbox.attacks.LinfPGD(steps=30, rel_stepsize=0.2, random_start=False)
    wrapped = foolbox.JAXModel(network, (0, 1))
    _, points, _ = pgd(wrapped, jax.numpy.asarray(x), jax.numpy.asarray(y), epsilons={EPS})
    print(f"robust accuracy: {{accuracy(network, jax.numpy.round(points)):.1%}}")

    points = fast_gradient_method(model, x, {EPS} / 2, np.inf, y=y, **box)
    np.save("unscored.npy", accuracy(model, points))

    changed = nets.in_keras()
    fast_gradient_method(lambda x: changed(x), x, {EPS}, np.inf, y=y, **box)
    changed.set_weights([2 * nets.kernel, nets.bias])
"""


def messages(evaluation):
    return " ".join(finding["message"] for finding in evaluation["findings"])


def test_the_accuracies_say_who_scored_them_and_are_repaired_and_proved(project):
    x, y = set_up(project, range(40))
    layer = linear_layer()
    np.savez("linear.npz", kernel=layer.weight.numpy().T, bias=layer.bias.numpy())
    write(project / "nets.py", NETS)
    options = ["--repair", "--proof", "proof.npz"]
    done, report = ioaf_run(project, *options, "script.py", script=SCRIPT)
    assert done.returncode == 0, done.stderr[-3000:]
    stated, defended, unscored, changed = report["evaluations"]
    printed = [line.split()[-1] for line in done.stdout.splitlines()]
    truth = pytest.approx(np.mean(truly_robust(x, y, EPS)))

    assert stated["scored_by"] == "program"
    assert f"{stated['accuracy']['reported']:.1%}" == printed[0]
    assert stated["accuracy"]["repaired"] == truth

    assert defended["scored_by"] != "program" and defended["verdict"] != "no_known_failure"
    assert f"{defended['accuracy']['reported']:.1%}" != printed[1]
    assert "prints another accuracy" in messages(defended)
    assert defended["accuracy"]["repaired"] == truth

    assert unscored["scored_by"] == "ioaf" and "another accuracy" not in messages(unscored)
    assert unscored["accuracy"]["reported"] == pytest.approx(np.load("unscored.npy"))

    assert "--repair was not done: ValueError: the program has changed" in messages(changed)

    verify = ["verify", "proof.npz", "nets.py:in_keras", "digits.npz", "--name", "Sequential #1"]
    assert cli.main(verify) == 0
