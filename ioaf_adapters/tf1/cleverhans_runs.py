"""Has an attack of CleverHans measured, after a session has computed its result.

The library states the threat model, so the attack becomes a `Call` as any library's does. Its
steps stay inside the graph, so we see only its results. How the program then scores those is seen
like any other pass of a model (see `queries.py`).
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..adapters import reading
from ..adapters.hooks import NotCovered
from ..adapters.interceptor import Interceptor
from ..adapters.registry import integrations, model_wrappers
from ..core import Goal, Model, Threat, as_tensor, unwatched
from ..core.bytecode.frames import stack_from
from ..evaluation.grouping import Source
from ..evaluation.identity import call_site
from ..evaluation.session import Watching
from ..evaluation.watched_call import WatchedCall
from ..recording import Call, Fix, Method
from ..reporting.wording import TRAINING
from .cleverhans_graphs import Generated, TensorName
from .passes import RunContents
from .queries import ValueOf
from .replay import Unsupported
from .run import Run
from .session_models import SessionModels
from .wiring import GraphTensor

# Each attack has its norm, or else the name of the setting that states it.
_WITHIN_EPS: dict[str, float | str] = {
    "FastGradientMethod": "ord",
    "ProjectedGradientDescent": "ord",
    "MomentumIterativeMethod": "ord",
    "SparseL1Descent": 1,
    "SPSA": math.inf,
}
_MINIMUM_NORM: dict[str, float | str] = {
    "CarliniWagnerL2": 2,
    "DeepFool": 2,
    "LBFGS": 2,
    "ElasticNetMethod": 1,
    "HopSkipJumpAttack": "constraint",
}
_TRAINED_ON = (
    "the same run of the session trains on the results, so they are neither checked nor fixed"
)
_PASSED_THROUGH = ("cleverhans", "tensorflow", "tf_keras")

_running: list[Sequence[Generated]] = []


@contextmanager
def during(attacks: Sequence[Generated]) -> Iterator[None]:
    """Note that a session computes these attacks in the block."""
    _running.append(attacks)
    try:
        yield
    finally:
        _running.remove(attacks)


def is_within_attack() -> bool:
    """Return whether an attack makes this run. Some do so from a `py_func`, in any thread."""
    if not any(_running):
        return False
    modules = (frame.f_globals.get("__name__") for frame in stack_from(sys._getframe()))
    return "tensorflow.python.ops.script_ops" in modules


def without_padding(value: np.ndarray) -> np.ndarray:
    """Return the rows of a batch that count, if the library's `model_eval` is making this run.

    That fills up its last batch with earlier samples or with zeros, and ignores their outcomes.
    """
    if "cleverhans.utils_tf" in sys.modules:
        for frame in stack_from(sys._getframe()):
            if frame.f_code is sys.modules["cleverhans.utils_tf"].model_eval.__code__:
                is_batch = np.shape(value)[:1] == frame.f_locals["X_cur"].shape[:1]
                return value[: frame.f_locals["cur_batch_size"]] if is_batch else value
    return value


def needed_tensors(attack: Generated, run: Run, contents: RunContents) -> list[GraphTensor]:
    """Return the attack's inputs, its result and its settings, as far as the run has them."""
    names = [attack.inputs, attack.result]
    names += [value.name for value in attack.settings.values() if isinstance(value, TensorName)]
    graph = run.session.graph
    return [
        tensor
        for tensor in map(graph.get_tensor_by_name, names)
        if tensor in run.feeds or (tensor.op in contents.executed and graph.is_fetchable(tensor.op))
    ]


def measure(
    attack: Generated,
    run: Run,
    contents: RunContents,
    models: SessionModels,
    value_of: ValueOf,
    watching: Watching,
) -> None:
    """Add the attack's results in this run to the report."""
    values = {}
    if not contents.is_training:
        values = {tensor.name: value_of(tensor) for tensor in needed_tensors(attack, run, contents)}
    version = integrations()["cleverhans"].packages[0].version()
    batch = values.get(attack.inputs, run.feeds.get(_tensor(run, attack.inputs), ()))
    site = call_site(*_PASSED_THROUGH)
    source = Source("cleverhans", version, site, model_wrappers(), attack.name, len(batch))
    watched = WatchedCall(source, *watching)
    with unwatched(), watched.guarded():
        try:
            if contents.is_training:
                watched.skip(TRAINING, _TRAINED_ON)
            elif len(batch) or attack.inputs not in values:
                labels = _labels_in_scoring(attack, contents, value_of)
                call = _call(attack, values, labels, _model(attack, run, contents, models))
                is_fixable = _is_only_fetched(_tensor(run, attack.result), run, contents)
                _finish(watched, call, values[attack.result], is_fixable=is_fixable)
        except (NotCovered, Unsupported) as reason:
            watched.skip("not-covered", str(reason))
    watched.conclude()


def _finish(watched: WatchedCall, call: Call, result: np.ndarray, *, is_fixable: bool) -> None:
    def write_back(_: object, fixes: list[Fix]) -> None:
        changed = fixes[0].changed.numpy()
        result[changed] = fixes[0].points.numpy()[changed]

    interceptor = Interceptor(call)
    interceptor.is_path_hidden = True
    interceptor.start(watched)
    if interceptor.recorders:
        with watched.checking():
            interceptor.recorder.predict_labels()
            interceptor.finish(
                watched, result.copy(), write_back if is_fixable else None, unwatched
            )


def _tensor(run: Run, name: str) -> GraphTensor:
    return run.session.graph.get_tensor_by_name(name)


def _is_only_fetched(result: GraphTensor, run: Run, contents: RunContents) -> bool:
    """Return whether the program gets the result, and the run has computed nothing from it."""
    return result in run.fetches and contents.executed.keys().isdisjoint(result.consumers())


def _model(attack: Generated, run: Run, contents: RunContents, models: SessionModels) -> Model:
    if attack.model is None:
        raise NotCovered("we saw it call no model, so there is nothing to measure")
    points, scores = (_tensor(run, name) for name in attack.model)
    module = models.model(run.session, (points, scores), contents.wiring, run.feeds)
    return Model(module, module)


def _labels_in_scoring(
    attack: Generated, contents: RunContents, value_of: ValueOf
) -> np.ndarray | None:
    """Return the labels with which the same run compares its predictions for the result."""
    for found in contents.passes:
        for judgement in found.judgements:
            if found.points.name == attack.result and judgement.labels is not None:
                return value_of(judgement.labels)
    return None


def _call(
    attack: Generated, values: dict[str, np.ndarray], scored_labels: np.ndarray | None, model: Model
) -> Call:
    """Read the attack's settings, given the `values` of its tensors.

    An attack without labels moves away from the model's predictions. Its accuracy is then that on
    the `scored_labels`, if the program has any.
    """
    if not values.keys() >= {attack.inputs, attack.result}:
        raise NotCovered(
            "it runs inside a loop or a branch of the graph, whose values we cannot see"
        )
    settings = {
        name: values.get(value.name) if isinstance(value, TensorName) else value
        for name, value in attack.settings.items()
    }
    threat = _threat(attack, settings, values[attack.inputs])
    model.batch_size = len(threat.clean)
    targets = settings.pop("y_target")
    given_labels = settings.pop("y")
    labels = next((y for y in (targets, given_labels, scored_labels) if y is not None), None)
    goal = None
    if labels is not None:
        goal = Goal(reading.labels(np.array(labels, ndmin=1)), targeted=targets is not None)
    return Call(
        attack=attack.name,
        settings=reading.plain(settings),
        model=model,
        threat=threat,
        goal=goal,
        labels_predicted=goal is None,
        methods=(Method("unseen", unbounded=threat.minimal),),
        keeps_successes=bool(settings.get("confidence")),
    )


def _threat(attack: Generated, settings: dict[str, Any], inputs: np.ndarray) -> Threat:
    norms = _WITHIN_EPS | _MINIMUM_NORM
    kind = next((name for name in attack.lineage if name in norms), None)
    if kind is None:
        raise NotCovered("we do not know the threat model of this attack")
    norm: Any = norms[kind]
    if isinstance(norm, str):
        norm = str(settings[norm]).removeprefix("l")
    clean = as_tensor(np.array(inputs))
    low, high = (_number(settings.get(edge)) for edge in ("clip_min", "clip_max"))
    low, high = reading.box(low, high, clean)
    if kind in _MINIMUM_NORM:
        return Threat(clean, reading.order(norm), math.inf, low, high, minimal=True)
    eps = settings["epsilon"] if settings["eps"] is None else settings["eps"]
    return Threat(clean, reading.order(norm), reading.bound(_number(eps), clean), low, high)


def _number(value: Any) -> Any:
    """Return a scalar as the number that was written, even if it has passed through float32."""
    return float(str(value)) if value is not None and not np.ndim(value) else value
