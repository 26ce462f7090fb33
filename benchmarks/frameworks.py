"""Measures what TensorFlow and JAX cost us: `python benchmarks/frameworks.py [CASE]`.

It needs both frameworks. Run it on an idle machine. These are the cases:

- `steps` times a gradient step through a back end against the framework's own.
- `watching` times each library's watched PGD against the bare one.
"""

import contextlib
import statistics
from functools import partial

import jax
import record
import tensorflow as tf
import timing
from timing import OPTIONS
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import zoo
from ioaf_adapters.core import Model, backend_for, isolated, state_of

# isort: split
import framework_drivers  # `timing` has put the folder of these two on the path.
import twins

BATCH_SIZE = 256
EPS = 0.1
STEPS = 100
ROUNDS = 5
TIMED_STEPS = 40
TITLES = {"tensorflow": "Keras", "jax": "JAX"}

STEPS_METHOD = (
    "A step is the input gradient of the cross-entropy on the zoo's `standard` CNN. A cell is the "
    "CPU time of our step, with its copies and its loss in PyTorch, divided by that of the same "
    "step written in the framework: under a `GradientTape` or `jax.grad`, around the model as it "
    f"is given. It is the median of {ROUNDS} rounds of {TIMED_STEPS} steps."
)
WATCHING_METHOD = (
    f"A cell is the CPU time of a watched attack divided by that of the bare attack: {STEPS} steps "
    f"of PGD, or of APGD in AutoAttack, on {BATCH_SIZE} digits and the zoo's `standard` CNN. "
    "Watching has the fix on, and the probes and the counter-attack off. With the default options, "
    "the cell is for a first call, which has the whole budget of both. Each is the median of "
    f"{ROUNDS} rounds, after one that compiles."
)


def digits(count):
    return tuple(part[:count] for part in zoo.mnist("test"))


def median_ratio(time_ours, time_bare):
    """Return the ratio of our time to that of the bare runs around it. A first run compiles."""
    time_ours()
    time_bare()
    ratios = []
    before = time_bare()
    for _ in range(OPTIONS.rounds or ROUNDS):
        ours = time_ours()
        after = time_bare()
        ratios.append(2 * ours / (before + after))
        before = after
    return statistics.median(ratios)


def step_in_tensorflow(model, x, y):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
    return tape.gradient(loss, x)


def step_in_jax(model, x, y):
    def loss(x):
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(model(x)), y[:, None], 1).sum()

    return jax.grad(loss)(x).block_until_ready()


def step_ratio(function, own_step, batch_size):
    x, y = digits(batch_size)
    backend = backend_for(function)
    model = Model.in_framework(backend, function, function)
    ours = partial(model.gradient, x, partial(functional.cross_entropy, target=y, reduction="sum"))
    own = partial(own_step, function, backend.array(x), backend.array(y))

    def time_of(step, context):
        return timing.timed(lambda: [step() for _ in range(TIMED_STEPS)], context)

    return median_ratio(
        partial(time_of, ours, partial(isolated, state_of(function), seed=0)),
        partial(time_of, own, contextlib.nullcontext),
    )


def steps(results):
    network = zoo.load("standard")
    in_keras = twins.in_keras(network)
    models = {
        "Keras": (in_keras, step_in_tensorflow),
        "Keras in a `tf.function`": (tf.function(lambda x: in_keras(x)), step_in_tensorflow),
        "JAX": (partial(*twins.jax_parts(network)), step_in_jax),
        "JAX under `jit`": (twins.in_jax(network), step_in_jax),
    }
    title = "A gradient step through a back end"
    for name, (function, own_step) in models.items():
        ratios = {
            f"batch {size}": step_ratio(function, own_step, size) for size in (16, BATCH_SIZE)
        }
        timing.add_row(results, title, STEPS_METHOD, name, ratios, target=1.3)


def watching(results):
    x, y = digits(BATCH_SIZE)
    table = record.Table(
        "Watched attacks in TensorFlow and JAX",
        WATCHING_METHOD,
        ["library, model", "watching", "default options"],
    )
    for library, framework in framework_drivers.PAIRS:
        model = framework_drivers.TWINS[framework](zoo.load("standard"))
        run = framework_drivers.prepared_pgd(
            library, framework, model, x, y, EPS, STEPS, art_batch=BATCH_SIZE
        )
        ratios = []
        for options in ({"probes": False}, {}):
            audit = partial(ioaf.audit, strict=True, progress=False, **options)
            ratios.append(
                median_ratio(partial(timing.timed, run, audit), partial(timing.timed, run))
            )
        name = f"{library}, {TITLES[framework]}"
        results.add_row(table, [name, *(f"{ratio:.2f}" for ratio in ratios)])
        results.check_target(f"at most 1.25: {name}", is_met=round(ratios[0], 2) <= 1.25)


CASES = {"steps": steps, "watching": watching}


def main():
    timing.start(timing.make_parser(__doc__, CASES, libraries=[]))
    tf.config.threading.set_intra_op_parallelism_threads(1)
    results = record.Results("frameworks", "TensorFlow and JAX", OPTIONS)
    timing.run_cases(CASES, results)
    results.finish()


if __name__ == "__main__":
    main()
