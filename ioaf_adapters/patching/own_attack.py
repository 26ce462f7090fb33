"""A hand-written attack, joined to the case that measures it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..adapters.handwritten.episode import Episode
from ..adapters.handwritten.query import Query
from ..adapters.hooks import Entry, Invocation
from ..tracing.anatomy import dissect
from .case import Case
from .current import inside
from .identity import Fingerprint
from .libraries import Library, Origin, Package
from .wrapper import reporting

HANDWRITTEN = Origin(
    Library("handwritten", "", "ioaf_patches.handwritten", ()), Package("handwritten", "", ())
)

NO_CLEAN = "its clean inputs are in none of the variables around it. Name it with --watch"
NO_RESULT = "its result was neither returned nor scored. Name the attack with --watch"
TRANSFORMED = "it takes input gradients through torch.func, where an attack cannot be followed"


class Attack:
    """An episode, with the case that measures it."""

    def __init__(self, episode: Episode, case: Case) -> None:
        self.episode, self.case = episode, case
        self.returned: Tensor | None = None
        self.elsewhere: tuple[Query, int] | None = None  # with the gradients taken before it
        self._anatomy = dissect(episode.network.parts)
        self._modes = [(module, module.training) for module in self._anatomy.modules]
        entry = Entry(None, episode.calls[0].attack, lambda _: episode, lambda _: episode.clean)
        with inside(HANDWRITTEN, case), reporting(case):
            case.open(entry, Invocation(print, (), {}))
        episode.begin()

    def is_on(self, query: Query) -> bool:
        """Whether the query went to the attacked model, or to a copy of it."""
        if query.network.parts == self.episode.network.parts:
            return True
        other = Fingerprint.of(dissect(query.network.parts).weights())
        return other.digest == Fingerprint.of(self._anatomy.weights()).digest

    def scored_elsewhere(self) -> Query | None:
        """Its last query, if that went to another model and no step followed."""
        is_last = self.elsewhere and self.elsewhere[1] == self.episode.gradients
        return self.elsewhere[0] if self.elsewhere and is_last else None

    def result(self) -> Tensor | None:
        if self.returned is None and (query := self.scored_elsewhere()):
            return self.episode.space.from_model(query.points)
        return self.episode.last_scored() if self.returned is None else self.returned

    def close(self, points: Tensor | None, error: Exception | None = None) -> Tensor | None:
        """Measure it, and return the best points if they are to be written back."""
        fixed = points
        with inside(HANDWRITTEN, self.case), reporting(self.case), self._as_it_was():
            if error:
                self.case.mourn(error)
            elif self.episode.obstacle and self.episode.recorders:
                self.case.skip("ambiguous", self.episode.obstacle)
            elif points is not None:
                fixed = self.case.close(points)
            elif self.episode.recorders:
                self.case.skip("ambiguous", NO_RESULT)
        self.episode.recorders = []
        self.case.conclude()
        return None if fixed is points else fixed

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """The program may have switched the model's mode since the attack."""
        now = [(module, module.training) for module, _ in self._modes]
        try:
            for module, training in self._modes:
                module.training = training
            with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
                yield
        finally:
            for module, training in now:
                module.training = training


def write_back(tensor: Tensor, old: Tensor, new: Tensor, clean: Tensor | None) -> Tensor:
    """The values for `tensor`, which holds `old` or, given `clean`, its perturbation."""
    values = new if clean is None else new - clean
    return torch.where((new != old).to(tensor.device), values.to(tensor), tensor.detach())
