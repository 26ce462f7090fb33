"""One call of a model by the program's own code, and what the program does with its scores."""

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

_PLUMBING = ("ioaf_adapters", "torch", "runpy", "threading", "contextlib", "_pytest", "pluggy")
_MOST_FRAMES = 12

Frames = tuple[tuple[FrameType, int], ...]
"""The program's running functions, innermost first, each with its current line."""

Penalty = Literal["distance", "network"]
"""A term of the loss that reaches the perturbation past the model: directly, or through weights."""


@dataclass(eq=False)
class Backward:
    """What became of a query's gradient: the first that was `sent` into its scores, and came out.

    `of_input` is the hook on its input. The program may use that tensor again, so we `end` it.
    """

    route: int | None = None
    happened: bool = False
    keeps: bool = True  # The gradients tell nothing more once the attack is known.
    sent: Tensor | None = None
    gradient: Tensor | None = None
    penalty: Penalty | None = None
    of_input: Any = None
    has_graph: Callable[[], object] = bool

    @property
    def is_pending(self) -> bool:
        """This is true while its gradient may yet be taken."""
        return not self.happened and bool(self.has_graph())

    def end(self) -> None:
        if self.of_input:
            self.of_input.remove()


@dataclass(frozen=True)
class Decision:
    """The program has made `predictions` from a query's scores, of shape (rows, top k).

    It has compared them with `labels`, or else they have left PyTorch and we have lost them.
    They are `combined` if they also depend on other queries, or on other rows, as a vote does.
    """

    comparison: Comparison
    predictions: np.ndarray
    labels: np.ndarray | None
    is_combined: bool
    moment: Moment


@dataclass(eq=False)
class Uses:
    """What the program does with a query's scores. It lives as long as a tensor made from them."""

    shape: tuple[int, ...] = ()
    as_classes: bool = False  # A loss or a prediction has treated them as class scores.
    are_read: bool = False  # They have left PyTorch, or one class was picked by its number.
    labels: Tensor | None = None  # A loss has used these classes, which are no predictions.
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
        """Pass it each decision, past and future."""
        self.followers.append(follower)
        for decision in self.decisions:
            follower(decision)


@dataclass(eq=False)
class Query:
    """`points` and `scores` are copies. `leaves` are the tensors that their gradient flows to.

    Its `route` is a digest of the lines that led to it, and so the same at each step of a loop.
    """

    network: Network
    points: Tensor
    scores: Tensor
    frames: Frames
    leaves: list[Tensor]
    is_grad_enabled: bool
    drawn: bool  # The program has drawn random numbers since its latest gradient or library attack.
    moment: Moment
    operations: int  # So many projections had been seen.
    uses: Uses
    backward: Backward
    is_in_attack: bool = False  # The attack's own loop or function makes it.
    monitors: bool = False  # It does so at each step.

    def __post_init__(self) -> None:
        self.takes_gradient = bool(self.leaves)
        self.route = route_of(self.frames)

    def depth_of(self, frame: FrameType | None) -> int | None:
        depths = (depth for depth, (running, _) in enumerate(self.frames) if running is frame)
        return next(depths, None)


def route_of(frames: Frames) -> int:
    """Return a digest of the lines that led here."""
    return hash(tuple((frame.f_code.co_filename, line) for frame, line in frames))


def moment_of(frames: Frames) -> Moment:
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
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def user_frames(innermost: FrameType | None = None) -> Frames:
    frames: list[tuple[FrameType, int]] = []
    frame = innermost or sys._getframe().f_back
    while frame and len(frames) < _MOST_FRAMES:
        if not is_plumbing(frame):
            frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return tuple(frames)
