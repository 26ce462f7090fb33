"""A hand-written attack that the user has named, with `@watch`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..adapters.handwritten.episode import Episode, Overrides
from ..adapters.handwritten.query import Query
from ..adapters.handwritten.space import is_near, optimised_leaves
from ..adapters.handwritten.suspect import Suspect, is_same
from ..adapters.watch import StandIn
from ..tracing.anatomy import dissect
from ..tracing.isolation import isolated
from ..tracing.model import Model
from . import queries
from .case import Case
from .current import is_busy
from .identity import call_site
from .options import Options
from .own_attack import HANDWRITTEN, Attack, write_back
from .session import Session
from .wrapper import reporting

_MOST_COPIES = 3
_NO_INPUTS = "none of its arguments is a batch of floating-point inputs"
_NO_QUERY = "it made no query of a classifier near its inputs"


class _Named:
    """All queries near the inputs are the attack's, so nothing has to be told apart."""

    def __init__(
        self, function: Callable[..., Any], inputs: Tensor, case: Case, given: Overrides
    ) -> None:
        self.suspect: Suspect | None = None
        self.attack: Attack | None = None
        self.has_labels = True
        self._earlier: list[Suspect] = []
        self._code = getattr(function, "__code__", None)
        self._inputs, self._case, self._given = inputs.detach().clone(), case, given

    def hear(self, query: Query) -> None:
        if not self._case.errors:
            with reporting(self._case):
                self._hear(query)

    def before_weights_change(self, weights: object) -> None:
        pass

    def _hear(self, query: Query) -> None:
        if not self.attack:
            # A loss may sum over several copies of the inputs. The first is the plain one.
            self.suspect = next(
                (it for it in self._earlier if it.gradient is not None), self.suspect
            )
        suspect = self.suspect
        if suspect is None or (
            suspect.gradient is None and query.takes_gradient and not self.attack
        ):
            leaves = optimised_leaves(query.points) if query.takes_gradient else []
            suspect = Suspect(query, leaves, self._inputs)
            if suspect.clean is not None:
                self._earlier, self.suspect = [*self._earlier[:_MOST_COPIES], suspect], suspect
            return
        points = suspect.space.from_model(query.points)
        if points is None:
            return
        if self.attack is None:
            if not query.takes_gradient and suspect.is_aside(points):
                return
            self.open(points, query.scores)
        assert self.attack is not None
        if self.attack.episode.claims(points, in_call=True):
            if self.attack.is_on(query):
                self.attack.episode.take(query, points)
                return
            if query.takes_gradient:
                query.scores.register_hook(self.attack.episode.note_ally)
            if points.shape == self._inputs.shape and not is_same(points, self._inputs):
                self.attack.returned = points.clone()

    def open(self, second: Tensor, scores: Tensor) -> None:
        assert self.suspect is not None
        codes = [frame.f_code for frame, _ in self.suspect.frames]
        depth = codes.index(self._code) if self._code in codes else 0
        if not self.has_labels:  # any that it holds, it made from its own predictions
            self.suspect.labels = [each for each in self.suspect.labels if each.depth > depth]
        episode = Episode(self.suspect, second, scores.detach(), depth, self._given)
        self.attack = Attack(episode, self._case)


def run_watched(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    session: Session,
    options: Options,
) -> Any:
    if is_busy() or isinstance(queries.current(), _Named):
        return function(*args, **kwargs)
    session.observer.before_attack()
    name = getattr(function, "__name__", type(function).__name__)
    case = Case(HANDWRITTEN, session, options, call_site("handwritten"))
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    inputs = next((each for each in tensors if each.is_floating_point() and each.ndim > 1), None)
    if inputs is None or not len(inputs):
        if inputs is None:
            case.skip("not-covered", _NO_INPUTS, name)
        return function(*args, **kwargs)
    named = _Named(function, inputs, case, Overrides(*session.observer.stated))
    named.has_labels = sum(isinstance(each, Tensor) for each in (*args, *kwargs.values())) > 1
    args, kwargs = _with_model_tapped(args, kwargs)
    seen = session.calls
    try:
        with queries.listening(named):
            result = function(*args, **kwargs)
    except Exception as error:
        with queries.deaf(), reporting(case):
            if named.suspect and not named.attack:
                named.open(named.suspect.start, named.suspect.scores)
            if named.attack:
                named.attack.close(None, error)
        raise
    with queries.deaf():
        if named.suspect and not named.attack and not case.errors:
            with reporting(case):
                _open_single_step(named, named.suspect, result)
        if named.attack and not case.errors:
            return _finished(named.attack, result)
    if not case.errors and session.calls == seen:  # unless it left the work to a library
        case.skip("not-covered", _NO_QUERY, name, len(inputs))
    case.conclude()
    return result


def _open_single_step(named: _Named, suspect: Suspect, result: Any) -> None:
    assert suspect.clean is not None
    point = suspect.start
    if isinstance(result, Tensor) and result.shape == point.shape:
        point = result.detach().to(point)
        point = point if is_near(point, suspect.clean) else suspect.clean + point
    if suspect.gradient is not None or not is_same(point, suspect.clean):
        network = suspect.network
        with isolated(dissect(network.parts), 0):  # which way its labels moved tells its goal
            scores = Model(network, None).scores(suspect.space.to_model(point))
        named.open(point, scores)


def _finished(attack: Attack, result: Any) -> Any:
    found = attack.episode.find(result)
    attack.episode.fixable = found is not None and not isinstance(result, dict)
    if found is None:
        attack.close(attack.result())
        return result
    tensor, points, is_step = found
    if (fixed := attack.close(points.clone())) is None:
        return result
    values = write_back(tensor, points, fixed, attack.episode.clean if is_step else None)
    values = values.requires_grad_(tensor.requires_grad)
    if result is tensor:
        return values
    parts = [values if each is tensor else each for each in result]
    return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)


def _with_model_tapped(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Modules are heard anyway. A model that is a plain function gets a stand-in."""

    def query(model: Any, *args: Any, **kwargs: Any) -> Any:
        def run(_: Any, *args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        return queries.tap(model, run, (model, *args), kwargs, None)

    given = [*args, *kwargs.values()]
    model = next((each for each in given if callable(each)), None)
    if model is None or any(isinstance(each, nn.Module) for each in given[:2]):
        return args, kwargs
    stand_in = StandIn(model, query)
    return (
        tuple(stand_in if each is model else each for each in args),
        {key: stand_in if value is model else value for key, value in kwargs.items()},
    )
