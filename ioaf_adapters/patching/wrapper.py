"""The one safe wrapper, through which every hook in an attack library runs.

The library's code runs exactly once and its exceptions pass unchanged. An error of ours is
reported. With the option `strict` it is raised, after the library has finished.

An adapter asks for three kinds of hooks. An `Entry` begins a watched call, and runs `_enter`.
A `Tap` listens to a method during that call, and runs `_tap`. An `Attribute` reads differently
during that call, through the descriptor `_Disguised`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..adapters.autograph import as_without_us
from ..adapters.hooks import Around, Attribute, Entry, Hook, Invocation, Tap
from ..adapters.interceptor import Interceptor, unwrapped
from ..core import is_unwatched
from ..core.cuda import is_capturing
from ..core.restoring import restoring
from ..evaluation.session import Watching
from ..recording.early_stop import NoneLeft
from .library_call import LibraryCall, PatchedLibrary, current
from .replacements import Replacements

Watcher = Callable[[], Watching | None]
Original = Callable[..., Any]


def install(
    replacements: Replacements, hook: Hook, library: PatchedLibrary, watcher: Watcher
) -> None:
    """Put one hook into the library. At each call, `watcher()` says who is watching, if anyone."""
    if isinstance(hook, Attribute):
        replacements.set(hook.owner, hook.name, _Disguised(hook, library))
    elif isinstance(hook, Tap) and isinstance(hook.owner, type):
        replacements.wrap_methods(hook.owner, hook.name, partial(_tap, library, hook.around))
    elif isinstance(hook, Tap):
        replacements.wrap_global(hook.owner, hook.name, partial(_tap, library, hook.around))
    elif isinstance(hook.owner, type):
        replacements.wrap_methods(hook.owner, hook.name, partial(_enter, library, hook, watcher))
    else:
        function = getattr(hook.owner, hook.name)
        replacements.wrap_function(function, partial(_enter, library, hook, watcher))


def _enter(
    library: PatchedLibrary,
    entry: Entry,
    watcher: Watcher,
    original: Original,
    args: Any,
    kwargs: Any,
) -> Any:
    """Run an attack, record it if someone is watching, and return what the program is to get."""
    invocation = Invocation(original, args, kwargs)
    if current.call is not None:  # A nested attack belongs to the outermost call.
        if current.call.library.integration is library.integration:
            current.call.examine(invocation)
        return _tap(library, entry.nested, invocation.function, invocation.args, invocation.kwargs)
    # We do not watch our own attacks, and cannot read values while a CUDA graph is captured.
    watching = None if is_unwatched() or is_capturing() else watcher()
    if watching is None:
        return as_without_us(original)(*args, **kwargs)

    session, _ = watching
    session.observer.before_attack()
    call = LibraryCall(library, entry, invocation, watching)
    with restoring(), call.entered():
        with call.watched.guarded():
            call.open()
        interceptor = call.interceptor
        is_recorded = bool(interceptor.recorders)
        if is_recorded:  # The adapter and the patch may have changed the invocation.
            attack = partial(invocation.function, *invocation.args, **invocation.kwargs)
        else:
            attack = partial(as_without_us(original), *args, **kwargs)
        try:
            result = _run_until_all_broken(interceptor, attack)
        except Exception as error:
            if is_recorded:
                with call.watched.guarded():
                    interceptor.on_error(call.watched, error)
            call.watched.conclude(raising=True)
            raise
        else:
            if is_recorded:
                result = call.close(result)
        finally:
            interceptor.recorders = []  # A proxy that the user's code has kept now goes quiet.
    call.watched.conclude()
    return result


def _run_until_all_broken(interceptor: Interceptor, attack: Callable[[], Any]) -> Any:
    """Run the attack. Under the option `early_stop`, `NoneLeft` ends it once no sample is left."""
    try:
        return attack()
    except NoneLeft:
        assert interceptor.ending is not None
        # The clean inputs are placeholders: each row is replaced with its adversarial example.
        return interceptor.ending(interceptor.calls[0].threat.clean)


def _tap(
    library: PatchedLibrary, around: Around | None, original: Original, args: Any, kwargs: Any
) -> Any:
    """Call a library's method, inside the generator `around` if a call is being recorded."""
    interceptor = current.listening_to(library)
    if interceptor is None or around is None:
        return as_without_us(original)(*args, **kwargs)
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
    """A descriptor for an attribute that reads differently while a call is being recorded.

    It is on the library's class, so that the user's instance holds nothing of ours.
    """

    def __init__(self, hook: Attribute, library: PatchedLibrary) -> None:
        self._hook = hook
        self._library = library

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        try:
            value = vars(instance)[self._hook.name]
        except KeyError:
            message = f"{type(instance).__name__!r} object has no attribute {self._hook.name!r}"
            raise AttributeError(message) from None
        interceptor = current.listening_to(self._library)
        if interceptor:
            with interceptor.guarded():
                return self._hook.disguise(interceptor, instance, value)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        # An attack may hand the proxy that it has read to another attack.
        vars(instance)[self._hook.name] = unwrapped(value)

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)  # This raises the usual error if there is nothing to delete.
        del vars(instance)[self._hook.name]
