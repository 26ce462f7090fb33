"""Says when two rows of clean inputs are the same sample.

Samples have no names, so a sample is known by a digest of its values. Each function here returns
one digest for each row of a batch, and they differ in what they take to be the same:

- `exact_digests` takes the same values in float32. The next two are built on it.
- `sample_ids` also takes an 8-bit image that has been normalised and brought back. Reports store
  these ids, and `reporting/same_samples.py` matches their records by id and label.
- `task_keys` also needs the same label, eps, mask, bounds and further inputs. Repair and the search
  use these keys to resume a stored run, and to share samples among processes.
- `quick_digests` looks at a few features only, so it is cheap enough for every query of a watched
  program. Its digests differ from process to process, and must never be stored.

Stored files hold the first three, so their values must not change.

To tell which sample a perturbed row of a query belongs to is a different question, since no digest
survives a perturbation. `recording/rows.py` answers it by distance where the threat model is known,
`handwritten/matching.py` by likeness where it is not, and `runner/results.py` for the results of
earlier attacks.
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .pixels import on_levels
from .precision import precise
from .references import References
from .tensors import CPU, chunks, flat, on_host
from .threat import Threat

_DIGEST_LENGTH = 12  # A digest has this many hexadecimal digits.
_QUICK_FEATURES = 256  # A quick digest reads at most this many features of a row.
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly, in step with no image's width.


def exact_digests(inputs: Tensor) -> list[str]:
    """Return a digest of each row's values, which is the same in any process."""
    rows = np.ascontiguousarray(on_host(precise(inputs.detach())), np.float32)
    return [_digest(row.data) for row in rows]


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:_DIGEST_LENGTH]


def sample_ids(inputs: Tensor) -> list[str]:
    """Return the id that a report gives each row.

    An 8-bit image that was normalised and brought back gets the id that it had before.
    """
    ids = []
    for rows in chunks(inputs):
        ids += exact_digests(on_levels(inputs[rows]))
    return ids


def ids_in(threat: Threat) -> list[str]:
    """Return the ids of a task's samples. One input makes several, if its references differ."""
    ids = sample_ids(threat.inputs)
    if threat.references is None:
        return ids
    rows = zip(ids, *digests_of(threat.references), strict=True)
    return [_digest("".join(row).encode()) for row in rows]


def digests_of(references: References) -> list[list[str]]:
    """Return a digest of each sample's entry, for each column of the references."""
    digests = []
    for column in references.columns:
        if isinstance(column, Tensor):
            digests.append([exact_digests(row.reshape(1, -1))[0] for row in column])
        else:
            digests.append([_digest(repr(_as_plain(entry)).encode()) for entry in column])
    return digests


def _as_plain(entry: object) -> object:
    """Return the entry with lists for its arrays, whose own text would leave values out."""
    return tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, entry)


def task_keys(threat: Threat, labels: Sequence[object]) -> list[str]:
    """Return a key for each sample, from its input and all that the task sets for it alone.

    `labels` are those that a report shows. The keys are the same in any process, whatever the
    order of the samples.
    """
    settings: list[object] = [threat.eps, threat.mask, threat.integer]
    if threat.feed:
        settings += threat.feed.args
    if not threat.is_manipulated:
        settings += filter(varies_by_sample, (threat.low, threat.high))

    columns = [exact_digests(threat.inputs), labels]
    if threat.references:
        columns += digests_of(threat.references)
    for setting in settings:
        if isinstance(setting, Tensor):
            columns.append(exact_digests(flat(setting)))
    return [" ".join(map(str, parts)) for parts in zip(*columns, strict=True)]


def varies_by_sample(setting: object) -> bool:
    """Return whether the setting is a tensor whose rows are not all equal."""
    return isinstance(setting, Tensor) and bool((setting != setting[:1]).any())


def quick_digests(inputs: Tensor) -> list[int]:
    """Return a digest of some features of each row, which is valid only within this process."""
    rows = on_host(sketch(inputs, _QUICK_FEATURES))
    return [hash(row.tobytes()) for row in rows]


def sketch(points: Tensor, most_features: int) -> Tensor:
    """Return a fixed choice of each row's features, of shape (rows, at most `most_features`).

    The sketch is in float32, with zero for each value that is not finite.
    """
    rows = flat(points)
    if rows.shape[1] > most_features:
        columns = _spread_columns(rows.shape[1], most_features)
        rows = rows[:, columns.to(rows.device)]
    return rows.float().nan_to_num(0, 0, 0)


@cache
def _spread_columns(features: int, most_features: int) -> Tensor:
    shares = (torch.arange(most_features, device=CPU) * _GOLDEN_RATIO).frac()
    return (shares * features).long().unique()
