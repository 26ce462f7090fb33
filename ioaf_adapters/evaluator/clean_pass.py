"""Scores the whole test set without an attack. That also shows any sample that cannot be read."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analyses.arguments import problem_of
from ..analyses.evaluations import digest_of
from ..attacks import Problem
from ..core import CPU, Goal, Model, finite_rows, isolated, state_of, unwatched
from ..core.frameworks import Bridge, backend_named
from ..core.progress import Show, expect_passes
from ..core.sample_identity import exact_digests
from ..evaluation.task import Task
from ..sources.errors import described
from ..sources.frameworks import OnTensors
from ..sources.subject import Subject
from .ranks import Ranks
from .request import Refusal, Request

_TESTED_SAMPLES = 8


@dataclass(frozen=True)
class CleanPass:
    """What the clean inputs show. The arrays have shape (n,).

    Attributes:
        goal: The goal for all the samples, which has their labels.
        outputs: How many scores the model gives for a sample.
        predicted: Each sample's top class.
        correct: Whether that is its label.
        wrong: Whether it is another class. A rejected sample is neither correct nor wrong.
        low: The lowest value of any input.
        high: The highest.
        digest: A hash of all inputs and labels, in their order.
    """

    goal: Goal
    outputs: int
    predicted: np.ndarray
    correct: np.ndarray
    wrong: np.ndarray
    low: float
    high: float
    digest: str


class CleanScorer:
    """Scores inputs as a repair will, so that it reads labels and outputs in the same way.

    `model_digest` identifies the model. `is_random` says whether two passes differ, and
    `mixes_rows` whether a sample's scores depend on the others in its batch.
    """

    def __init__(self, subject: Subject, request: Request) -> None:
        self._subject = subject
        self._request = request
        x, y = self._read(range(min(len(subject), _TESTED_SAMPLES)))
        with _explained():
            problem = self._problem(x, y)
            if not problem.goal.is_classification:
                raise Refusal("this command is for classifiers: give a segmentation to ioaf.repair")
            with problem.entered():
                self.mixes_rows = problem.mixes_rows
                self.is_random = problem.random
                self._goal = problem.goal
                self._outputs = problem.classes
        self.model_digest = _digest_of_model(problem)

    def correct(self, x: Tensor, y: Tensor) -> np.ndarray:
        """Return which of these inputs the model gets right."""
        goal, scores = self._scored(x, y)
        return goal.is_correct(scores).cpu().numpy()

    def first_margins(self) -> list[float]:
        """Return the margins of the first batch, which show a change in the model's code."""
        numbers = range(min(len(self._subject), self._subject.batch_size))
        goal, scores = self._scored(*self._read(numbers))
        return goal.rank(scores).tolist()

    def whole_pass(self, chunks: Sequence[range], ranks: Ranks, show: Show) -> CleanPass:
        """Score all the chunks, which the ranks share."""

        def score(chunk: int, show: Show) -> dict[str, Any]:
            show("", 0)
            batches = math.ceil(len(chunks[chunk]) / self._subject.batch_size)
            expect_passes(batches, until=(chunk // ranks.count + 1) * ranks.count / len(chunks))
            return self._columns(chunks[chunk])

        parts = ranks.share("clean pass", range(len(chunks)), score, show)
        columns = {key: [value for part in parts for value in part[key]] for key in parts[0]}
        if len({type(label) for label in columns["labels"]}) > 1:
            raise Refusal(
                "the labels are tags, but in one chunk each sample has just one: give a larger "
                "--chunk-size"
            )
        identity = repr((columns["digests"], columns["labels"]))
        return CleanPass(
            goal=Goal(torch.tensor(columns["labels"], device=CPU), reject=self._goal.reject),
            outputs=self._outputs,
            predicted=np.array(columns["predicted"]),
            correct=np.array(columns["correct"]),
            wrong=np.array(columns["wrong"]),
            low=min(columns["range"]),
            high=max(columns["range"]),
            digest=hashlib.sha256(identity.encode()).hexdigest(),
        )

    def _columns(self, chunk: range) -> dict[str, list[Any]]:
        x, y = self._read(chunk)
        with _explained():
            goal, scores = self._scored(x, y)
        margins = goal.rank(scores)[:, None]
        self._require_finite(margins, chunk, "the model gives NaN or infinity for")
        return {
            "digests": exact_digests(x),
            "labels": goal.labels.tolist(),
            "predicted": Goal.predicted(scores).tolist(),
            "correct": goal.is_correct(scores).tolist(),
            "wrong": goal.is_adversarial(scores).tolist(),
            "range": [float(x.min()), float(x.max())],
        }

    def _read(self, numbers: range) -> tuple[Tensor, Tensor]:
        x, y = self._subject.samples(numbers)
        self._require_finite(x, numbers, "there is NaN or infinity in")
        return x, y

    def _require_finite(self, rows: Tensor, numbers: range, complaint: str) -> None:
        bad_rows = (~finite_rows(rows)).nonzero()
        if len(bad_rows):
            raise Refusal(f"{complaint} {self._subject.name_of(numbers[int(bad_rows[0])])}")

    def _scored(self, x: Tensor, y: Tensor) -> tuple[Goal, Tensor]:
        problem = self._problem(x, y)
        isolation = isolated(problem.state, problem.seed, insist=True)
        with isolation, unwatched(), Model.without_gradients():
            scores = problem.model.under(problem.threat).first_scores(problem.threat.clean)
        problem.goal.check_labels(scores, problem.model.readout)
        return problem.goal, scores.to(problem.goal.labels.device)

    def _problem(self, x: Tensor, y: Tensor) -> Problem:
        """The threat model plays no part yet, and its bounds are checked after the whole pass."""
        subject = self._subject
        task = Task(eps=0, bounds=None, reject=self._request.reject)
        x = for_model(x, subject)
        return problem_of(
            model_of(subject), x, y, task, seed=self._request.seed, batch_size=subject.batch_size
        )


def _digest_of_model(problem: Problem) -> str:
    """A report's digest samples the weights. This one takes all, to show the least retraining."""
    digest = hashlib.sha256(digest_of(problem).encode())
    for weight in problem.state.weights():
        if weight.is_floating_point():
            digest.update(weight.detach().to_dense().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def model_of(subject: Subject) -> Callable[[Tensor], Any]:
    """Return the model for a repair, which needs the gradients of another framework too."""
    model = subject.model
    if isinstance(model, OnTensors):
        return Bridge(model.function, backend_named(model.framework))
    return model


def for_model(x: Tensor, subject: Subject) -> Tensor:
    """Return inputs for a repair, which moves them to the model's weights if it finds any."""
    has_weights = bool(state_of(subject.model).parameters())
    return x if has_weights else x.to(subject.device)


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the complaints about the labels and about the model's output into a refusal."""
    try:
        yield
    except Refusal:
        raise
    except (ValueError, TypeError) as error:
        raise Refusal(f"the model and the data do not fit: {error}") from error
    except Exception as error:
        raise Refusal(
            f"the model or its detector failed on the clean inputs: {described(error)}"
        ) from error
