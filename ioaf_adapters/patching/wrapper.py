"""The one safe wrapper, through which every hook runs.

The library's code runs exactly once and its exceptions pass unchanged. An error of ours is
reported; with `strict` it is raised, after the library has finished.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..adapters.hooks import Around, Attribute, Entry, Hook, Invocation, Tap
from ..adapters.interceptor import Interceptor, unwrapped
from ..core import is_unwatched
from ..core.cuda import is_capturing
from ..core.restoring import restoring
from ..evaluation.session import Watching
from ..recording.early_stop import NoneLeft
from .library_call import LibraryCall, Patched, current
from .replacements import Replacements

Watcher = Callable[[], Watching | None]
Original = Callable[..., Any]


def install(replacements: Replacements, hook: Hook, library: Patched, watcher: Watcher) -> None:
    if isinstance(hook, Attribute):
        replacements.set(hook.owner, hook.name, _Disguised(hook, library))
    elif isinstance(hook, Tap):
        replacements.wrap_methods(hook.owner, hook.name, partial(_tap, library, hook.around))
    elif isinstance(hook.owner, type):
        replacements.wrap_methods(hook.owner, hook.name, partial(_enter, library, hook, watcher))
    else:
        function = getattr(hook.owner, hook.name)
        replacements.wrap_function(function, partial(_enter, library, hook, watcher))


def _enter(
    library: Patched, entry: Entry, watcher: Watcher, original: Original, args: Any, kwargs: Any
) -> Any:
    invocation = Invocation(original, args, kwargs)
    if current.call is not None:
        if current.call.library.integration is library.integration:
            current.call.examine(invocation)
        return _tap(library, entry.nested, invocation.function, invocation.args, invocation.kwargs)
    if is_unwatched() or is_capturing() or (watching := watcher()) is None:
        return original(*args, **kwargs)
    watching[0].observer.before_attack()
    call = LibraryCall(library, entry, invocation, watching)
    with restoring(), call.entered():
        with call.watched.guarded():
            call.open()
        interceptor = call.interceptor
        if recording := bool(interceptor.recorders):
            original, args, kwargs = invocation.function, invocation.args, invocation.kwargs
        try:
            result = _unless_none_left(interceptor, partial(original, *args, **kwargs))
        except Exception as error:
            if recording:
                with call.watched.guarded():
                    interceptor.on_error(call.watched, error)
            call.watched.conclude(raising=True)
            raise
        else:
            result = call.close(result) if recording else result
        finally:
            interceptor.recorders = []  # a proxy that the user's code kept goes quiet
    call.watched.conclude()
    return result


def _unless_none_left(interceptor: Interceptor, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except NoneLeft:
        assert interceptor.ending is not None
        return interceptor.ending(interceptor.calls[0].threat.clean)  # the fix replaces each row


def _tap(
    library: Patched, around: Around | None, original: Original, args: Any, kwargs: Any
) -> Any:
    interceptor = current.listening_to(library)
    if interceptor is None or around is None:
        return original(*args, **kwargs)
    invocation = Invocation(original, args, kwargs)
    steps = around(interceptor, invocation)
    with interceptor.guarded():
        next(steps, None)
    try:
        result = invocation.function(*args, **kwargs)
        with interceptor.guarded(), suppress(StopIteration):
            steps.send(result)
    finally:
        with interceptor.guarded():
            steps.close()
    return result


class _Disguised:
    """A descriptor on the library's class, so that the user's instance holds nothing of ours."""

    def __init__(self, hook: Attribute, library: Patched) -> None:
        self._hook, self._library = hook, library

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        try:
            value = vars(instance)[self._hook.name]
        except KeyError:
            message = f"{type(instance).__name__!r} object has no attribute {self._hook.name!r}"
            raise AttributeError(message) from None
        if interceptor := current.listening_to(self._library):
            with interceptor.guarded():
                return self._hook.disguise(interceptor, instance, value)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._hook.name] = unwrapped(value)

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)
        del vars(instance)[self._hook.name]
