"""The threat model in which the counter-attack's examples count against the user's accuracy."""

import math
from dataclasses import replace

import torch

from ...core import Threat, flat, per_row
from ...core.tensors import chunks
from ...recording import Recording
from ..setup import with_evident_box

_UNMOVED = 0.1  # of the features inside the box: an attack that leaves more alone has a mask


def threat_of(recording: Recording) -> Threat | None:
    """What the user's attack was surely allowed, or None if we have no attack for it."""
    call, threat = recording.call, with_evident_box(recording.call.threat)
    threat = replace(threat, minimal=False) if threat.minimal else threat
    if not call.has_ball or threat.feasible or not 0 < threat.largest_eps < math.inf:
        return None
    threat = _as_shown(threat, recording) if "box" in call.inferred else threat
    return None if (own := attackable(threat)) is None else _in_whole_steps(own, recording)


def attackable(threat: Threat) -> Threat | None:
    """An L0 attack may count pixels, whose channels go together. Ours counts single values."""
    if threat.p > 0:
        return threat
    channels = min(threat.clean.shape[1], threat.clean.shape[3]) if threat.clean.ndim == 4 else 1
    threat = replace(threat, eps=threat.eps // channels)
    return threat if threat.largest_eps and threat.boxed else None


def _in_whole_steps(threat: Threat, recording: Recording) -> Threat:
    """Features that the attack's results leave whole numbers, as they were, stay so in ours."""
    clean, whole, moved = threat.clean, [], []
    for part in chunks(clean):
        before, after = clean[part], recording.returned[part].to(clean).nan_to_num(0, 0, 0)
        whole.append(((before == before.round()) & (after == after.round())).all(0))
        moved.append((after != before).any(0))
    is_whole = torch.stack(whole).all(0)
    if clean.ndim > 2:  # an image's black pixels, and those clipped to white, are no sign of it
        is_whole = is_whole.all().expand_as(is_whole)
    if not (is_whole & torch.stack(moved).any(0)).any():
        return threat
    return replace(threat, integer=is_whole.expand_as(clean))


def _as_shown(threat: Threat, recording: Recording) -> Threat:
    """A hand-written attack states no box and no mask, so keep to where it went."""
    clean, results = threat.clean, (recording.returned, recording.last, recording.best.points)
    tried = torch.stack([clean, *(each.to(clean) for each in results)]).nan_to_num(0, 0, 0)
    if not threat.boxed:
        others = [dim for dim in range(tried.ndim) if dim != 2 or clean.ndim < 4]  # than channels
        low, high = tried.amin(others, True)[0], tried.amax(others, True)[0]
        threat = replace(threat, low=low.clamp(min=threat.low), high=high.clamp(max=threat.high))
    if threat.p < 2:  # whose steps leave most features as they are
        return threat
    moved = (tried != clean).any(0)
    stuck = per_row(~flat(moved).any(1), clean)
    inner = (threat.inset(clean) == clean) & ~stuck
    is_masked = (inner & ~moved).sum() > _UNMOVED * inner.sum()
    return replace(threat, mask=moved | (stuck & moved.any(0))) if is_masked else threat
