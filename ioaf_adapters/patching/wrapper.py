"""The one safe wrapper, through which every hook runs.

The library's code runs exactly once and its exceptions pass unchanged. An error of ours is
reported; with `strict` it is raised, after the library has finished.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..adapters.hooks import Around, Attribute, Entry, Hook, Invocation, Tap
from ..adapters.watch import Watch, genuine
from ..tracing.thrift import NoneLeft
from .case import Case
from .current import current, inside
from .ledger import Ledger
from .libraries import Origin
from .options import Options
from .session import Session

Listener = Callable[[], tuple[Session, Options] | None]
Original = Callable[..., Any]


def install(ledger: Ledger, hook: Hook, origin: Origin, listener: Listener) -> None:
    if isinstance(hook, Attribute):
        ledger.set(hook.owner, hook.name, _Disguised(hook, origin))
    elif isinstance(hook, Tap):
        ledger.wrap_methods(hook.owner, hook.name, partial(_tap, origin, hook.around))
    elif isinstance(hook.owner, type):
        ledger.wrap_methods(hook.owner, hook.name, partial(_enter, origin, hook, listener))
    else:
        ledger.wrap_function(
            getattr(hook.owner, hook.name), partial(_enter, origin, hook, listener)
        )


def _enter(
    origin: Origin,
    entry: Entry,
    listener: Listener,
    original: Original,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    invocation = Invocation(original, args, kwargs)
    if current.case is not None:
        if current.origin and current.origin.library is origin.library:
            current.case.examine(invocation)
        return _tap(origin, entry.nested, invocation.function, invocation.args, invocation.kwargs)
    audience = None if current.muted else listener()
    if audience is None:
        return original(*args, **kwargs)
    audience[0].observer.before_attack()
    case = Case(origin, *audience)
    with inside(origin, case), reporting(case):
        case.open(entry, invocation)
    watch = case.watch
    if watch.recorders:
        original, args, kwargs = invocation.function, invocation.args, invocation.kwargs
    with inside(origin, case):
        try:
            result = _unless_none_left(watch, partial(original, *args, **kwargs))
        except Exception as error:
            watch.busy = True
            with reporting(case):
                case.mourn(error)
            audience[0].observer.after_call()
            raise
        else:
            watch.busy = True
            with reporting(case):
                result = case.close(result)
        finally:
            watch.recorders = []  # a stand-in that the user's code kept goes quiet
    case.conclude()
    return result


def _unless_none_left(watch: Watch, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except NoneLeft:
        assert watch.ending is not None
        return watch.ending(watch.calls[0].threat.clean)  # the best points then replace each row


def _tap(
    origin: Origin,
    around: Around | None,
    original: Original,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    watch = current.listening_to(origin)
    if watch is None or around is None:
        return original(*args, **kwargs)
    invocation = Invocation(original, args, kwargs)
    steps = around(watch, invocation)
    with watch.guarded():
        next(steps, None)
    try:
        result = invocation.function(*args, **kwargs)
        with watch.guarded(), suppress(StopIteration):
            steps.send(result)
    finally:
        with watch.guarded():
            steps.close()
    return result


@contextmanager
def reporting(case: Case) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        case.fail(error)


class _Disguised:
    """A descriptor on the library's class, so that the user's instance holds nothing of ours."""

    def __init__(self, hook: Attribute, origin: Origin) -> None:
        self._hook = hook
        self._origin = origin

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        try:
            value = vars(instance)[self._hook.name]
        except KeyError:
            message = f"{type(instance).__name__!r} object has no attribute {self._hook.name!r}"
            raise AttributeError(message) from None
        if watch := current.listening_to(self._origin):
            with watch.guarded():
                return self._hook.disguise(watch, instance, value)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._hook.name] = genuine(value)

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)
        del vars(instance)[self._hook.name]
