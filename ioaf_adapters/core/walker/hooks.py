"""Tells a hook that is a part of the model from one that only observes it.

    layer.register_forward_hook(lambda layer, inputs, output: features.append(output))
    layer.register_forward_hook(lambda layer, inputs, output: output.clamp(max=LIMIT))

The first hook only observes. It must not see our queries, or the program would find our features
among its own. The second is a part of the model: it must run, and the attributes that it reads of a
module are settings. A change of its own globals, such as `LIMIT`, starts no new evaluation. A hook
only observes if all of this holds:

- It is the user's code, and not an installed package's.
- It returns nothing, or the output as it got it.
- It changes none of its arguments in place.
- It writes nothing that the model, or another hook that is a part of the model, reads.

In doubt a hook is a part of the model, since without it the scores might be wrong. So a hook
that keeps its records on a module may count as a part, and what it reads then tells models apart.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..bytecode.instructions import nested_code
from ..bytecode.names import may_give_a_result, passes_on_last_argument
from ..bytecode.writes import ARGUMENT
from ..origins import is_installed, is_ours
from .outline import Outline
from .parts import called_function
from .reachable import Reachable
from .writable import Writable, survey

_MODULE_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ASSIGNING_ANY_NAME = ("setattr", "vars", "__dict__", "register_buffer")
_IN_PLACE_FUNCTIONS = [name for name in vars(nn.functional) if name[0] != "_" and name[-1] == "_"]

HookTable = dict[int, Any]
"""One of the dictionaries in which PyTorch keeps hooks."""


def hook_tables(model: Reachable) -> Iterator[HookTable]:
    """Yield each table with hooks for all modules, or for one of these modules or parameters."""
    tables = [vars(nn.modules.module).get(f"_global{name}") for name in _MODULE_TABLES]
    tables += [vars(module).get(name) for module in model.modules for name in _MODULE_TABLES]
    parameters = [tensor for _, tensor in model.tensors if isinstance(tensor, nn.Parameter)]
    tables += [getattr(tensor, name, None) for tensor in parameters for name in _TENSOR_TABLES]
    return filter(None, tables)


def follow_hooks(hooks: list[Any], model: Reachable, companions: Reachable | None) -> set[int]:
    """Extend the walk of `model` to the hooks that are a part of it. Return the others' ids.

    `companions` is the program's other code that we run, which may read what a hook keeps. It is
    None if we cannot see all such code, and then every hook is a part of the model.
    """
    observers = {id(hook): hook for hook in hooks}
    while True:  # A hook that joins the model may read what another one writes.
        joining = [
            hook
            for hook in observers.values()
            if companions is None or not _only_observes(hook, model, companions)
        ]
        if not joining:
            return set(observers)
        for hook in joining:
            del observers[id(hook)]
        survey(joining, model)


def forward_hooks_in_model(outline: Outline) -> list[Any]:
    """Return those of the model's forward hooks that are a part of it."""
    hooks = outline.forward_hooks()
    if not hooks:
        return []
    model = Reachable().walk([outline.source, *outline.modules])
    observers = follow_hooks(hooks, model, companions=Reachable())
    return [hook for hook in hooks if id(hook) not in observers]


def is_our_hook(hook: Any) -> bool:
    return is_ours(str(getattr(called_function(hook), "__module__", "")))


def _only_observes(hook: Any, model: Reachable, companions: Reachable) -> bool:
    code = getattr(called_function(hook), "__code__", None)
    if code is None or is_our_hook(hook) or is_installed(code.co_filename):
        return False
    if may_give_a_result(code):
        # A backward hook's last argument is not the one that its result replaces.
        is_backward = any(hook in module._backward_hooks.values() for module in model.modules)
        if is_backward or not passes_on_last_argument(code):
            return False
    of_hook = Reachable(entries=frozenset({"__call__"})).walk([hook])
    writable = Writable(of_hook)
    if ARGUMENT in writable.names or not of_hook.used.isdisjoint(_ASSIGNING_ANY_NAME):
        return False
    if _may_work_in_place(of_hook):
        return False
    return not any(_reads_from_hook(reader, of_hook, writable) for reader in (model, companions))


def _may_work_in_place(of_hook: Reachable) -> bool:
    """Return whether the hook has a call like `F.relu_(x)` or `F.relu(x, inplace=True)`."""
    parts = (part for code in of_hook.codes for part in nested_code(code))
    keyword_lists = (value for part in parts for value in part.co_consts if type(value) is tuple)
    has_keyword = any("inplace" in keywords for keywords in keyword_lists)
    return has_keyword or not of_hook.used.isdisjoint(_IN_PLACE_FUNCTIONS)


def _reads_from_hook(reader: Reachable, of_hook: Reachable, writable: Writable) -> bool:
    """Return whether the reader's code may read anything that a hook writes or assigns."""
    if any(reader.has(item) for _, item in writable.named_objects()):
        return True
    assigned = writable.assigned_outside
    if any(map(reader.has, of_hook.instances)):  # The hook's `self` may be a part of the model.
        assigned = writable.assigned
    return any(_is_read(name, reader) for name in assigned)


def _is_read(name: str, reader: Reachable) -> bool:
    """Return whether the reader's code, or PyTorch's, may read an attribute of this name."""
    if reader.may_read(name) or hasattr(Tensor, name):
        return True
    layers = (module for module in reader.modules if type(module).__module__.startswith("torch."))
    return any(hasattr(layer, name) for layer in layers)
