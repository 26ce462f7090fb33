"""Works out which samples an ART attack is working on.

ART splits its inputs into batches and restarts inside `generate`, and does not say where one ends.
But its loops have a fixed order, so the taps on its estimator tell a `Schedule` of each gradient
and prediction. The schedule opens a run of the recorder for each restart on each batch.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ...core import Goal
from ...recording import Method
from ..interceptor import Interceptor


class Schedule:
    """The schedule of an attack whose loops we do not know. It opens no runs.

    `samples` are the numbers of the attack's inputs among those of the watched call.
    """

    def __init__(
        self, attack: Any, interceptor: Interceptor, samples: Tensor, method: Method
    ) -> None:
        self._attack = attack
        self._interceptor = interceptor
        self._samples = samples
        self._method = method
        self._coming_batches: Iterator[Tensor] = iter(())
        self._batch: Tensor | None = None  # These are the samples of the open run.
        self._run = ExitStack()

    def before_gradient(self) -> None:
        """The attack is about to take a gradient."""

    def before_prediction(self, rows: int) -> None:
        """The attack is about to predict this many rows."""

    def after_prediction(self, scores: Tensor) -> None:
        """The attack has got these scores from a prediction."""

    def close(self) -> None:
        """End the open run, if there is one."""
        self._run.close()
        self._batch = None

    def _open_next_run(self) -> None:
        self.close()
        self._batch = next(self._coming_batches, self._samples)
        self._run.enter_context(self._interceptor.run(self._batch, self._method))


class FixedSteps(Schedule):
    """The schedule of PGD and FGM, whose runs all have the same number of steps.

    PGD makes all restarts on one batch before it takes the next. FGM goes through all batches in
    each restart.
    """

    def __init__(
        self, attack: Any, interceptor: Interceptor, samples: Tensor, method: Method
    ) -> None:
        super().__init__(attack, interceptor, samples, method)
        batches = samples.split(attack.batch_size)
        restarts = range(max(1, attack.num_random_init))
        if hasattr(attack, "max_iter"):
            self._coming_batches = (batch for batch in batches for _ in restarts)
        else:
            self._coming_batches = (batch for _ in restarts for batch in batches)
        self._steps = 0

    def before_gradient(self) -> None:
        if self._steps % getattr(self._attack, "max_iter", 1) == 0:
            self._open_next_run()
        self._steps += 1

    def before_prediction(self, rows: int) -> None:
        if self._batch is not None and rows != len(self._batch):
            self.close()


class UnbrokenBatches(Schedule):
    """The schedule of APGD and its relatives.

    In each restart they predict all samples, and then attack those that are not yet broken, in
    batches. The work on a batch ends with a prediction of that batch.
    """

    def before_gradient(self) -> None:
        if self._batch is None:
            self._open_next_run()

    def after_prediction(self, scores: Tensor) -> None:
        goal = self._interceptor.recorder.goal
        if self._batch is not None:
            self.close()
        elif goal is not None and len(scores) == len(self._samples):
            unbroken = ~goal.select(self._samples).met_by(Goal.predicted(scores))
            self._coming_batches = iter(self._samples[unbroken].split(self._attack.batch_size))
