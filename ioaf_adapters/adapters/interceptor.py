"""Passes the model queries of one attack call to its recorders."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import wrapt
from torch import Tensor

from .._interruptions import raise_if_interruption
from ..core import as_tensor, on_host
from ..core.restoring import assigned
from ..evaluation.measure import Context
from ..evaluation.watched_call import WatchedCall, WriteBack
from ..recording import Call, Method, Recorder, Recording, Visit
from ..recording.early_stop import EarlyStop
from . import norms


class Interceptor:
    """Holds one `Call` for each result that the library will return, usually one.

    Calls whose norm is inferred are guesses at a single result. All of them get every query, and
    the one that fits is kept.

    While `busy`, all hooks stand aside: the model is running, or we are. A defence that uses
    an attack library inside its forward pass is not the watched attack.
    `ending` turns points into a result of the library's, so that `early_stop` can end the call.
    """

    def __init__(self, *calls: Call, ending: Callable[[Tensor], Any] | None = None) -> None:
        self.calls, self.ending = calls, ending
        self.recorders: list[Recorder] = []
        self.early_stops: list[EarlyStop] = []  # one for each recorder, or none
        self.part: int | None = None  # the one call that gets the queries, if not all do
        self.busy = False
        self.error: Exception | None = None

    @property
    def recorder(self) -> Recorder:
        return self._active[0]

    @property
    def _active(self) -> list[Recorder]:
        return self.recorders if self.part is None else [self.recorders[self.part]]

    @property
    def listening(self) -> bool:
        return bool(self.recorders) and not self.busy and self.error is None

    def start(self, watched: WatchedCall) -> None:
        recorders = watched.start(self.calls)
        if recorders and watched.may_stop_early(self.calls[0]):
            self.early_stops = [EarlyStop(each, self.ending is not None) for each in recorders]
        self.recorders = recorders

    def finish(
        self, watched: WatchedCall, result: Any, write_back: WriteBack | None, again: Context
    ) -> Any:
        """End the recording and have it measured. Returns what the program is to get."""
        self.busy = True
        with self.guarded():
            recordings = self.recordings(result)
        if self.error:
            watched.diagnose([each.call for each in self.recorders], None)
            raise self.error
        if self.early_stops:
            recordings = list(map(EarlyStop.restore, self.early_stops, recordings))
        return watched.finish(recordings, result, write_back, again)

    def on_error(self, watched: WatchedCall, error: Exception) -> None:
        """The attack raised."""
        self.busy = True
        with self.guarded():
            self.close(self.calls[0].threat.clean)
        watched.diagnose([each.call for each in self.recorders], error)

    def returned(self, result: Any) -> list[Tensor]:
        """The points in the library's result, for each call."""
        return [as_tensor(result)]

    def successes(self, result: Any) -> Tensor | None:
        """Return the library's own success flags, shape (calls, n), if it computed any."""
        return None

    def recordings(self, result: Any) -> list[Recording]:
        results = self.returned(result)
        self.close(results[0])
        recordings = list(map(Recorder.finish, self.recorders, results))
        successes = self.successes(result)
        if successes is None:
            return recordings
        pairs = zip(recordings, on_host(successes), strict=True)
        return [replace(recording, library_successes=flags) for recording, flags in pairs]

    def close(self, returned: Tensor) -> None:
        if "norm" in self.calls[0].inferred:
            threats = [each.threat for each in self.calls]
            self.recorders = [self.recorders[norms.fitting(threats, returned)]]
        for recorder in self.recorders:
            recorder.close()

    def observe(self, points: Any, output: Any, step: bool) -> None:
        points = as_tensor(points)
        for recorder in self._active:
            recorder.observe(points, recorder.call.model.readout(output, len(points)), step)

    def visit(self, points: Any, step: bool = False) -> None:
        with self.paused():
            for recorder in self._active:
                recorder.visit(as_tensor(points), step)

    def forward(self, model: Callable[[Any], Any], points: Any) -> Any:
        """Call the model; under `early_stop`, on the unbroken rows only."""
        stops = self.early_stops
        return stops[self.part or 0](model, points) if stops else model(points)

    def query(self, model: Callable[..., Any], points: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model once, and record the query."""
        if not self.listening:
            return model(points, *args, **kwargs)
        with self.paused():
            output = self.forward(lambda rows: model(rows, *args, **kwargs), points)
            with self.guarded():
                self.observe(points, output, takes_gradient(points))
        return output

    @contextmanager
    def run(self, samples: Tensor | None, method: Method | None) -> Iterator[None]:
        recorders = self._active
        for recorder in recorders:
            recorder.open_run(samples, method)
        try:
            yield
        finally:
            for recorder in recorders:
                recorder.close_run()

    def paused(self) -> assigned:
        return assigned(self, "busy", value=True)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error of ours ends the recording, and not the attack."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            self.error = self.error or error


def takes_gradient(points: Any) -> bool:
    return bool(getattr(getattr(points, "raw", points), "requires_grad", False))


class ModelProxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model in all but its call, which goes through `query(model, *args)`. Copies are real."""

    def __init__(self, model: Any, query: Callable[..., Any]) -> None:
        super().__init__(model)
        self._self_query = query

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return self.__wrapped__(**kwargs)
        return self._self_query(self.__wrapped__, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return ModelProxy(self.__wrapped__.forward, self._self_query)(*args, **kwargs)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def unwrapped(model: Any) -> Any:
    return model.__wrapped__ if type(model) is ModelProxy else model


def visiting(model: Any, visit: Visit) -> Any:
    """The model for a rerun. Its iterates are the points at which a gradient is taken."""

    def query(model: Any, points: Any, *args: Any, **kwargs: Any) -> Any:
        visit(getattr(points, "raw", points), takes_gradient(points))
        return model(points, *args, **kwargs)

    return ModelProxy(model, query)
