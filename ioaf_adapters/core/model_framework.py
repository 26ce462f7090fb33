"""Tells in which framework a model is written, where no attack library says so."""

from torch import Tensor, nn

from .frameworks import Backend, Bridge, backend_named
from .frameworks.objects import framework_of_object
from .model_state import state_of
from .walker.reachable import Reachable


def backend_for(model: object, inputs: object = None) -> Backend | None:
    """Return the back end for a model that the user gave with these inputs, or None for PyTorch.

    A model shows its framework by its class. A function shows it by the class of the inputs or, if
    those are NumPy's, by what it holds and names.
    """
    if isinstance(model, Bridge):
        return model.backend
    framework = framework_of_object(model)
    if framework is None and not isinstance(model, nn.Module) and not isinstance(inputs, Tensor):
        framework = _framework_of_function(model, inputs)
    return backend_named(framework) if framework else None


def _framework_of_function(function: object, inputs: object) -> str | None:
    state = state_of(function)
    if state.modules:
        return None
    if framework_of_object(inputs):
        return framework_of_object(inputs)
    reachable = Reachable().walk([function])
    if reachable.modules or reachable.names_torch:
        return None
    signs = [*map(framework_of_object, state.variables), *sorted(reachable.frameworks)]
    return next(filter(None, signs), None)
