"""Switches `early_stop` on for a call, and puts the spared samples back into its result."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters.watch import Watch
from ..tracing import thrift
from ..tracing.anatomy import Anatomy
from ..tracing.best_point import Fix, is_random
from ..tracing.call import Call
from ..tracing.isolation import isolated
from ..tracing.threat import per_row
from .options import Options
from .session import Session

SPARED = "early_stop keeps each sample's first success, so the library's own result is not known"


def switch_on(
    watch: Watch, options: Options, session: Session, anatomy: Anatomy, model: Hashable
) -> str | None:
    """Returns why it stays off, if it does. A `model` is tested once."""
    call = watch.calls[0]
    if not options.fix or options.target is not None:
        return "it needs fix=True and no target"
    if reason := thrift.obstacle(call):
        return reason
    if model not in session.obstacles:
        with isolated(anatomy, session.next_seed()):
            session.obstacles[model] = _obstacle_in(call, anatomy)
    if session.obstacles[model] is None:
        watch.thrifts = [thrift.Thrift(each, watch.ending is not None) for each in watch.recorders]
    return session.obstacles[model]


def _obstacle_in(call: Call, anatomy: Anatomy) -> str | None:
    if is_random(call.model, call.threat.clean[:4]):
        return "the model is random, so a success may be a lucky draw"
    mixed = anatomy.mixes_rows() or thrift.mixes_rows(call.model, call.threat.clean)
    return "the model's scores depend on the other rows of the batch" if mixed else None


def spared(watch: Watch, part: int) -> Fix:
    """The library's own rows for spared samples mean nothing. These take their place."""
    best, rows = watch.recorders[part].best, watch.thrifts[part].spared
    return Fix(best.points, rows, best.predicted, rows)


def restored(returned: Tensor, rows: Fix) -> Tensor:
    return torch.where(per_row(rows.changed, rows.points), rows.points, returned.to(rows.points))


def including(fix: Fix, rows: Fix) -> Fix:
    return replace(fix, changed=fix.changed | rows.changed)
