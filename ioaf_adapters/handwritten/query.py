"""One call of a classifier by the user's own code."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor

from ..core import Model, Readout
from ..evaluation.identity import Site

_PLUMBING = ("ioaf_adapters", "torch", "runpy", "threading", "contextlib", "_pytest", "pluggy")
_DEEPEST = 12  # frames

Frames = tuple[tuple[FrameType, int], ...]  # the user's, innermost first, each with its line


Penalty = Literal["distance", "network"]
"""A term of the loss that reaches the perturbation past the model: directly, or through weights."""


@dataclass(frozen=True)
class Network:
    """The callables that the input went through in turn, with the first one's other arguments."""

    parts: tuple[Callable[..., Any], ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keyword: str | None  # under which the input was passed, if not by position
    autocast: tuple[str, torch.dtype] | None
    readout: Readout = field(default_factory=Readout, compare=False, kw_only=True)

    def model(self, source: Any = None) -> Model:
        return Model(self, source, readout=replace(self.readout))

    def own_rows(self, rows: int) -> dict[int | str, Tensor]:
        """The other arguments that have a row for each of so many inputs, by place or name."""
        given: dict[Any, Any] = dict(enumerate(self.args)) | self.kwargs
        tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
        return {key: it.detach() for key, it in tensors.items() if it.shape[:1] == (rows,)}

    def with_arguments(self, changes: Mapping[int | str, Tensor]) -> "Network":
        """Each on the device of the one that it replaces, since lengths stay on the host."""

        def new(key: int | str, old: Any) -> Any:
            return changes[key].to(old.device) if key in changes else old

        args = tuple(new(place, each) for place, each in enumerate(self.args))
        kwargs = {name: new(name, each) for name, each in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def __call__(self, points: Tensor) -> Any:
        device, dtype = self.autocast or ("cpu", None)
        with torch.autocast(device, dtype, enabled=self.autocast is not None, cache_enabled=False):
            if self.keyword:
                output = self.parts[0](**self.kwargs, **{self.keyword: points})
            else:
                output = self.parts[0](points, *self.args, **self.kwargs)
            for part in self.parts[1:]:
                output = part(output)
        return output


def current_autocast(device: torch.device) -> tuple[str, torch.dtype] | None:
    if device.type not in ("cpu", "cuda"):
        return None
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.is_autocast_enabled(device.type)
        return (device.type, torch.get_autocast_dtype(device.type)) if enabled else None
    if device.type == "cuda":
        return ("cuda", torch.get_autocast_gpu_dtype()) if torch.is_autocast_enabled() else None
    return ("cpu", torch.get_autocast_cpu_dtype()) if torch.is_autocast_cpu_enabled() else None


@dataclass(eq=False)
class Backward:
    """What became of a query's gradient: the first that was `sent` into its scores, and came out.

    `of_input` is the hook on its input. The program may use that tensor again, so it is `ended`.
    """

    place: int | None = None  # of the query
    happened: bool = False
    keeps: bool = True  # its gradients, which tell nothing more once the attack is known
    sent: Tensor | None = None
    gradient: Tensor | None = None
    penalty: Penalty | None = None
    of_input: Any = None
    has_graph: Callable[[], object] = bool

    @property
    def is_pending(self) -> bool:
        """Whether its gradient may yet be taken."""
        return not self.happened and bool(self.has_graph())

    def end(self) -> None:
        if self.of_input:
            self.of_input.remove()


@dataclass(eq=False)
class Query:
    """Its tensors are off the graph. `leaves` are those that the gradient of `points` flows to.

    `drawn`: the program has drawn random numbers since its latest gradient or library attack.
    """

    network: Network
    points: Tensor
    scores: Tensor
    frames: Frames
    leaves: list[Tensor]
    drawn: bool
    backward: Backward = field(default_factory=Backward)

    def __post_init__(self) -> None:
        self.takes_gradient, self.place = bool(self.leaves), place_of(self.frames)
        frame, line = self.frames[0] if self.frames else (sys._getframe(), 0)
        self.caller = frame.f_code, line, frame.f_lasti, id(frame)

    def keep(self) -> None:
        """The program may overwrite its tensors."""
        self.points, self.scores = self.points.clone(), self.scores.clone()

    def is_part_of(self, network: Network) -> bool:
        """Whether it went through only the first parts, as a backbone's does before its head."""
        own = self.network.parts
        return own == network.parts[: len(own)] != network.parts

    def depth_of(self, frame: FrameType | None) -> int | None:
        return next((at for at, (each, _) in enumerate(self.frames) if each is frame), None)


def place_of(frames: Frames) -> int:
    """A digest of the lines that led here."""
    return hash(tuple((frame.f_code.co_filename, line) for frame, line in frames))


def site_of(frames: Frames, depth: int = 0) -> Site:
    """The line of the frame at this depth."""
    if not frames:
        return Site("<unknown>", 0, 0)
    frame, line = frames[min(depth, len(frames) - 1)]
    return Site(frame.f_code.co_filename, line, route=place_of(frames[depth:]))


def user_frames() -> Frames:
    found: list[tuple[FrameType, int]] = []
    frame = sys._getframe().f_back
    while frame and len(found) < _DEEPEST:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            found.append((frame, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)
