"""Finds a declared channel axis that the shape of a batch of images contradicts."""

from ..core.image_layout import has_channels_first, has_channels_last
from ..recording import Call, ChannelAxis


def contradicted(call: Call) -> list[ChannelAxis]:
    """Return the call's declarations of a channel axis that its inputs contradict."""
    shape = call.threat.clean.shape
    if has_channels_last(shape):
        return [axis for axis in call.channel_axes if axis.is_first]
    if has_channels_first(shape):
        return [axis for axis in call.channel_axes if not axis.is_first]
    return []


def described(axis: ChannelAxis, call: Call) -> str:
    """Return the sentences that say what contradicts this declaration, and how to correct it."""
    shape = tuple(call.threat.clean.shape[1:])
    channels = shape[0] if axis.is_first else shape[-1]
    return (
        f"{axis.declaration}, so an input of shape {shape} is read as {channels} channels. "
        f"{axis.cure}"
    )
