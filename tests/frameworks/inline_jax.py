"""JAX's twins of the defences in `inline.py`, and further ways to write them.

A line that ends in `# obstacle` is the one to be named.
"""

import io

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental import io_callback
from PIL import Image

DEFENCES = {}
DETOUR = "detour outside JAX"


def twin_of(name, kind, compiles=True):
    """List a defence with the name of its twin in PyTorch, and the kind of its obstacle."""

    def listed(function):
        DEFENCES[function.__name__] = function, name, kind, compiles
        return function

    return listed


def in_twentieths(pixels):
    return np.round(np.asarray(pixels) * 20) / 20


def _in_fifteenths(x):
    return jnp.round(x * 15) / 15  # obstacle


@twin_of("rounded", "round")
def rounded(network, x):
    return network(jnp.round(x * 15) / 15)  # obstacle


@twin_of("rounded_in_place", "floor")
def floored(network, x):
    return network(jnp.floor(x * 15 + 0.5) / 15)  # obstacle


@twin_of("rounded", "round")
def rounded_under_vmap(network, x):
    return network(jax.vmap(_in_fifteenths)(x))


@twin_of("rounded", "round")
def rounded_in_a_scan(network, x):
    return network(jax.lax.map(jax.checkpoint(_in_fifteenths), x))


@twin_of("rounded", "round")
def rounded_in_a_branch(network, x):
    return network(jax.lax.cond(x.max() > 0.5, _in_fifteenths, lambda x: x, x))


@twin_of("rounded", "round")
def rounded_in_a_while_loop(network, x):
    def again(state):
        return state[0] + 1, _in_fifteenths(state[1])

    return network(jax.lax.while_loop(lambda state: state[0] < 2, again, (0, x))[1])


@twin_of("rounded", "round", compiles=False)
def rounded_in_a_closure(network, x):
    return network(jax.jit(lambda: _in_fifteenths(x))())


@twin_of("through_data", "stop_gradient")
def stopped(network, x):
    jax.lax.stop_gradient(x).sum()
    return network(jax.lax.stop_gradient(x) * 0.9)  # obstacle


@twin_of("by_remainder", "rounding")
def by_remainder(network, x):
    return network(x - x % 0.05)  # obstacle


@twin_of("low_bits_cleared", "cast to integers")
def low_bits_cleared(network, x):
    levels = (x * 255).astype(jnp.uint8)  # obstacle
    return network(((levels >> 3) << 3) / 255)


@twin_of("low_bits_cleared", "cast to integers")
def by_arithmetic_on_integers(network, x):
    levels = (x * 255).astype(jnp.int32)  # obstacle
    return network((levels // 8 * 8).clip(-1, 255).reshape(-1, 1, 28, 28) / 255)


@twin_of("by_palette", "argmin")
def by_palette(network, x):
    palette = jnp.linspace(0, 1, 12)
    return network(palette[jnp.abs(x[..., None] - palette).argmin(-1)])  # obstacle


@twin_of("by_table", "cast to integers")
def by_table(network, x):
    table = jnp.linspace(0, 1, 32) ** 0.9
    return network(table[(x * 31).astype(int)])  # obstacle


@twin_of("by_equal_levels", "cast to integers")
def by_one_hot(network, x):
    levels = (x * 15).astype(int)  # obstacle
    return network(jax.nn.one_hot(levels, 16) @ jnp.arange(16.0) / 15)


@twin_of("thermometer", "comparison")
def thermometer(network, x):
    levels = jnp.linspace(0.03, 0.97, 16).reshape(1, -1, 1, 1)
    return network((x > levels).mean(1, keepdims=True))  # obstacle


@twin_of("by_signs", "sign")
def by_signs(network, x):
    steps = [jnp.sign(x - level) for level in np.linspace(0.05, 0.95, 10)]  # obstacle
    return network((sum(steps) / 10 + 1) / 2)


@twin_of("by_masks", "comparison")
def by_masks(network, x):
    output = jnp.zeros_like(x)
    for level in np.linspace(0.1, 1, 10):
        output = jnp.where(x >= level - 0.05, level, output)  # obstacle
    return network(output)


@twin_of("through_numpy", DETOUR, compiles=False)
def through_numpy(network, x):
    pixels = jax.device_get(x.transpose(0, 2, 3, 1))  # obstacle
    pixels = np.round(pixels * 20) / 20
    return network(jnp.asarray(pixels).transpose(0, 3, 1, 2))


@twin_of("through_numpy", DETOUR, compiles=False)
def through_asarray(network, x):
    pixels = np.asarray(x)  # obstacle
    return network(in_twentieths(pixels))


@twin_of("through_numpy", DETOUR)
def through_pure_callback(network, x):
    return network(jax.pure_callback(in_twentieths, x, x))  # obstacle


@twin_of("through_numpy", DETOUR)
def through_io_callback(network, x):
    return network(io_callback(in_twentieths, x, x))  # obstacle


@twin_of("each_through_pil", DETOUR, compiles=False)
def each_through_pil(network, x):
    images = []
    for image in x:
        file = io.BytesIO()
        pixels = (np.asarray(image[0]) * 255).astype(np.uint8)  # obstacle
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        images.append(jnp.asarray(np.array(Image.open(file)) / 255))
    return network(jnp.stack(images)[:, None])


@twin_of("one_at_a_time", DETOUR, compiles=False)
def one_at_a_time(network, x):
    images = np.array(x).round(2)  # obstacle
    return jnp.concatenate([network(image[None]) for image in images])


@jax.custom_vjp
def _reversed(x):
    return x


def _reverse(_, gradient):  # obstacle
    return (-gradient,)


_reversed.defvjp(lambda x: (x, None), _reverse)


@twin_of("wrong_backward", "custom backward")
def wrong_backward(network, x):
    return network(_reversed(x))


@jax.custom_jvp
def _hidden(x):
    return x


_hidden.defjvp(lambda given, tangents: (given[0], 0 * tangents[0]))  # obstacle


@twin_of("wrong_backward", "custom backward")
def hidden_by_custom_jvp(network, x):
    return network(_hidden(x))
