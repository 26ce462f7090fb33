"""The live state of one intercepted call, and the stand-in that taps a model."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt
from torch import Tensor

from ..tracing.call import Call, Method
from ..tracing.goal import Goal
from ..tracing.model import as_scores, as_tensor
from ..tracing.recorder import Recorder
from ..tracing.thrift import Thrift
from . import norms


class Watch:
    """Holds one `Call` for each result that the library will return, usually one.

    With `guessing`, the calls are guesses at the norm of a single result. All of them hear every
    query, and `settle` keeps the one that fits.

    While `busy`, all hooks stand aside: the model is running, or we are. A defence that uses
    an attack library inside its forward pass is not the attack under watch.
    """

    def __init__(self, *calls: Call, guessing: bool = False) -> None:
        self.calls = calls
        self.guessing = guessing
        self.recorders: list[Recorder] = []
        self.part: int | None = None  # the one call that hears the queries, if not all do
        self.busy = False
        self.thrifts: list[Thrift] = []  # under early_stop, one for each recorder
        self.ending: Callable[[Tensor], Any] | None = None  # makes a result, to end the call early
        self.fixable = True  # whether the result has a place for the best points
        self.error: Exception | None = None

    @property
    def recorder(self) -> Recorder:
        return self.audience[0]

    @property
    def audience(self) -> list[Recorder]:
        return self.recorders if self.part is None else [self.recorders[self.part]]

    @property
    def listening(self) -> bool:
        return bool(self.recorders) and not self.busy and self.error is None

    def returned(self, result: Any) -> list[Tensor]:
        """The points in the library's result, for each call."""
        return [as_tensor(result)]

    def settle(self, result: Any) -> list[Tensor]:
        """End the recording, and give the points that the library returned for each recorder."""
        results = self.returned(result)
        self._finish(results[0])
        return results

    def abandon(self) -> None:
        """End the recording of a call that raised."""
        self._finish(self.calls[0].threat.clean)

    def _finish(self, returned: Tensor) -> None:
        if self.guessing:
            threats = [each.call.threat for each in self.recorders]
            self.recorders = [self.recorders[norms.fitting(threats, returned)]]
        for recorder in self.recorders:
            recorder.finish()

    def observe(self, points: Any, output: Any, step: bool) -> None:
        points = as_tensor(points)
        scores = as_scores(output, len(points))
        for recorder in self.audience:
            recorder.observe(points, scores, step)

    def visit(self, points: Any, step: bool = False) -> None:
        with self.paused():
            for recorder in self.audience:
                recorder.visit(as_tensor(points), step)

    def aim(self, goal: Goal) -> None:
        for recorder in self.recorders:
            recorder.aim(goal)

    def spare(self, model: Callable[[Any], Any], points: Any) -> Any:
        """Call the model; under `early_stop`, on the unbroken rows only."""
        return self.thrifts[self.part or 0](model, points) if self.thrifts else model(points)

    def query(self, model: Callable[..., Any], points: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model once, and record the query."""
        if not self.listening:
            return model(points, *args, **kwargs)
        with self.paused():
            output = self.spare(lambda rows: model(rows, *args, **kwargs), points)
            with self.guarded():
                self.observe(points, output, takes_gradient(points))
        return output

    @contextmanager
    def run(self, samples: Tensor | None, method: Method | None) -> Iterator[None]:
        audience = self.audience
        for recorder in audience:
            recorder.open_run(samples, method)
        try:
            yield
        finally:
            for recorder in audience:
                recorder.close_run()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error of ours ends the recording, and not the attack."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error


def takes_gradient(points: Any) -> bool:
    return bool(getattr(getattr(points, "raw", points), "requires_grad", False))


class StandIn(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model in all but its call, which goes through `query(model, *args)`. Copies are real."""

    def __init__(self, model: Any, query: Callable[..., Any]) -> None:
        super().__init__(model)
        self._self_query = query

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return self.__wrapped__(**kwargs)
        return self._self_query(self.__wrapped__, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return StandIn(self.__wrapped__.forward, self._self_query)(*args, **kwargs)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def genuine(model: Any) -> Any:
    return model.__wrapped__ if type(model) is StandIn else model


def visiting(model: Any, visit: Callable[[Tensor], None]) -> Any:
    """The model for a rerun: it shows `visit` each point at which a gradient is taken."""

    def query(model: Any, points: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_gradient(points):
            visit(getattr(points, "raw", points))
        return model(points, *args, **kwargs)

    return StandIn(model, query)
