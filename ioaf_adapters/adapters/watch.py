"""The live state of one intercepted call, and the stand-in that taps a model."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt
from torch import Tensor

from ..tracing.call import Call, Method
from ..tracing.model import as_scores, as_tensor
from ..tracing.recorder import Recorder


class Watch:
    """Holds one `Call` for each result that the library will return, usually one.

    While `busy`, all hooks stand aside: the model is running, or we are. A defence that uses
    an attack library inside its forward pass is not the attack under watch.
    """

    def __init__(self, *calls: Call) -> None:
        self.calls = calls
        self.recorders: list[Recorder] = []
        self.part = 0
        self.busy = False
        self.error: Exception | None = None

    @property
    def recorder(self) -> Recorder:
        return self.recorders[self.part]

    @property
    def listening(self) -> bool:
        return bool(self.recorders) and not self.busy and self.error is None

    def returned(self, result: Any) -> list[Tensor]:
        """The points in the library's result, for each call."""
        return [as_tensor(result)]

    def observe(self, points: Any, output: Any, step: bool) -> None:
        points = as_tensor(points)
        self.recorder.observe(points, as_scores(output, len(points)), step)

    def query(self, model: Callable[..., Any], points: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model once, and record the query."""
        if not self.listening:
            return model(points, *args, **kwargs)
        with self.paused():
            output = model(points, *args, **kwargs)
            with self.guarded():
                self.observe(points, output, takes_gradient(points))
        return output

    @contextmanager
    def run(self, samples: Tensor | None, method: Method | None) -> Iterator[None]:
        recorder = self.recorder
        recorder.open_run(samples, method)
        try:
            yield
        finally:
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
