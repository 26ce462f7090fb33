"""What all our results have in common."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from .document import Report


@dataclass(frozen=True, repr=False)
class Result:
    """It prints, and shows in a notebook, as its `report` does."""

    report: Report = field(default_factory=Report, kw_only=True, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Its fields as JSON can hold them, but for the report and the adversarial examples."""
        names = [each.name for each in fields(self) if each.name not in ("report", "adversarials")]
        return {name: _plain(getattr(self, name)) for name in names}

    def __str__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [asdict(each) if hasattr(each, "__dataclass_fields__") else each for each in value]
    return value if isinstance(value, float | int | dict | None) else str(value)
