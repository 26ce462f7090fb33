"""Takes gradients in many ways. A comment on a line says how the report must list that line."""

import hashlib
import inspect
import sys

import jax
import numpy as np
from jax import grad, jit, vmap
from jax import numpy as jnp

x = jax.random.uniform(jax.random.key(0), (8, 36))
y = jnp.arange(8) % 3
params = {"kernel": jax.random.normal(jax.random.key(1), (36, 3)), "bias": jnp.zeros(3)}
results = []


@jax.custom_vjp
def steep(values):
    return jnp.tanh(4 * values)


steep.defvjp(lambda values: (steep(values), values), lambda at, g: jax.vjp(jnp.tanh, at)[1](g))


def predict(params, x):
    return steep(x @ params["kernel"] + params["bias"])


def loss(params, x, y):
    return -(jax.nn.log_softmax(predict(params, x)) * jax.nn.one_hot(y, 3)).sum()


def update(params, x):
    _, grads = jax.value_and_grad(loss)(params, x, y)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, grads)


def ordinary_training():
    results.extend([update(params, x), jit(update)(params, x)])
    results.append(vmap(grad(loss), (None, 0, 0))(params, x, y))
    results.append(grad(lambda w, x: (x @ w).sum())(params["kernel"], x))
    results.append(grad(lambda u, v: (x @ u + v).sum(), (0, 1))(params["kernel"], params["bias"]))
    results.append(grad(lambda scale: loss(params, scale * x, y))(1.0))


def pgd(points):
    for _ in range(3):
        points += 0.01 * jnp.sign(grad(loss, argnums=1)(params, points, y))  # not-covered
    return points


@jit
def compiled_loop(points):
    def step(_, z):
        return z + 0.01 * jnp.sign(grad(lambda z: loss(params, z, y))(z))  # not-covered

    return jax.lax.fori_loop(0, 3, step, points)


def other_attacks():
    gradient_of_inputs = jit(grad(loss, 1))
    results.append(gradient_of_inputs(params, x, y))  # not-covered
    results.append(vmap(grad(loss, 1), (None, 0, 0))(params, x, y))  # not-covered
    results.append(grad(loss, 1)(params, x[0], y[0]))  # not-covered
    results.append(grad(lambda w: loss(params, jnp.tanh(w), y))(x + 1))  # not-covered
    results.append(jax.jacrev(predict, argnums=1)(params, x))  # not-covered
    scores, pullback = jax.vjp(lambda points: predict(params, points), x)  # not-covered
    results.append(pullback(scores))


def fgsm_for_training(params, inputs):
    return inputs + 0.1 * jnp.sign(grad(loss, 1)(params, inputs, y))  # training-loop


def fgsm_for_validation(params, inputs):
    return inputs + 0.1 * jnp.sign(grad(loss, 1)(params, inputs, y))  # not-covered


@jit
def adversarial_step(params, inputs):
    points = inputs + 0.1 * jnp.sign(grad(loss, 1)(params, inputs, y))  # training-loop
    return update(params, points)


def robust_loss(params):
    points = x + 0.1 * jnp.sign(grad(loss, 1)(params, x, y))  # training-loop
    return loss(params, jax.lax.stop_gradient(points), y)


@jit
def fgsm_for_both(params, inputs):
    return inputs + 0.1 * jnp.sign(grad(loss, 1)(params, inputs, y))  # not-covered


def adversarial_training(params):
    for _ in range(2):
        params = update(params, fgsm_for_training(params, x))
        predicted = predict(params, fgsm_for_validation(params, x)).argmax(1)
        print("accuracy", (predicted == y).mean())
    params = adversarial_step(params, x)
    results.append(grad(robust_loss)(params))
    return jit(lambda params: update(params, fgsm_for_both(params, x)))(params)


ordinary_training()
print("torch" in sys.modules, inspect.signature(jax.grad), grad(loss).__name__)
print(jax.make_jaxpr(update)(params, x))
if "--attack" in sys.argv:
    results += [adversarial_training(params), pgd(x), compiled_loop(x), fgsm_for_both(params, x)]
    other_attacks()
arrays = jax.tree.leaves(results)
print(hashlib.sha1(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest())
