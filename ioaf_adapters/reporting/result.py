"""This module defines the base class of what `repair`, `search` and the checks return.

It gives every such result a `report`, a `to_dict()`, a text form and a notebook view.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from .document import Report


@dataclass(frozen=True, repr=False)
class Result:
    """A result prints, and shows in a notebook, as its `report` does."""

    report: Report = field(default_factory=Report, kw_only=True, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON can hold them, without the report and the examples."""
        return {
            attribute.name: _as_json_value(getattr(self, attribute.name))
            for attribute in fields(self)
            if attribute.name not in ("report", "adversarials")
        }

    def __str__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _as_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_dict_if_dataclass(item) for item in value]
    if isinstance(value, float | int | dict | None):
        return value
    return str(value)


def _as_dict_if_dataclass(item: Any) -> Any:
    if hasattr(item, "__dataclass_fields__"):
        return asdict(item)
    return item
