"""Describes one call of a model by the program's own code, and what becomes of its scores.

We call such a forward pass a *query*. `tap` makes a `Query` of each, and the rest of `handwritten`
finds attacks among them. Two of its parts are filled in as the program goes on: `Backward` with its
gradients, and `Uses` with the predictions that are made from its scores.

The functions at the end say where in the program something happens. They look only at the program's
own stack frames, and skip those of PyTorch, of this package and of the test runner.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ...evaluation.counting import Comparison
from ...evaluation.identity import Site
from ...evaluation.statements import TRANSCRIPT, Moment
from .network import Network

_PLUMBING = {"ioaf_adapters", "torch", "runpy", "threading", "contextlib", "_pytest", "pluggy"}
_PLUMBING |= {"tensorflow", "keras", "tf_keras", "jax"}
_MOST_FRAMES = 12

Frames = tuple[tuple[FrameType, int], ...]
"""These are the program's running functions, innermost first, each with its current line."""

Penalty = Literal["distance", "network"]
"""A penalty is a loss term that bypasses the model: directly, or through another network."""


@dataclass(eq=False)
class Backward:
    """Holds the first gradients that a backward pass has sent through a query.

    `score_gradient` is the one at its scores, and `input_gradient` the one at its inputs.
    `input_hook` is our hook on those inputs. The program may use that tensor again, so `end` takes
    the hook off.
    """

    route: int | None = None  # This is the route of its query.
    happened: bool = False
    keeps_gradients: bool = True  # The gradients tell nothing more once the attack is known.
    score_gradient: Tensor | None = None
    input_gradient: Tensor | None = None
    penalty: Penalty | None = None
    loss: Tensor | None = None  # This is the value that was differentiated.
    hint: str | None = None  # The loss shows this task: see `task_hints.py`.
    input_hook: Any = None
    # This gives a true value while the query's autograd graph is alive.
    has_graph: Callable[[], object] = lambda: False

    @property
    def is_pending(self) -> bool:
        """This is true while its gradient may yet be taken."""
        return not self.happened and bool(self.has_graph())

    def end(self) -> None:
        if self.input_hook:
            self.input_hook.remove()


@dataclass(frozen=True)
class Decision:
    """Says that the program has made `predictions` from a query's scores, of shape (rows, top k).

    It has compared them with `labels`, or else they have left PyTorch and we have lost them. They
    are combined if they also depend on other queries, or on other rows, as a vote does.
    """

    comparison: Comparison
    predictions: np.ndarray
    labels: np.ndarray | None
    is_combined: bool
    moment: Moment


@dataclass(eq=False)
class Uses:
    """Holds what the program does with a query's scores, while a tensor made from them lives."""

    shape: tuple[int, ...] = ()
    as_classes: bool = False  # A loss or a prediction has treated them as class scores.
    are_read: bool = False  # They have left PyTorch, or one class was picked by its number.
    labels: Tensor | None = None  # These are a loss's targets, unless the model predicted them.
    by_pixel: bool = False  # A loss or a prediction has treated them as class scores of pixels.
    pixel_labels: Tensor | None = None  # Such a loss had these targets.
    ignore_index: int | None = None  # It was told to leave out the pixels with this label.
    hint: str | None = None  # The output shows this task: see `task_hints.py`.
    decisions: list[Decision] = field(default_factory=list)
    followers: list[Callable[[Decision], None]] = field(default_factory=list)

    @property
    def are_judged(self) -> bool:
        return self.are_read or bool(self.decisions)

    def add(self, decision: Decision) -> None:
        self.decisions.append(decision)
        for follower in self.followers:
            follower(decision)

    def follow(self, follower: Callable[[Decision], None]) -> None:
        """Give the follower each decision on these scores, past and future."""
        self.followers.append(follower)
        for decision in self.decisions:
            follower(decision)


@dataclass(eq=False)
class Query:
    """Holds one pass of the `network`, with copies of its input `points` and its `scores`.

    `leaves` are the tensors that the gradient of the points flows to. The query's `route` is a
    digest of the lines that led to it, and so the same at each step of a loop.

    A model that is no classifier gives a query that is not `of_classes`. Its scores mean nothing
    until the attack's goal has read them from the `output`, which is kept if some goal may need it.
    """

    network: Network
    points: Tensor
    scores: Tensor
    frames: Frames
    leaves: list[Tensor]
    is_grad_enabled: bool
    drawn: bool  # The program has drawn random numbers since its latest gradient or library attack.
    moment: Moment
    operations: int  # The thread's log of clamps and norms had so many entries before this query.
    uses: Uses
    backward: Backward
    is_in_attack: bool = False  # The attack's own loop or function makes this query.
    monitors: bool = False  # The attack makes it at each step, to follow its own progress.
    of_classes: bool = True
    output: Any = None
    variable: Tensor | None = None  # This copies the first of the `leaves`, if nothing judges it.
    is_on_tokens: bool = False  # The points are the embeddings of tokens.
    may_be_normalised: bool = True  # Otherwise we have seen its clean inputs in the same units.

    def __post_init__(self) -> None:
        self.takes_gradient = bool(self.leaves)
        self.route = route_of(self.frames)

    def depth_of(self, frame: FrameType | None) -> int | None:
        """Return how many calls outward from the query this frame is, or None if it is absent."""
        depths = (depth for depth, (running, _) in enumerate(self.frames) if running is frame)
        return next(depths, None)


def route_of(frames: Frames) -> int:
    """Return a digest of the lines that led here."""
    return hash(tuple((frame.f_code.co_filename, line) for frame, line in frames))


def moment_of(frames: Frames) -> Moment:
    """Return how far the program's output has got, and which of its functions are running."""
    return Moment(TRANSCRIPT.position, frozenset(frame_key(frame) for frame, _ in frames))


def frame_key(frame: FrameType) -> int:
    """Return a number for a running function, which does not keep its variables alive."""
    return hash((id(frame), id(frame.f_code)))


def site_of(frames: Frames, depth: int = 0) -> Site:
    """Return the line of the frame at this depth."""
    if not frames:
        return Site("<unknown>", 0, 0)
    frame, line = frames[min(depth, len(frames) - 1)]
    return Site(frame.f_code.co_filename, line, route=route_of(frames[depth:]))


def is_plumbing(frame: FrameType) -> bool:
    """Return whether the frame belongs to a framework, to us or to a launcher."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def user_frames(innermost: FrameType | None = None) -> Frames:
    """Return the program's running functions, from this frame or else the caller's outwards."""
    frames: list[tuple[FrameType, int]] = []
    frame = innermost or sys._getframe().f_back
    while frame and len(frames) < _MOST_FRAMES:
        if not is_plumbing(frame):
            frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return tuple(frames)
