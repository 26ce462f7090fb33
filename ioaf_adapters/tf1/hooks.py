"""Hooks TensorFlow's sessions, and its builder of gradients.

A session is run through `Session.run`, which `Tensor.eval` calls too, or through a callable, as
Keras does. Both come to `watching.run` as a `Run`. This module does not import that, and with it
PyTorch, until the program runs a session.
"""

import sys
from functools import wraps
from importlib import import_module
from typing import Any

from ..evaluation.session import Watching
from . import gradients
from .failures import reported
from .run import Run
from .wiring import GraphTensor


def install(_: Any, watching: Watching) -> None:
    """Install the hooks for good."""
    session_class = sys.modules["tensorflow.python.client.session"].BaseSession
    _hook_runs(session_class, watching)
    _hook_callables(session_class, watching)
    _hook_gradients(sys.modules["tensorflow.python.ops.gradients_util"], watching)


def _watched(run: Run, watching: Watching) -> list[Any]:
    import_module("torch")  # Our hook on that import must not run while our core is half loaded.
    from .watching import watched

    return watched(run, watching)


def _hook_runs(session_class: Any, watching: Watching) -> None:
    original = session_class._do_run

    @wraps(original)
    def do_run(
        session: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
    ) -> Any:
        def execute(further: list[GraphTensor]) -> Any:
            return original(session, handle, targets, [*fetches, *further], feeds, *rest)

        fed = {reference.deref(): value for reference, value in feeds.items()}
        run = Run(session, fetches, targets, fed, execute, is_followed=handle is None)
        return _watched(run, watching)

    session_class._do_run = do_run


def _hook_callables(session_class: Any, watching: Watching) -> None:
    original = session_class._make_callable_from_options

    @wraps(original)
    def make_callable(session: Any, options: Any) -> Any:
        by_further_names = {(): original(session, options)}
        element = session.graph.as_graph_element
        fetches = list(map(element, options.fetch))
        targets = list(map(element, options.target))
        fed = list(map(element, options.feed))

        def call(*values: Any, **kwargs: Any) -> Any:
            def execute(further: list[GraphTensor]) -> Any:
                names = tuple(tensor.name for tensor in further)
                if names not in by_further_names:
                    extended = type(options)()
                    extended.CopyFrom(options)
                    extended.fetch.extend(names)
                    by_further_names[names] = original(session, extended)
                return by_further_names[names](*values, **kwargs)

            feeds = dict(zip(fed, values, strict=False))
            is_followed = not options.tensor_connection
            return _watched(Run(session, fetches, targets, feeds, execute, is_followed), watching)

        return call

    session_class._make_callable_from_options = make_callable


def _hook_gradients(module: Any, watching: Watching) -> None:
    original_build = module._GradientsHelper
    original_get = module._GetGrad

    @wraps(original_build)
    def build(losses: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if "src_graph" in kwargs:  # TensorFlow itself differentiates a function.
            return original_build(losses, sources, *args, **kwargs)
        results, table = gradients.build(original_build, losses, sources, *args, **kwargs)
        with reported(watching):
            gradients.note(losses, sources, results, table)
        return results

    @wraps(original_get)
    def get(table: Any, *args: Any) -> Any:
        gradients.note_table(table)
        return original_get(table, *args)

    module._GradientsHelper = build
    module._GetGrad = get
