"""Finds the threat model in which the counter-attack's examples count against the user's accuracy.

An example proves nothing if the user's attack was not allowed to make it. So wherever the attack
did not state a limit, we keep to what its results show: their range, the features that they move,
and whether they are whole numbers.
"""

import math
from dataclasses import replace

import torch

from ...core import Threat, flat, per_row
from ...core.image_layout import has_channels_last
from ...core.tensors import chunks
from ...recording import Recording
from ..setup import with_evident_box

_UNMOVED_SHARE = 0.1  # of the features inside the box; an attack that leaves more alone has a mask


def threat_of(recording: Recording) -> Threat | None:
    """Return what the user's attack was surely allowed, or None if we have no attack for that."""
    call = recording.call
    threat = with_evident_box(call.threat)
    if threat.minimal:
        threat = replace(threat, minimal=False)
    if not call.has_ball or threat.feasible or not 0 < threat.largest_eps < math.inf:
        return None
    if "box" in call.inferred:
        threat = _within_what_was_tried(threat, recording)
    narrowed = attackable(threat)
    if narrowed is None:
        return None
    return _in_whole_steps(narrowed, recording)


def attackable(threat: Threat) -> Threat | None:
    """Return the threat model as our attacks have to read it, or None if nothing is left of it.

    An L0 attack may count pixels, whose channels go together. Ours count single values.
    """
    if threat.p > 0:
        return threat
    shape = threat.clean.shape
    channels = min(shape[1], shape[3]) if len(shape) == 4 else 1
    threat = replace(threat, eps=threat.eps // channels)
    if not threat.largest_eps or not threat.boxed:
        return None
    return threat


def _in_whole_steps(threat: Threat, recording: Recording) -> Threat:
    """Keep the features whole that are whole numbers both before and after the user's attack."""
    clean = threat.clean
    first_row = clean[:1]
    if clean.ndim > 2 and not torch.equal(first_row, first_row.round()):
        return threat  # An image counts only if all of its values are whole.
    whole_by_chunk = []
    moved_by_chunk = []
    for part in chunks(clean):
        before = clean[part]
        after = recording.returned[part].to(clean).nan_to_num(0, 0, 0)
        whole_by_chunk.append(((before == before.round()) & (after == after.round())).all(0))
        moved_by_chunk.append((after != before).any(0))
    is_whole = torch.stack(whole_by_chunk).all(0)
    is_moved = torch.stack(moved_by_chunk).any(0)
    if clean.ndim > 2:  # An image's black pixels, and those clipped to white, are no sign of it.
        is_whole = is_whole.all().expand_as(is_whole)
    if not (is_whole & is_moved).any():
        return threat
    return replace(threat, integer=is_whole.expand_as(clean))


def _within_what_was_tried(threat: Threat, recording: Recording) -> Threat:
    """A hand-written attack states no box and no mask, so keep to where it went."""
    clean = threat.clean
    results = (recording.returned, recording.last, recording.best.points)
    tried = torch.stack([clean, *(points.to(clean) for points in results)]).nan_to_num(0, 0, 0)
    if not threat.boxed:
        axes = list(range(tried.ndim))
        if clean.ndim >= 4:
            # Each channel of an image has its own range.
            axes.remove(4 if has_channels_last(clean.shape) else 2)
        low = tried.amin(axes, keepdim=True)[0].clamp(min=threat.low)
        high = tried.amax(axes, keepdim=True)[0].clamp(max=threat.high)
        threat = replace(threat, low=low, high=high)
    if threat.p < 2:  # Steps under these norms leave most features as they are.
        return threat
    is_moved = (tried != clean).any(0)
    is_stuck_sample = per_row(~flat(is_moved).any(1), clean)
    could_move = (threat.inset(clean) == clean) & ~is_stuck_sample
    has_mask = (could_move & ~is_moved).sum() > _UNMOVED_SHARE * could_move.sum()
    if not has_mask:
        return threat
    return replace(threat, mask=is_moved | (is_stuck_sample & is_moved.any(0)))
