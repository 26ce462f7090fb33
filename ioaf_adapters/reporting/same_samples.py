"""Recognises samples whose digests differ only because a normalisation has rounded them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from .data import Evaluation

_SAME = 1e-4  # of the largest margin; they are stored to five digits
_TELLING = 4  # distinct margins, which do not all agree by chance


def with_shared_ids(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Where one model gives the same labels the same clean margins, the first's ids serve all."""
    earlier: defaultdict[Hashable, list[Any]] = defaultdict(list)
    found = []
    for each in evaluations:
        field = "records" if each.records else "search_records"
        records: Any = getattr(each, field)
        margins = records.get("clean_margin", [None])
        if each.model and each.bounds and None not in margins and len(set(margins)) >= _TELLING:
            alike = earlier[each.model, tuple(each.bounds), tuple(records["label"])]
            first = next((it for it in alike if _agree(it["clean_margin"], margins)), records)
            alike += [records] * (first is records)
            if first["id"] != records["id"]:
                changes: Any = {field: records | {"id": first["id"]}}
                each = replace(each, **changes)
        found.append(each)
    return found


def _agree(first: list[float], second: list[float]) -> bool:
    noise = _SAME * max(map(abs, first))
    return all(abs(one - other) <= noise for one, other in zip(first, second, strict=True))
