"""The libraries that we can patch: ours, and those of other packages' entry points."""

import importlib
from functools import cache
from importlib import metadata

from .._interruptions import raise_if_interruption
from ..reporting import warn
from .integration import Integration

ENTRY_POINT_GROUP = "ioaf_adapters.libraries"
_BUILT_IN = ("foolbox", "art", "torchattacks", "cleverhans", "autoattack", "secmlt")


@cache
def integrations() -> dict[str, Integration]:
    modules = (importlib.import_module(f".{name}", __package__) for name in _BUILT_IN)
    found = {each.INTEGRATION.name: each.INTEGRATION for each in modules}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            if not isinstance(integration := entry.load(), Integration):
                raise TypeError(f"{entry.value} is no Integration")
            found.setdefault(integration.name, integration)
        except Exception as error:
            raise_if_interruption(error)
            warn(f"the adapter {entry.name!r} did not load: {error!r}")
    return found


def owner_of(attack: object) -> Integration | None:
    known = integrations().values()
    by_class = next((each for each in known if each.defines(attack)), None)
    return by_class or next((each for each in known if each.resembles(attack)), None)


def model_wrappers() -> tuple[str, ...]:
    return tuple(name for each in integrations().values() for name in each.model_wrappers)
