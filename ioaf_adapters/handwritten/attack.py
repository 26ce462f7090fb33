"""Takes one call of a hand-written attack from its first recorded query to its evaluation.

`discovery` and `named` create a `HandwrittenAttack` once they know that some function attacks some
samples. Its `Loop` records the attack's queries, which are its forward passes. When the result is
known, `close` has the call measured as a library's would be, through a `WatchedCall`.

We have only inferred the labels and the threat model, so the accuracy should come from the program.
Each evaluation has a *ledger* that collects how the program scored each sample. `close` adds the
call to it, with any reason why our own scoring must not stand in for the program's.

We do not follow how a program scores under a margin or in a segmentation, so there the accuracy is
ours. An attack on any other model that is no classifier gets only the checks of `unjudged`.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from types import FrameType

import torch
from torch import Tensor

from ..core import Goal, in_modes, losses, state_of, unwatched
from ..core.autocast import under_autocast
from ..core.sample_identity import quick_digests
from ..evaluation.counting import FlagSource, ScoringMethod
from ..evaluation.identity import Site
from ..evaluation.ledger import Ledger, scored_otherwise
from ..evaluation.options import StatedThreat
from ..evaluation.session import LOCK, Watching
from ..evaluation.statements import TRANSCRIPT
from ..evaluation.totals import Totals
from ..evaluation.watched_call import WatchedCall
from ..indicators.unjudged import reason_for
from ..recording import Fix, Recording
from . import scoring
from .clean_variables import Overwrite, find_overwrite
from .description import Describer, Description
from .early_queries import EarlyQueries
from .function import Function
from .input_candidates import InputGuess
from .loop import Loop
from .matching import MatchedRows, are_alike, is_clipped_or_rounded, is_near
from .observing import threads
from .observing.query import Query
from .results import Returned, arrays_in, find_result
from .series import Series
from .skipped import CleanScores
from .space import fitted
from .unaccounted import source_at

_COMPARED_ROWS = 8  # So many rows are scored again, to see whether the model has changed.

_NO_CLASSES = "{} for each input, which no loss or comparison treats as class scores"
_UNKNOWN_OUTPUT = "{} for each input, which the program reads where we cannot follow"
_NO_TABLE = "nothing that the program treats as the classes of inputs or of their pixels"
_MIXED = "the attack seems targeted on some batches and not on others, so its labels are unknown"
_CHANGED_COPIES = (
    "the attack queries only changed copies of its points, as through a defence or with noise, and "
    "the program never scores its result on a module. Put the defence in one nn.Module with the "
    "model, or give it to ioaf.watch(model=...)"
)
_UNSURE_INPUTS = "we did not find the attack's clean inputs among the program's variables"
_NO_RESULT = "we did not see the attack's result: no function returns it, and no model scores it"
_UNSURE_TASK = (
    "the program does not score the attack's results in a way that we can confirm, and we know too "
    "little of its labels or its threat model to score them ourselves"
)


class HandwrittenAttack:
    """Holds one call of a hand-written attack, from its first recorded query until it is measured.

    `value` is what its function has returned, or None while that is running. `returned` is the
    result that we found in that value, if any.
    """

    def __init__(
        self,
        early: EarlyQueries,
        step: tuple[MatchedRows, MatchedRows],
        frame: FrameType,
        watching: Watching,
        stated: StatedThreat,
        named_at: Site | None = None,
    ) -> None:
        """Begin to record the function in this `frame`, and catch up on its `early` queries.

        `step` has two queries, of which the second has moved on from the first. `stated` is what
        the user has stated of the threat model. `named_at` is the line of the call, if the user has
        named the function.
        """
        TRANSCRIPT.note_attack()
        first = early.within(frame)[0][0].query
        first_step = first if first.takes_gradient else step[0].query
        function = Function(frame, first_step)
        site = named_at or function.site
        session, options = watching
        series = session.series.setdefault((site.path, site.line, function.name), Series())
        loop = Loop(early, step, function, series, stated, options)
        self.loop = loop
        self.watched = WatchedCall(source_at(site, function.name, len(loop.clean)), *watching)
        self.callers = first.frames
        self.returned: Returned | None = None
        self.value: object = None
        self.is_changed = False  # The program scores a changed copy of the result.
        self._overwrite: Overwrite | None = None
        self._is_named = named_at is not None
        self._outputs = 1 if loop.network.readout.is_single else Goal.class_count(first.scores)
        self._describer = Describer(loop, series, stated, self.watched)
        state = state_of(loop.network.parts)
        self._modes = state.modes()  # The program may switch them before we measure.
        self._settings = state.settings
        with unwatched(), self.watched.guarded(), threads.thread.latest_passes.protected():
            loop.start(self.watched)
            loop.replay(early)
        early.end()

    def note_return(self, value: object) -> None:
        """Take the value that the attack's function has returned, and look for the result in it."""
        self.loop.function.forget_running_values()
        self.loop.note_operations()
        self.value = value
        self._look_for_overwrite()  # From now on, the caller may itself write into its inputs.
        self.returned = find_result(value, self.loop.origin, self.loop.trail.iterate)

    def _look_for_overwrite(self) -> None:
        attack = self.loop.function.frame
        frames = [frame for frame, _ in self.callers]
        callers = frames[frames.index(attack) + 1 :] if attack in frames else []
        self._overwrite = find_overwrite(self.loop.origin.clean_variables, attack, callers)

    @property
    def returns_gradient(self) -> bool:
        """This is true if its function has returned a gradient, on which its caller will step."""
        clean = self.loop.clean
        sizes = (values.shape[1:].numel() for _, values in arrays_in(self.value))
        if self.loop.trail.total_steps > 1 or clean[0].numel() not in sizes:
            return False
        return self.returned is None or not self.returned.is_step_from(clean)

    def takes_as_result(self, query: Query) -> bool:
        """Return whether the query holds the returned result, at most clipped or rounded.

        If it does, the query's points become the result, since they are what the program scores.
        """
        loop = self.loop
        points = query.points
        for returned in (find_result(self.value, loop.origin, points), self.returned):
            if returned and is_clipped_or_rounded(points, returned.points, loop.clean):
                self.returned = replace(returned, points=points)
                if loop.is_attacked_network(query.network):
                    loop.uses.setdefault(query.route, query.uses)
                return True
        # The attack's first query may have been rescaled or noisy, and so have misled us about the
        # normalisation. This query then shows the true one.
        given = loop.origin.guesses[0].given
        space = loop.origin.guesses[0].space
        if self.returned is None:
            return False
        if space.is_exact and not loop.is_attacked_network(query.network):
            return False
        arrays = [
            array.to(given) for _, array in arrays_in(self.value) if array.shape == given.shape
        ]
        for result in (*arrays, *(given + perturbation for perturbation in arrays)):
            if not is_near(result, given):
                continue
            true_space = fitted(result, points)
            if true_space:
                loop.origin.guesses.insert(0, InputGuess(given, true_space))
                self.returned = replace(self.returned, points=points)
                return True
        return False

    def close(
        self,
        result: Tensor | None = None,
        error: Exception | None = None,
        fixable: bool = False,
        clean_scores: CleanScores | None = None,
    ) -> Tensor | None:
        """Measure the call. Return new values for its `returned` result, if that is to be fixed.

        `result` is given if the program scored it only later, and `error` if the attack has raised.
        The call is `fixable` if the program has not yet seen its result. `clean_scores` may show
        which samples the program left unattacked.
        """
        loop = self.loop
        watched = self.watched
        values = None
        full_precision = under_autocast({})
        with_graphs = torch.inference_mode(False)
        with unwatched(), watched.guarded(), in_modes(self._modes), full_precision, with_graphs:
            loop.stop_recording()
            if loop.recorders and error and loop.is_unjudged:
                self._list_as_unjudged(None)
            elif loop.recorders and error:
                loop.on_error(watched, error)
            elif loop.error:
                raise loop.error
            elif loop.recorders:
                with watched.checking(), threads.thread.latest_passes.protected():
                    values = self._measure(result, fixable, clean_scores)
        loop.recorders = []
        watched.conclude()
        return values

    def _list_as_unjudged(self, result: Tensor | None) -> None:
        """List the call with the signs of failure that need no judgment of success."""
        loop = self.loop
        points = loop.trail.latest.points if result is None else result
        description = self._describer.describe(points, None, is_returned=self.returned is not None)
        call = description.recording.call
        call = replace(call, inferred=tuple(name for name in call.inferred if name != "labels"))
        call = loop.losses.with_clamped_ball(call, loop.operations, points)
        self.watched.skip_unjudged(self._why_unjudged(), loop.loss_path(result), call)

    def _why_unjudged(self) -> str:
        loop = self.loop
        if loop.other_goal and loop.other_goal.why_unjudged:
            return loop.other_goal.why_unjudged
        if not loop.first_query.of_classes:
            return reason_for(loop.losses.hint, _NO_TABLE)
        numbers = "one number" if self._outputs == 1 else f"{self._outputs} numbers"
        is_read = self._outputs > 1 and any(uses.are_read for uses in loop.uses.values())
        output_in_words = _UNKNOWN_OUTPUT if is_read else _NO_CLASSES
        return reason_for(loop.losses.hint, output_in_words.format(numbers))

    def _is_surely_a_classifier(self) -> bool:
        loop = self.loop
        if loop.has_binary_loss or any(uses.as_classes for uses in loop.uses.values()):
            return True
        if loop.calls[0].labels_predicted or not loop.has_sure_labels:
            return False
        if not loop.gradients:
            return self._is_named
        return loop.recorder.observed_loss is not losses.UNKNOWN

    def _may_be_a_classifier(self) -> bool:
        """Return whether the program has labels, and reads the scores where we cannot follow."""
        loop = self.loop
        is_read = not loop.gradients or any(uses.are_read for uses in loop.uses.values())
        return is_read and not loop.calls[0].labels_predicted

    def _result(self) -> Tensor | None:
        """Return the attack's final points. A copy that a defence has changed does not count."""
        if self.returned is not None:
            return self.returned.points
        points = self.loop.last_points()
        self.is_changed = points is not None and self._describer.is_defended(points)
        if self.is_changed:
            return self.loop.trail.iterate
        return points

    def _measure(
        self, result: Tensor | None, fixable: bool, clean_scores: CleanScores | None
    ) -> Tensor | None:
        loop = self.loop
        if result is None:
            result = self._result()
        is_sure = loop.other_goal is not None or self._is_surely_a_classifier()
        if loop.is_unjudged or not (is_sure or self._may_be_a_classifier()):
            self._list_as_unjudged(result)
            return None
        points = loop.trail.latest.points if result is None else result
        if self.value is None:
            self._look_for_overwrite()
        description = self._describer.describe(
            points, self._overwrite, is_returned=self.returned is not None
        )
        fixes: list[Fix] = []

        def keep_fixes(_: object, chosen: Iterable[Fix]) -> None:
            fixes.extend(chosen)

        write_back = keep_fixes if fixable and is_sure else None
        with LOCK:
            recording = self._rescored_if_changed(description.recording)
            try:
                self.watched.finish([recording], None, write_back, unwatched)
            finally:  # A timeout or Ctrl-C often arrives in the probes, after the call was added.
                for totals in self.watched.totals:
                    if totals.is_ahead_of_ledger:
                        doubt = self._why_not_ours(
                            description, has_result=result is not None, is_sure=is_sure
                        )
                        self._add_to_ledger(totals, description, doubt, clean_scores)
        if not fixes or self.returned is None:
            return None
        fixed = description.space.to_model(fixes[0].points)
        return self.returned.written(fixed, fixes[0].changed, loop.clean)

    def _add_to_ledger(
        self,
        totals: Totals,
        description: Description,
        why_not_ours: str | None,
        clean_scores: CleanScores | None,
    ) -> None:
        loop = self.loop
        if loop.other_goal:  # The accuracy is ours, so the ledger can only withhold it.
            if why_not_ours or totals.ledger:
                ledger = totals.open_ledger()
                ledger.why_no_accuracy = ledger.why_no_accuracy or why_not_ours
            return
        ledger = totals.open_ledger(quick_digests(loop.origin.guesses[0].given))
        targeted = self._describer.series.targeted.setdefault(totals, loop.goal.targeted)
        if targeted != loop.goal.targeted:
            ledger.why_no_accuracy = _MIXED
        if not loop.has_sure_inputs and not description.recording.call.has_ball:
            ledger.why_no_accuracy = _UNSURE_INPUTS
        if threads.is_always_listening():
            ledger.note_end(loop.latest_moment)
        if clean_scores:
            clean_scores.note_attacked(ledger, loop.clean, loop.goal.classes)
        ledger.why_not_ours = ledger.why_not_ours or why_not_ours
        if not totals.heading.on_target:
            self._note_tallies(ledger, description)

    def _rescored_if_changed(self, recording: Recording) -> Recording:
        """Score the result again if the model no longer gives the scores that we recorded.

        Since the attack ended, the program may have changed a setting of the model, or drawn a part
        of it anew.
        """
        loop = self.loop
        is_drawn = threads.is_always_listening() and threads.has_drawn()
        is_touched = is_drawn or state_of(loop.network.parts).settings != self._settings
        if not loop.latest_steps or self.watched.has_target or not is_touched or loop.other_goal:
            return recording
        step = loop.latest_steps[-1]
        call = recording.call
        # Further inputs have a row for each sample, so then the model needs the whole batch.
        rows = slice(None) if loop.further else slice(_COMPARED_ROWS)
        with self.watched.isolated():
            if are_alike(loop.network.model().scores(step.points[rows]), step.scores[rows]):
                return recording
            if call.model.under(call.threat).is_random(call.threat.clean):
                return recording
            recording = recording.transferred(call.model, recording.returned)
        return replace(recording, call=replace(recording.call, rescore=True))

    def _why_not_ours(
        self, description: Description, *, has_result: bool, is_sure: bool
    ) -> str | None:
        """Say why our own scoring of the result cannot stand in for the program's, if it cannot."""
        loop = self.loop
        call = description.recording.call
        if not has_result:
            return _NO_RESULT
        if not is_sure or not loop.has_sure_labels:
            return _UNSURE_TASK
        if not threads.is_always_listening():  # The user has named it to get our scoring.
            return None
        if self.is_changed or not description.is_on_path:
            return _CHANGED_COPIES
        # A search for the boundary is scored by a threshold on its distances, which we do not see.
        is_boundary_search = call.threat.minimal and not loop.gradients
        if call.ambiguity or is_boundary_search:
            return _UNSURE_TASK
        return None

    def _note_tallies(self, ledger: Ledger, description: Description) -> None:
        """Note each sample's outcome as the attack may have counted it while it ran.

        Some attacks return an accuracy and no points. One such tally of outcomes counts as observed
        if the attack's function returns its sum or its mean.
        """
        if self.returned is not None and not threads.is_always_listening():
            return
        call = description.recording.call
        is_bounded = call.has_ball and not call.threat.minimal
        is_on_copies = self.is_changed or (not description.is_on_path and bool(self.loop.gradients))
        rows = range(ledger.rows - len(self.loop.clean), ledger.rows)
        moment = self.loop.latest_moment
        returned = []
        # Under `ioaf run`, the numbers in a dictionary are read as if the program had printed them.
        is_dictionary = isinstance(self.value, dict) and threads.is_always_listening()
        if is_bounded and self.returned is None and not is_dictionary:
            returned = scoring.numbers_in(self.value)
        for name, flags in description.tallies.items():
            robust = flags.tolist()
            ways = [ScoringMethod(FlagSource.PATH, name)]
            for position, value in enumerate(returned):
                for form, figure in enumerate(_forms(sum(robust), len(robust))):
                    if math.isclose(value, figure, rel_tol=1e-6):
                        ways.append(ScoringMethod(FlagSource.OBSERVED, (name, position, form)))
            for way in ways:
                noted = scoring.note(ledger, way, rows, robust, moment)
                if is_on_copies:
                    noted.finding = scored_otherwise(_CHANGED_COPIES)


def _forms(robust: int, samples: int) -> list[float]:
    """Return the numbers in which a function may return an accuracy or an error rate."""
    units = (1, 1 / samples, 100 / samples)
    return [count * unit for count in (robust, samples - robust) for unit in units]
