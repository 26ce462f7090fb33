"""Accounts for the input gradients that a program takes in TensorFlow 2 or JAX, under `ioaf run`.

We do not audit hand-written attacks in these frameworks, but none may vanish from the report.
`in_tensorflow` and `in_jax` intercept the ways of taking a gradient, `weights` tells a gradient for
weights from one for inputs, and `account` lists the latter at the user's line.

The hooks only read shapes and names, and never change what is computed or compiled. These modules
import PyTorch only once the program has taken an input gradient.
"""
