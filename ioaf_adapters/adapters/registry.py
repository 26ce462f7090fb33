"""The one list of the libraries that we can patch.

It holds our built-in integrations, and those that other packages publish as entry points.
"""

import importlib
from functools import cache
from importlib import metadata

from .._interruptions import raise_if_interruption
from ..reporting import warn
from ..reporting.library_titles import register_title
from .integration import Integration

ENTRY_POINT_GROUP = "ioaf_adapters.libraries"
_BUILT_IN = ("foolbox", "art", "torchattacks", "cleverhans", "autoattack", "secmlt")


def _built_in() -> list[Integration]:
    return [importlib.import_module(f".{folder}", __package__).INTEGRATION for folder in _BUILT_IN]


def register_titles() -> None:
    """Tell the reporting layer how a paper spells the name of each built-in library."""
    for integration in _built_in():
        register_title(integration.name, integration.title)


@cache
def integrations() -> dict[str, Integration]:
    """Return each integration by its name. An entry point cannot replace a built-in one."""
    by_name = {integration.name: integration for integration in _built_in()}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            integration = entry.load()
            if not isinstance(integration, Integration):
                raise TypeError(f"{entry.value} is no Integration")
            by_name.setdefault(integration.name, integration)
        except Exception as error:
            raise_if_interruption(error)
            warn(f"the adapter {entry.name!r} did not load: {error!r}")
    return by_name


def owner_of(attack: object) -> Integration | None:
    """Return the library of an attack, judging by its class or else by its looks."""
    for integration in integrations().values():
        if integration.defines(attack):
            return integration
    for integration in integrations().values():
        if integration.resembles(attack):
            return integration
    return None


def model_wrappers() -> tuple[str, ...]:
    """Return the prefixes of all libraries' modules whose classes only hold a user's model."""
    return tuple(prefix for library in integrations().values() for prefix in library.model_wrappers)
