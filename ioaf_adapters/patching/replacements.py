"""Replaces names in other people's code, and can put each one back.

A method is replaced on its class, and so reaches instances that exist already. A function has its
code swapped, since a program may have imported it by name before we came. The patching layer makes
all of its changes through a `Replacements`, so that `unpatch_all()` can undo them.
"""

import functools
import inspect
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..adapters.autograph import never_rewritten

Intercept = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""A function that is called instead of another, as `intercept(original, args, kwargs)`."""

_ABSENT = object()


class Replacements:
    """A set of changes that are undone together, the latest first."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def restore(self) -> None:
        """Undo all changes so far."""
        self._undo.close()

    def on_restore(self, undo: Callable[[], object]) -> None:
        """Have `restore` also undo a change that was made elsewhere."""
        self._undo.callback(undo)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. If the owner only inherited it, `restore` deletes it again."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undo.callback(_put_back, owner, name, before)

    def wrap_methods(self, base: type, name: str, intercept: Intercept) -> None:
        """Wrap the method wherever `base` or a subclass, present or future, defines it."""

        def wrap(cls: type) -> None:
            original = vars(cls).get(name)
            if inspect.isfunction(original):
                self.set(cls, name, _wrapper(original, intercept))

        family = [base]
        for cls in family:  # The list grows as we go.
            wrap(cls)
            children: list[type] = type.__subclasses__(cls)
            family += [child for child in children if child not in family]
        self._on_subclass(base, wrap)

    def wrap_function(self, function: types.FunctionType, intercept: Intercept) -> None:
        """Swap the function's code, which also reaches names imported earlier and partials."""
        original: Any = functools.update_wrapper(copy_function(function), function)
        del vars(original)["__wrapped__"]  # It would lead back to the changed function.
        self._undo.callback(setattr, function, "__kwdefaults__", original.__kwdefaults__)
        self._undo.callback(setattr, function, "__code__", original.__code__)
        wrapper = _wrapper(original, intercept)
        function.__kwdefaults__ = (original.__kwdefaults__ or {}) | {"_ioaf_wrapper": wrapper}
        function.__code__ = _trampoline.__code__.replace(co_name=function.__name__)
        self.set(function, "__wrapped__", original)
        self.set(function, "__signature__", inspect.signature(original))

    def wrap_global(self, module: types.ModuleType, name: str, intercept: Intercept) -> None:
        """Wrap a callable for the code of this one module, which finds it under that name."""
        original = getattr(module, name)

        @never_rewritten
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return intercept(original, args, kwargs)

        self.set(module, name, wrapper)

    def _on_subclass(self, base: type, react: Callable[[type], None]) -> None:
        """Call `react` with each subclass of `base` that is defined from now on."""
        metaclass = type(base)
        metaclass_init = vars(metaclass).get("__init__")
        if inspect.isfunction(metaclass_init):
            # Such a metaclass may reassign methods after __init_subclass__ has run. ART's does.
            def after_init(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                original(*args, **kwargs)
                new_class = args[0]
                if base in new_class.__mro__:
                    react(new_class)

            self.set(metaclass, "__init__", _wrapper(metaclass_init, after_init))
            return
        earlier = vars(base).get("__init_subclass__")

        def init_subclass(cls: Any, /, **kwargs: Any) -> None:
            if earlier:
                earlier.__get__(None, cls)(**kwargs)
            else:
                super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
            react(cls)

        self.set(base, "__init_subclass__", classmethod(init_subclass))


def copy_function(function: Any, code: types.CodeType | None = None, **names: Any) -> Any:
    """Return a copy of the function, with other `code` if that is given.

    The copy finds the values of `names` among its globals. The function's module stays as it is.
    """
    namespace = function.__globals__ | names if names else function.__globals__
    copy = types.FunctionType(
        code or function.__code__,
        namespace,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _put_back(owner: Any, name: str, before: Any) -> None:
    if before is not _ABSENT:
        setattr(owner, name, before)
    elif name in vars(owner):
        delattr(owner, name)


def _wrapper(original: Callable[..., Any], intercept: Intercept) -> Callable[..., Any]:
    # A plain function, since wrapt's function wrappers neither pickle nor deep-copy.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return intercept(original, args, kwargs)

    wrapper.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return never_rewritten(wrapper)


def _trampoline(*args: "Any", _ioaf_wrapper: "Any", **kwargs: "Any") -> "Any":
    # `wrap_function` gives a library's function this code, with our wrapper as a default argument.
    # So the library's module gains no name of ours. TensorFlow's AutoGraph compiles this source
    # again among that module's names, which is why the annotations are quoted.
    return _ioaf_wrapper(*args, **kwargs)
