"""Notes each attack that CleverHans 3.1 adds to a graph, with its settings and the attacked model.

Such an attack does not run when it is called. Its `generate` adds it to the graph, and it runs
whenever a session computes the result. `cleverhans_runs.py` then has it measured.

The notes hold the names of tensors, so that they keep no graph alive. An attack of a class that we
do not know is not noted, and its gradients count as those of a hand-written attack.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..evaluation.session import Watching
from ..patching.replacements import Replacements
from .failures import reported


@dataclass(frozen=True)
class TensorName:
    """Stands for a setting that is a tensor, whose value only a run tells."""

    name: str


@dataclass(frozen=True, eq=False)
class Generated:
    """One attack in a graph. It computes the tensor `result` from `inputs`, with its `operations`.

    `lineage` names those of its classes that are the library's. `model` has the points and the
    scores of one of its calls of the model, if it has made any.
    """

    name: str
    lineage: tuple[str, ...]
    inputs: str
    result: str
    operations: frozenset[str]
    settings: dict[str, Any]
    model: tuple[str, str] | None


class _Building(threading.local):
    model_calls: list[tuple[Any, Any]] | None = None  # This is a list while `generate` runs.


_building = _Building()
_by_graph: WeakKeyDictionary[Any, list[Generated]] = WeakKeyDictionary()


def attacks_in(graph: Any) -> list[Generated]:
    return _by_graph.get(graph, [])


def install(module: Any, watching: Watching) -> None:
    """Hook the library for good, once it has defined the base class of its attacks."""
    replacements = Replacements()
    replacements.wrap_methods(module.Attack, "generate", partial(_generate, watching))
    for method in ("get_logits", "get_probs"):
        replacements.wrap_methods(sys.modules["cleverhans.model"].Model, method, _call_model)


def _call_model(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    scores = original(*args, **kwargs)
    if _building.model_calls is not None and len(args) > 1:
        _building.model_calls.append((args[1], scores))
    return scores


def _generate(watching: Watching, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Add the attack to the graph. One that is nested in another belongs to that."""
    graph = getattr(args[1] if len(args) > 1 else kwargs.get("x"), "graph", None)
    lineage = tuple(cls.__name__ for cls in type(args[0]).__mro__ if _is_stock_attack(cls))
    if _building.model_calls is not None or graph is None or not lineage:
        return original(*args, **kwargs)
    earlier_operations = len(graph.get_operations())
    model_calls: list[tuple[Any, Any]] = []
    _building.model_calls = model_calls
    try:
        result = original(*args, **kwargs)
    finally:
        _building.model_calls = None
    with reported(watching):
        arguments = inspect.signature(original).bind(*args, **kwargs)
        arguments.apply_defaults()
        attack, inputs, *_ = arguments.arguments.values()
        generated = Generated(
            name=type(attack).__name__,
            lineage=lineage,
            inputs=inputs.name,
            result=result.name,
            operations=frozenset(
                added.name for added in graph.get_operations()[earlier_operations:]
            ),
            settings=_settings(attack, arguments),
            model=_plainest_call(model_calls, graph),
        )
        _by_graph.setdefault(graph, []).append(generated)
    return result


def _is_stock_attack(cls: type) -> bool:
    return cls.__module__.startswith("cleverhans.attacks.") and cls.__name__ != "Attack"


def _settings(attack: Any, arguments: inspect.BoundArguments) -> dict[str, Any]:
    """Return the settings. `parse_params` has put most into attributes of the same names."""
    names = inspect.signature(attack.parse_params).parameters
    settings = {name: vars(attack)[name] for name in names if name in vars(attack)}
    given = dict(list(arguments.arguments.items())[2:])
    keywords = given.pop("kwargs", {})
    settings |= given
    for name in ("y", "y_target"):  # Some attacks put labels of their own making there.
        settings[name] = given.get(name, keywords.get(name))
    return {
        name: TensorName(value.name) if hasattr(value, "graph") else value
        for name, value in settings.items()
    }


def _plainest_call(calls: list[tuple[Any, Any]], graph: Any) -> tuple[str, str] | None:
    """Choose a call of the model. Logits and a batch of any size make our queries easiest."""

    def drawbacks(call: tuple[Any, Any]) -> tuple[bool, bool]:
        points, scores = call
        has_fixed_batch = bool(points.shape.ndims) and points.shape.as_list()[0] is not None
        return scores.op.type in ("Softmax", "Identity"), has_fixed_batch

    calls = [(points, scores) for points, scores in calls if scores.graph is graph]
    if not calls:
        return None
    points, scores = min(calls, key=drawbacks)
    return points.name, scores.name
