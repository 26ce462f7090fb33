"""We replay a query under the autocast that it was made in, on every type of device."""

import pytest
import torch

from ioaf_adapters.core.autocast import current_autocast, under_autocast
from ioaf_adapters.handwritten.observing.network import INPUTS, Network, ReplayStep

SETTINGS = [{}, {"cpu": torch.bfloat16}, {"cuda": torch.bfloat16}, {"cuda": torch.float16}]


def seen_by_torch():
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


@pytest.mark.parametrize("of_program", SETTINGS)
@pytest.mark.parametrize("of_query", SETTINGS)
def test_the_programs_autocast_does_not_reach_a_replay(of_query, of_program):
    with under_autocast(of_query):
        step = ReplayStep(lambda points: seen_by_torch(), (INPUTS,))
        network = Network([step], current_autocast())
    with under_autocast(of_program):
        assert network(torch.ones(2, 3)) == of_query
        assert seen_by_torch() == of_program
    assert seen_by_torch() == {}
    assert torch.is_autocast_cache_enabled()
