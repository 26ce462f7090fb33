"""Decides which evaluation an attack call belongs to, or that it is part of a training.

`watched_call.py` makes a `Grouping` for each call, before the attack starts. Calls belong to one
evaluation if they come from the same line, with the same attack, settings, threat model, options
and model (see `attacked_model.py`).

A call that is part of a training belongs to no evaluation. `training.py` has the rules, which rest
on the history of the call's caller: the same attack, reached through the same lines of the program.
A training may show only after some calls, and the evaluations of those calls are then withdrawn.
Where a training is merely possible, the call is measured but not fixed, and a `Doubt` says why.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from .._interruptions import ignoring
from ..core import isolated
from ..recording import Call
from ..reporting import Evaluation, EvaluationKey
from .attacked_model import AttackedModel
from .identity import Fingerprint, Site
from .options import Options
from .outlook import Doubt, outlook_for
from .session import LOCK, Session
from .steps import STEPS
from .totals import Totals, threat_fields
from .training import CallerHistory, is_lightning_sanity_check
from .validation import for_validation, without_fix
from .variants import first_variant

# These doubts come and go within one loop, whose calls belong together.
_PASSING_DOUBTS = (Doubt.OPTIMISER_WAITS, Doubt.STEPS_BETWEEN)


@dataclass(frozen=True)
class Source:
    """Says which attack is called, from which line of the program, and on how many samples."""

    library: str
    version: str | None
    site: Site
    model_wrappers: tuple[str, ...]  # These are the libraries' modules that only hold a model.
    attack: str = "unknown"
    samples: int = 0

    def heading(self, **fields: Any) -> Evaluation:
        """Return an evaluation of this attack that has these fields, and no results yet."""
        return Evaluation.blank(
            library=self.library,
            library_version=self.version,
            attack=self.attack,
            site=str(self.site),
            **fields,
        )


class Grouping:
    """Groups one call. Make it before the attack starts, since that may change the model's state.

    Attributes:
        model: The attacked model, as it was before the attack.
        outlook: What the program's code says will become of the call's results.
        is_training: Whether the call is part of a training, and so must be left alone.
        withdrawn: The evaluations of earlier calls that now turn out to have been training.
        doubt: Why the call must not be fixed, if a training may use its results.
        options: The user's options, less what a validation or the doubt rules out.
    """

    def __init__(self, call: Call, source: Source, session: Session, options: Options) -> None:
        self._source = source
        self._session = session
        self._given_options = options
        self._clean = call.threat.clean
        self._is_of_pytorch = call.model.backend is None
        self.withdrawn: list[Totals] = []
        STEPS.listen()
        with LOCK:
            known_outlooks = session.trainings.outlooks
            self.outlook = outlook_for(source.site, source.library, source.attack, known_outlooks)
            self.model = AttackedModel(
                call.model.source, options.target, source.model_wrappers, session.models
            )
            STEPS.catch_up()
            self._advance_histories()
            has_trained = self._caller_history.is_training or self._weight_history.is_training
            # Lightning's sanity check is left alone too, but says nothing about earlier calls.
            self.is_training = has_trained or is_lightning_sanity_check(self.model.state)
            if has_trained:
                self._withdraw_earlier_evaluations()
            elif self._weight_history.is_validating:
                self._give_epochs_to_earlier_evaluations()
        self.doubt = self._find_doubt()
        self.options = self._allowed_options()

    def note_end(self) -> None:
        """Note that the steps so far are not between two calls. The attack may have taken them."""
        STEPS.catch_up()
        self._caller_history.steps = STEPS.count

    def has_optimiser(self) -> bool:
        """Return whether the program holds an optimiser for the attacked weights."""
        return self._weight_history.has_optimiser(self.model.state)

    def note_written(self, tensors: list[Tensor]) -> None:
        """Note that our own queries made the model write these tensors, which is no training."""
        if self.model.note_written(tensors):
            self._weight_history.weights = self.model.weights

    def totals_for(self, calls: Sequence[Call], *, may_query: bool = False) -> list[Totals]:
        """Return the evaluation of each of the calls, once the attack has run.

        An attack that is given several values of eps makes one call for each. If we
        `may_query` the model, its scores can show that it is another one than in earlier calls.
        """
        settings_before_attack = self.model.state.settings
        if self.model.was_lazy:  # Its first query has made its weights.
            self.model.read()
            self._weight_history.weights = self.model.weights
        self.model.note_changes_since(settings_before_attack)

        evaluations = []
        for call in calls:
            heading = self._heading(call)
            key = self._key(call, heading)
            if may_query:
                with ignoring(Exception):  # Measuring the call will meet the same error.
                    key = self._with_variant(key, call)
            evaluations.append(self._session.totals(key, partial(self._new_totals, heading, key)))
        return evaluations

    def _advance_histories(self) -> None:
        trainings = self._session.trainings
        name = self._given_options.name
        weights = self.model.weights
        state = self.model.state
        # The attack's settings are left out, since a schedule may change eps. One line may serve
        # both to train and to validate, as a flag decides, and is then two callers.
        caller = name, self._source.site.route, self._source.attack, self.outlook.is_trained_on

        new_history = CallerHistory(STEPS.count, weights.digest)
        self._caller_history = trainings.callers.setdefault(caller, new_history)
        new_steps = STEPS.count - self._caller_history.steps
        self._caller_history.advance(new_steps, weights.digest, self.outlook)

        self._weight_history = trainings.weight_history(
            name, caller, state, weights, self._inputs_digest, is_of_pytorch=self._is_of_pytorch
        )
        self._weight_history.advance(weights, state, self._inputs_digest, new_steps, self.outlook)

        if self.outlook.is_trained_on and self._weight_history.is_validating:
            self._caller_history.is_training = True
        self.note_end()

    def _inputs_digest(self) -> int:
        return Fingerprint.of([self._clean]).digest

    def _withdraw_earlier_evaluations(self) -> None:
        if self._caller_history.is_training:
            keys = list(self._caller_history.evaluations)
        else:
            keys = list(self._weight_history.evaluations)
        for key in keys:
            totals = self._session.find(key)
            if totals:
                self._session.forget(key)
                self.withdrawn.append(totals)
        self._caller_history.evaluations.clear()
        self._weight_history.evaluations.clear()

    def _give_epochs_to_earlier_evaluations(self) -> None:
        """Add them to the validation, which shows only at its second epoch."""
        for key, weights_digest in self._weight_history.evaluations.items():
            totals = self._session.find(key)
            if totals:
                self._weight_history.validation.add(totals, weights_digest)
        self._weight_history.evaluations.clear()

    def _find_doubt(self) -> Doubt | None:
        if self._weight_history.is_validating:
            return None
        if self.outlook.doubt or not self._caller_history.has_unexplained_steps:
            return self.outlook.doubt
        # We did not foresee these steps, and may have fixed the earlier calls.
        for key in self._caller_history.evaluations:
            totals = self._session.find(key)
            if totals:
                totals.admit_change()
        self._caller_history.evaluations.clear()
        return Doubt.STEPS_BETWEEN

    def _allowed_options(self) -> Options:
        if self._weight_history.is_validating:
            return for_validation(self._given_options)
        if self.doubt is Doubt.TRAINED_ON:
            return replace(without_fix(self._given_options), probes=False)
        if self.doubt:
            return without_fix(self._given_options)
        return self._given_options

    def _heading(self, call: Call) -> Evaluation:
        loss_names = dict.fromkeys(loss.name for loss in call.losses)
        return self._source.heading(
            **threat_fields(call),
            name=self.options.name or self._session.name,
            targeted=bool(call.goal and call.goal.targeted),
            on_target=self.options.target is not None,
            framework=call.model.framework,
            loss=", ".join(loss_names) or None,
            settings=dict(call.settings),
            inferred=list(call.inferred),
        )

    def _key(self, call: Call, heading: Evaluation) -> EvaluationKey:
        """Return what all calls of this call's evaluation have in common."""
        site = self._source.site
        key = EvaluationKey.of(
            heading,
            site=(site.path, site.line),
            model=self.model.key,
            options=self._options_in_key(),
            sweep_stage=call.stage,
        )
        if isinstance(call.threat.eps, Tensor):  # Each sample has its own, so batches differ.
            key = replace(key, eps=None)
        if call.stage is not None:  # A hand-written attack's calls show its ball bit by bit.
            key = replace(key, norm=None, eps=None, settings=frozenset())
        return key

    def _with_variant(self, key: EvaluationKey, call: Call) -> EvaluationKey:
        """Return the key, or another one if the model's scores show it to be another model."""
        totals = self._session.find(key)
        if totals is None or self.options.judge or self.model.state.mixes_rows():
            return key
        known_variants = self._session.models.variants
        variants = known_variants.get(key) or first_variant(call, totals)
        if variants is None:
            return key
        companions = [self.options.margin]
        number = variants.number_of(
            call.model, partial(isolated, self.model.state, seed=0, companions=companions)
        )
        if number == 0:
            return key
        known_variants[key] = variants
        return replace(key, model=(key.model, number))

    def _options_in_key(self) -> tuple[Any, ...]:
        options = self.options
        fix_options = self._given_options if self.doubt in _PASSING_DOUBTS else options
        # A detector or a margin may be a function that is defined anew for each call.
        reject = getattr(options.reject, "__code__", options.reject)
        return (
            fix_options.early_stop,
            fix_options.fix,
            options.probes,
            options.counters,
            reject,
            getattr(options.margin, "__code__", options.margin),
            options.ignore_index,
            options.thresholds,
        )

    def _new_totals(self, heading: Evaluation, key: EvaluationKey) -> Totals:
        totals = Totals(replace(heading, **self.model.report_fields()), self.options.thresholds)
        weights_digest = self.model.weights.digest
        if self._weight_history.is_validating:
            self._weight_history.validation.add(totals, weights_digest)
        else:
            self._weight_history.evaluations[key] = weights_digest
            self._caller_history.evaluations[key] = None
        return totals
