"""Builds one of the zoo's networks in Keras and in JAX, with the weights that it has in PyTorch.

Each twin takes digits of shape (n, 1, 28, 28), as the original does, and gives the same logits.
"""

from torch import nn


def _layers(network):
    return [module for module in network.modules() if not list(module.children())]


def _array(tensor):
    return tensor.detach().cpu().numpy()


def in_keras(network):
    """Return the twin as a Keras model."""
    import keras

    twin = keras.Sequential([keras.Input((1, 28, 28)), keras.layers.Permute((2, 3, 1))])
    for layer in _layers(network):
        if isinstance(layer, nn.Conv2d):
            twin.add(keras.layers.ZeroPadding2D(layer.padding))
            twin.add(keras.layers.Conv2D(layer.out_channels, layer.kernel_size, layer.stride))
            kernel = _array(layer.weight).transpose(2, 3, 1, 0)
            twin.layers[-1].set_weights([kernel, _array(layer.bias)])
        elif isinstance(layer, nn.Linear):
            twin.add(keras.layers.Dense(layer.out_features))
            twin.layers[-1].set_weights([_array(layer.weight).T, _array(layer.bias)])
        elif isinstance(layer, nn.Flatten):
            twin.add(keras.layers.Permute((3, 1, 2)))
            twin.add(keras.layers.Flatten())
        else:
            assert isinstance(layer, nn.ReLU), layer
            twin.add(keras.layers.ReLU())
    return twin


def jax_parts(network):
    """Return the twin as a function of its parameters and a batch, and those parameters."""
    import jax
    from jax import numpy as jnp

    plan = []
    parameters = []
    for layer in _layers(network):
        assert isinstance(layer, nn.Conv2d | nn.Linear | nn.Flatten | nn.ReLU), layer
        padding = [(width, width) for width in getattr(layer, "padding", ())]
        plan.append((type(layer).__name__, getattr(layer, "stride", None), padding))
        weights = layer.named_parameters()
        parameters.append({name: jnp.asarray(_array(weight)) for name, weight in weights})

    def apply(parameters, x):
        for (kind, stride, padding), weights in zip(plan, parameters, strict=True):
            if kind == "Conv2d":
                x = jax.lax.conv(x, weights["weight"], stride, padding)
                x = x + weights["bias"][:, None, None]
            elif kind == "Linear":
                x = x @ weights["weight"].T + weights["bias"]
            elif kind == "Flatten":
                x = x.reshape(len(x), -1)
            else:
                x = jax.nn.relu(x)
        return x

    return apply, parameters


def in_jax(network):
    """Return the twin as a compiled function of a batch."""
    import jax

    apply, parameters = jax_parts(network)
    return jax.jit(lambda x: apply(parameters, x))
