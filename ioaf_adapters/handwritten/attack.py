"""A hand-written attack, joined to the watched call that measures it."""

from dataclasses import replace
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from ..core import in_modes, state_of, stream_positions, unwatched
from ..evaluation.identity import Site
from ..evaluation.options import StatedThreat
from ..evaluation.session import LOCK, Watching
from ..evaluation.watched_call import WatchedCall
from ..recording import Fix, Recording
from . import queries
from .description import Describer
from .endings import Ending
from .function import Function
from .holders import Reading
from .loop import Loop
from .matching import Sighting, are_alike, is_near, is_tidied
from .opening import Opening
from .query import Query
from .results import Returned, arrays_in, find
from .series import Series
from .skipped import Checksum, CleanScores
from .space import fitted
from .unaccounted import source_at

_COMPARED_ROWS = 8
_MIXED = (
    "it seems targeted on some batches and not on others, so its labels cannot be told. Pass it "
    "the labels, or the targets, as a tensor"
)
_NO_LABELS = (
    "the model has a single output, and the attack's loss uses no labels of 0 and 1, so it may be "
    "no classifier"
)
_UNSCORED = (
    "the attack queries only changed copies of its points, as through a defence or with noise, and "
    "the program never scores its result on a module. Put the defence in one nn.Module with the "
    "model, or give it to ioaf.watch(model=...)"
)


class HandwrittenAttack:
    """`returned` is the result in its function's return `value`, once there is one.

    `doubt` says why its evaluation's accuracy may not be the program's.
    """

    def __init__(
        self,
        opening: Opening,
        step: tuple[Sighting, Sighting],
        frame: FrameType,
        watching: Watching,
        given: StatedThreat,
        site: Site | None = None,
    ) -> None:
        """The attack is the function in this `frame`. In `step`, one query follows the other."""
        first = opening.within(frame)[0][0].query
        function = Function(frame, first if first.takes_gradient else step[0].query)
        site = site or function.site
        series = watching[0].series.setdefault((site.path, site.line, function.name), Series())
        self.loop = loop = Loop(opening, step, function, series, given)
        self.watched = WatchedCall(source_at(site, function.name, len(loop.clean)), *watching)
        self.callers = [each for each, _ in first.frames]
        self.returned: Returned | None = None
        self.value: object = None
        self.doubt: str | None = None
        self.is_defended = False  # whether the program changes its result, and then scores that
        self._describer, state = (
            Describer(loop, series, given, self.watched),
            state_of(loop.network.parts),
        )
        self._modes, self._settings = state.modes(), state.settings  # the program may switch them
        with unwatched(), self.watched.guarded():
            if loop.lacks_labels:
                self.watched.skip("not-covered", _NO_LABELS)
            else:
                loop.start(self.watched)
            loop.replay(opening)
        opening.end()

    def note_return(self, value: object) -> None:
        self.loop.function.forget_running_values()
        self.value, self.returned = value, find(value, self.loop.origin, self.loop.trail.iterate)

    @property
    def is_helper(self) -> bool:
        """Whether its function has returned a gradient, on which its caller will step."""
        found, clean = self.returned, self.loop.clean
        sizes = (each.shape[1:].numel() for _, each in arrays_in(self.value))
        if self.loop.trail.total_steps > 1 or clean[0].numel() not in sizes:
            return False
        return found is None or not found.is_step_from(clean)

    def takes_as_result(self, query: Query) -> bool:
        """Whether the query holds the returned result, at most clipped or rounded."""
        loop, points = self.loop, query.points
        for found in (find(self.value, loop.origin, points), self.returned):
            if found and is_tidied(points, found.points, loop.clean):
                self.returned = replace(found, points=points.clone())
                return True
        # Its first query may have been rescaled or noisy. This one then shows the true space.
        given, space = loop.origin.readings[0].given, loop.origin.readings[0].space
        if self.returned is None or (space.is_exact and not loop.is_on(query.network)):
            return False
        arrays = [it.to(given) for _, it in arrays_in(self.value) if it.shape == given.shape]
        for each in (*arrays, *(given + it for it in arrays)):
            if is_near(each, given) and (true := fitted(each, points)):
                loop.origin.readings.insert(0, Reading(given, true))
                self.returned = replace(self.returned, points=points.clone())
                return True
        return False

    def ending(self) -> Ending:
        if self.returned is not None:
            return Ending(self.returned.points, is_scored=False)
        ending = self.loop.last_points(self.value)
        self.is_defended = self._describer.is_defended(ending.points)
        return Ending(self.loop.trail.iterate) if self.is_defended else ending

    def close(
        self,
        ending: Ending | None = None,
        error: Exception | None = None,
        fixable: bool = False,
        gates: CleanScores | None = None,
    ) -> Tensor | None:
        """Measure it. Returns new values for its `returned` result, if that is to be fixed."""
        loop, watched, values = self.loop, self.watched, None
        plain, graph = torch.autocast("cpu", enabled=False), torch.inference_mode(False)
        with unwatched(), watched.guarded(), in_modes(self._modes), plain, graph:
            loop.rest()
            if loop.recorders and error:
                loop.on_error(watched, error)
            elif loop.error:
                raise loop.error
            elif loop.recorders:
                values = self._measure(ending or self.ending(), fixable, gates)
        loop.recorders = []
        watched.conclude()
        return values

    def _measure(self, ending: Ending, fixable: bool, gates: CleanScores | None) -> Tensor | None:
        found, fixes = self._describer.describe(ending.points, bool(self.returned)), list[Fix]()
        write_back = (lambda _, chosen: fixes.extend(chosen)) if fixable else None
        with LOCK:
            self.watched.finish([self._current(found.recording)], None, write_back, unwatched)
            self._count(
                ending, self.is_defended or not (ending.is_scored or found.is_on_path), gates
            )
        if not fixes or self.returned is None:
            return None
        fixed = found.space.to_model(fixes[0].points)
        return self.returned.written(fixed, fixes[0].changed, self.loop.clean)

    def _current(self, recording: Recording) -> Recording:
        """The program may have set or drawn the model anew, so that the path's scores are void."""
        loop, step = self.loop, self.loop.latest_step
        is_drawn = queries.is_always_listening() and stream_positions() != queries.thread.streams
        is_touched = is_drawn or state_of(loop.network.parts).settings != self._settings
        if step is None or self.watched.has_target or not is_touched:
            return recording
        with self.watched.isolated():
            model, rows = loop.network.model(), slice(None if loop.further else _COMPARED_ROWS)
            if are_alike(model.scores(step.points[rows]), step.scores[rows]):
                return recording
            if recording.call.model.under(threat := recording.call.threat).is_random(threat.clean):
                return recording
            recording = recording.transferred(recording.call.model, recording.returned)
        return replace(recording, call=replace(recording.call, rescore=True))

    def _count(self, ending: Ending, awaits_scoring: bool, gates: CleanScores | None) -> None:
        """Tell the evaluation's ledger what the program itself has made of these samples."""
        (totals,), loop = self.watched.measured, self.loop
        ledger, end = totals.ledger, len(totals.samples)
        assert ledger is not None
        rows = range(end - len(loop.clean), end)
        is_targeted = loop.goal.targeted
        if self._describer.series.targeted.setdefault(totals, is_targeted) != is_targeted:
            ledger.doubt = _MIXED
        if queries.is_always_listening():  # or else what the program does next is never seen
            ledger.doubt = ledger.doubt or self.doubt or ending.doubt
            ledger.unscored |= {rows: _UNSCORED} if awaits_scoring else {}
        if ending.robust is not None and not awaits_scoring and not totals.heading.on_target:
            ledger.note_scored(rows, ending.robust.tolist(), ending.place)
        if gates and ledger.is_new(rows.start):
            known = self._describer.series.attacked
            known[totals] = known.get(totals, Checksum()).plus(loop.clean, loop.goal.classes)
            ledger.skips &= all(totals.samples.columns["clean"][rows.start :])
            ledger.skipped = partial(gates.skipped_by, known[totals]) if ledger.skips else list
