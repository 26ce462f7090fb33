"""Keeps our queries from the hooks that the program has put on its model.

A hook that only observes is not called for them. Any other hook is a part of the model: it runs,
and what it writes is undone. In doubt a hook runs, since without it the scores might be wrong.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor, nn

from .code_names import names_in, passes_on_last_argument
from .origins import is_installed, is_ours
from .reachable import Reachable
from .threads import ByThread, Threads, substitute
from .writable import Writable, survey
from .writes import ARGUMENT

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ASSIGNING_ANY_NAME = ("setattr", "vars", "__dict__", "register_buffer")

HookTable = dict[int, Any]


def mute_or_follow_hooks(
    undo: ExitStack, reachable: Reachable, threads: Threads, readers: Reachable | None
) -> None:
    """Mute each hook of `reachable` that only observes, and extend the walk to all the others.

    `readers` holds the program's other code that we run, which may read what a hook keeps. It is
    None if we cannot see all such code, and then no hook is muted.
    """
    handled: set[int] = set()
    while True:  # A hook may lead to a further module, which has hooks of its own.
        tables = [table for table in _hook_tables(reachable) if id(table) not in handled]
        if not tables:
            return
        handled.update(map(id, tables))
        hooks = [(table, key, hook) for table in tables for key, hook in list(table.items())]
        observers = _observers([hook for _, _, hook in hooks], reachable, readers)
        for table, key, hook in hooks:
            if id(hook) in observers:
                substitute(undo, table, key, ByThread(threads, _do_nothing, hook))
            elif threads.is_alone and not is_ours(_module_of(hook)):
                undo.callback(table.setdefault, key, hook)  # It may remove itself once it has run.


def _hook_tables(reachable: Reachable) -> Iterator[HookTable]:
    tables = [vars(nn.modules.module).get(f"_global{name}") for name in _TABLES]
    tables += [vars(module).get(name) for module in reachable.modules for name in _TABLES]
    parameters = [tensor for _, tensor in reachable.tensors if isinstance(tensor, nn.Parameter)]
    tables += [getattr(tensor, name, None) for tensor in parameters for name in _TENSOR_TABLES]
    return (table for table in tables if table)


def _observers(hooks: list[Any], reachable: Reachable, readers: Reachable | None) -> set[int]:
    """Return the ids of the hooks that only observe. The walk goes on through the others."""
    candidates = {id(hook): hook for hook in hooks}
    while True:  # One hook may read what another has written.
        active = [
            hook
            for hook in candidates.values()
            if readers is None or not _only_observes(hook, [reachable, readers])
        ]
        if not active:
            return set(candidates)
        for hook in active:
            del candidates[id(hook)]
        survey(active, reachable)


def _only_observes(hook: Any, readers: list[Reachable]) -> bool:
    """Return whether the hook is the user's, and changes neither a pass nor what a reader reads."""
    code = getattr(_function_of(hook), "__code__", None)
    if code is None or is_ours(_module_of(hook)) or is_installed(code.co_filename):
        return False
    if names_in(code).gives_a_result and not _passes_on(hook, code, readers[0]):
        return False
    reached = Reachable(entries=frozenset({"__call__"})).walk([hook])
    writable = Writable(reached)
    if ARGUMENT in writable.names or not reached.used.isdisjoint(_ASSIGNING_ANY_NAME):
        return False
    state = (*reached.containers, *reached.tensors, *reached.buffers)
    written = [item for _, item in state if writable.is_named(item)]
    for reader in readers:
        assigned = writable.assigned_outside
        if any(map(reader.has, reached.instances)):  # The hook's `self` may be a part of the model.
            assigned = writable.assigned
        if any(map(reader.has, written)) or any(_is_read(name, reader) for name in assigned):
            return False
    return True


def _passes_on(hook: Any, code: CodeType, model: Reachable) -> bool:
    """Return whether the hook's result changes nothing, as that of `return output` does."""
    # A backward hook's last argument is not the one that its result replaces.
    is_backward = any(hook in module._backward_hooks.values() for module in model.modules)
    return passes_on_last_argument(code) and not is_backward


def _is_read(name: str, model: Reachable) -> bool:
    """Return whether the model's code, or PyTorch's, may read an attribute of this name."""
    if model.names(name) or hasattr(Tensor, name):
        return True
    layers = (module for module in model.modules if type(module).__module__.startswith("torch."))
    return any(hasattr(layer, name) for layer in layers)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, partial):
        hook = hook.func
    return hook if hasattr(hook, "__code__") else type(hook).__call__


def _module_of(hook: Any) -> str:
    return str(getattr(_function_of(hook), "__module__", ""))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
