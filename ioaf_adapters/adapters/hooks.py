"""The hooks that an adapter asks the patching layer to install in its library.

An adapter's `hooks(module)` returns a list of three kinds. An `Entry` is where a call of an attack
begins. A `Tap` is a method that we listen to during such a call, and an `Attribute` is one that
reads differently during it. These are plain data: `patching/wrapper.py` installs them.
"""

import inspect
from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from .arrays import takes_gradient
from .interceptor import Interceptor

# This holds the name of the library whose attack is running, and the name that it was imported by.
# The two differ for a copy of the library inside a repository.
RUNNING: ContextVar[tuple[str, str]] = ContextVar("running", default=("", ""))


class NotCovered(Exception):
    """An adapter raises this for a call that is to run untouched. The message says why."""


@dataclass
class Invocation:
    """An intercepted call that has yet to be made. For a method, position 0 is `self`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str | None = None) -> Any:
        """Return an argument, whether it was given by position or by keyword, or else None.

        `name` is its keyword, which is needed only where the signature does not tell it.
        """
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name or self._name(position))

    def replace(self, position: int, value: Any) -> None:
        """Replace an argument, and leave the caller's own tuple and dictionary as they are."""
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = self.kwargs | {self._name(position): value}

    def by_name(self) -> dict[str, Any]:
        """Return all arguments by their names, with the defaults of those that were not given."""
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def _name(self, position: int) -> str:
        names = list(inspect.signature(self.function).parameters)
        return names[position] if position < len(names) else ""


Steps = Generator[None, Any, None]
Around = Callable[[Any, Invocation], Steps]
"""A generator function that surrounds one call, and is given the interceptor and the invocation.

It runs up to its one `yield` before the call, and is sent the call's result. If it returns without
yielding, the call is made all the same.
"""


@dataclass(frozen=True)
class Entry:
    """A way into an attack: a function of a module, or a method of a class and its subclasses.

    Attributes:
        owner: The module or the class.
        name: The name of the function or method.
        describe: Reads a call into an `Interceptor`. It may replace the call's arguments.
        inputs: The position of the clean inputs, with their keyword if the signature hides it.
        nested: What runs instead of `describe` if the call is made inside another attack.
    """

    owner: Any
    name: str
    describe: Callable[[Invocation], Interceptor]
    inputs: tuple[int] | tuple[int, str]
    nested: Around | None = None


@dataclass(frozen=True)
class Tap:
    """What `around` surrounds during a watched call.

    That is a method of a class and its subclasses, or a function as the code of a module calls it.
    """

    owner: Any
    name: str
    around: Around


@dataclass(frozen=True)
class Attribute:
    """An attribute that reads as `disguise(interceptor, instance, value)` during a watched call."""

    owner: type
    name: str
    disguise: Callable[[Any, Any, Any], Any]


Hook = Entry | Tap | Attribute


def record_query(interceptor: Interceptor, invocation: Invocation) -> Steps:
    """Record a call of a method that maps its first argument to the attacked model's scores."""
    owner = invocation.args[0]
    points = invocation.argument(1)
    if interceptor.early_stops:
        model = partial(invocation.function, owner)
        invocation.function = lambda *_, **__: interceptor.forward(model, points)
    with interceptor.paused():
        output = yield
        interceptor.observe(points, output, step=takes_gradient(points))
