"""The interceptor passes the model queries of one call of an attack to that call's recorders.

An adapter makes an `Interceptor` as the call begins, and its hooks hand it each query. When the
attack returns, the interceptor ends the recording and has it measured. Adapters subclass it where
their library returns more than one tensor, or makes queries that are no part of the attack.

A *run* is one stretch of an attack on some of the samples, such as a restart or a member of an
ensemble. A query is a *step* if the attack takes a gradient there.
"""

import copy
import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import wrapt
from torch import Tensor

from .._interruptions import raise_if_interruption
from ..core import Cost, Model, as_tensor, losses, on_host
from ..core.pacing import before_pass
from ..core.restoring import assigned
from ..core.tensors import chunks, count_changed_rows
from ..evaluation.measure import Context
from ..evaluation.watched_call import WatchedCall, WriteBack
from ..recording import Call, Method, Recorder, Recording, Visit
from ..recording.early_stop import EarlyStop
from ..reporting import Finding
from . import norms
from .arrays import is_symbolic, raw, recordable, takes_gradient
from .autograph import as_without_us, never_rewritten

_HIDDEN_PATH = Finding(
    "path-not-seen",
    "We saw the attack's results and not its steps, as happens when those are compiled. "
    "I3 and I4 were not measured, and a success that it lost on the way is not recovered.",
)


class Interceptor:
    """Holds one `Call` for each result that the library will return, which is usually one.

    Calls whose norm is inferred are instead guesses at a single result. All of them get every
    query, and the one that fits the result is kept.

    `ending` turns points into a result of the library's, so that the option `early_stop` can end
    the call once all samples are broken.
    """

    def __init__(self, *calls: Call, ending: Callable[[Tensor], Any] | None = None) -> None:
        self.calls = calls
        self.ending = ending
        self.given_inputs: Any = None  # This is the program's own array, and not our copy of it.
        self.recorders: list[Recorder] = []
        self.early_stops: list[EarlyStop] = []  # There is one for each recorder, or none at all.
        self.part: int | None = None  # If this is set, only the call of this number gets queries.
        # While this is set, the model is running or we are, and all hooks stand aside. A defence
        # that uses an attack library inside its forward pass is not the watched attack.
        self.busy = False
        self.error: Exception | None = None  # This is our own first error, never the attack's.
        self.is_path_hidden = False  # The attack has queried the model inside compiled code.

    @property
    def recorder(self) -> Recorder:
        """The first of the recorders that get the present queries."""
        return self._active[0]

    @property
    def _active(self) -> list[Recorder]:
        if self.part is None:
            return self.recorders
        return [self.recorders[self.part]]

    @property
    def listening(self) -> bool:
        """Whether a query that is made now is to be recorded."""
        return bool(self.recorders) and not self.busy and self.error is None

    def start(self, watched: WatchedCall) -> None:
        """Begin to record, unless `watched` decides that the call is to be left alone."""
        recorders = watched.start(self.calls)
        if recorders and watched.may_stop_early(self.calls[0]):
            can_end_call = self.ending is not None
            self.early_stops = [EarlyStop(recorder, can_end_call) for recorder in recorders]
        self.recorders = recorders

    def finish(
        self, watched: WatchedCall, result: Any, write_back: WriteBack | None, again: Context
    ) -> Any:
        """End the recording and have it measured. Return what the program is to get.

        `write_back` puts better points into the library's `result`. `again` gives the block in
        which the attack may be run once more.
        """
        self.busy = True
        with self.guarded():
            overwritten = _count_overwritten(self.given_inputs, self.calls[0].threat.clean)
            recordings = [
                replace(recording, overwritten=overwritten) for recording in self.recordings(result)
            ]
        if self.error:
            watched.diagnose([recorder.call for recorder in self.recorders], None)
            raise self.error
        if self.early_stops:
            recordings = list(map(EarlyStop.restore, self.early_stops, recordings))
        result = watched.finish(recordings, result, write_back, again)
        if self.is_path_hidden:
            for totals in watched.totals:
                totals.note(_HIDDEN_PATH)
        return result

    def on_error(self, watched: WatchedCall, error: Exception) -> None:
        """End the recording of an attack that raised, and look for the cause in its set-up."""
        self.busy = True
        with self.guarded():
            self.close(self.calls[0].threat.clean)
        watched.diagnose([recorder.call for recorder in self.recorders], error)

    def returned(self, result: Any) -> list[Tensor]:
        """Return the points in the library's result, as one tensor for each call."""
        return [as_tensor(result)]

    def successes(self, result: Any) -> Tensor | None:
        """Return the library's own success flags, shape (calls, n), if it computed any."""
        return None

    def recordings(self, result: Any) -> list[Recording]:
        """Close the recorders, and return what each has recorded."""
        results = self.returned(result)
        self.close(results[0])
        recordings = list(map(Recorder.finish, self.recorders, results))
        successes = self.successes(result)
        if successes is None or self.recorder.call.threat.references:  # They are about classes.
            return recordings
        pairs = zip(recordings, on_host(successes), strict=True)
        return [replace(recording, library_successes=flags) for recording, flags in pairs]

    def close(self, returned: Tensor) -> None:
        """Close the recorders. Of guesses at the norm, keep the one that fits these points."""
        if "norm" in self.calls[0].inferred:
            threats = [call.threat for call in self.calls]
            self.recorders = [self.recorders[norms.fitting(threats, returned)]]
        for recorder in self.recorders:
            if self.is_path_hidden:
                _take_as_unseen(recorder)
            recorder.close()

    def observe(self, points: Any, output: Any, step: bool) -> None:
        """Record a query that the attack has made, with the model's output."""
        points = as_tensor(recordable(points))
        output = recordable(output)
        for recorder in self._active:
            recorder.observe_output(points, output, step)

    def visit(self, points: Any, step: bool = False) -> None:
        """Record points for which the attack has no scores, so that we query the model for them."""
        with self.paused():
            for recorder in self._active:
                recorder.visit(as_tensor(points), step)

    def forward(self, model: Callable[[Any], Any], points: Any) -> Any:
        """Call the model. Under the option `early_stop`, it gets only the unbroken rows."""
        if not self.early_stops:
            return model(points)
        early_stop = self.early_stops[self.part or 0]
        return early_stop(model, points)

    @never_rewritten
    def query(self, model: Callable[..., Any], points: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model once, and record the query."""
        if is_symbolic(points):
            self.note_hidden_query()
            return as_without_us(model)(points, *args, **kwargs)
        if not self.listening:
            return model(points, *args, **kwargs)
        with self.paused():
            output = self.forward(lambda rows: model(rows, *args, **kwargs), points)
            with self.guarded():
                self.observe(points, output, step=takes_gradient(points))
        return output

    def note_hidden_query(self) -> None:
        """Note that compiled code has got hold of the model, so that we miss its queries."""
        self.is_path_hidden |= self.listening

    @contextmanager
    def run(self, samples: Tensor | None, method: Method | None) -> Iterator[None]:
        """Record the block's queries as one run of this method on these samples."""
        recorders = self._active
        for recorder in recorders:
            recorder.open_run(samples, method)
        try:
            yield
        finally:
            for recorder in recorders:
                recorder.close_run()

    def paused(self) -> assigned:
        """Return a block in which all hooks stand aside."""
        return assigned(self, "busy", value=True)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Catch an error of ours in the block, so that it ends the recording and not the attack."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            self.error = self.error or error


def _count_overwritten(given: Any, clean: Tensor) -> int:
    """Return how many rows of the program's array no longer equal our copy, `clean`."""
    given = raw(given)
    is_array = type(given) is np.ndarray and given.dtype in (np.float32, np.float64)
    if not (is_array or isinstance(given, Tensor)) or given.shape != clean.shape:
        return 0
    return sum(
        count_changed_rows(as_tensor(given[part]).to(clean), clean[part]) for part in chunks(clean)
    )


def _take_as_unseen(recorder: Recorder) -> None:
    """Describe the recorder's call as one of which we have only the results."""
    is_unbounded = any(method.unbounded for method in recorder.call.methods)
    method = Method("unseen", losses.UNKNOWN, unbounded=is_unbounded)
    recorder.call = replace(recorder.call, methods=(method,))
    recorder.observe_final_check()


class ModelProxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Acts as the model does, except that a call goes through `query(model, *args)`.

    A copy or a pickle of the proxy is one of the model, so that nothing of ours stays in it. A
    `tf.function` that is given the proxy gets the model too, and `on_compiled()` is then called.
    """

    def __init__(
        self, model: Any, query: Callable[..., Any], on_compiled: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(model)
        self._self_query = query  # With this prefix, wrapt does not set it on the model.
        self._self_on_compiled = on_compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return self.__wrapped__(**kwargs)
        return self._self_query(self.__wrapped__, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return ModelProxy(self.__wrapped__.forward, self._self_query)(*args, **kwargs)

    def __tf_tracing_type__(self, context: Any) -> Any:
        """Make a `tf.function` take the model itself, whose trace it may have already."""
        self._self_on_compiled()
        trace_types = importlib.import_module("tensorflow.core.function.trace_type")
        return trace_types.from_value(self.__wrapped__, context)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


def unwrapped(model: Any) -> Any:
    """Return the model behind a `ModelProxy`, and anything else as it is."""
    if type(model) is ModelProxy:
        return model.__wrapped__
    return model


def counting(model: Model) -> Any:
    """Return a proxy for the user's own model, which counts the passes that are not compiled."""

    @never_rewritten
    def query(source: Any, points: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_symbolic(points):
            before_pass()
            model.charge(Cost(len(points), passes=1))
        return as_without_us(source)(points, *args, **kwargs)

    return ModelProxy(model.source, query)


def visiting(model: Any, visit: Visit) -> Any:
    """Return a proxy for a rerun of the attack, which shows each query to `visit` first.

    The points at which a gradient is taken count as the attack's iterates.
    """

    @never_rewritten
    def query(model: Any, points: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_symbolic(points):
            visit(recordable(points), takes_gradient(points))
        return as_without_us(model)(points, *args, **kwargs)

    return ModelProxy(model, query)
