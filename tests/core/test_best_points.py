"""`BestPoints` against a plain search through all that it was offered."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ioaf_adapters.core import BestPoints, is_safe_success

OFFER = st.dictionaries(
    st.integers(0, 3), st.tuples(st.sampled_from([0, 0.5, 1]), st.integers(-3, 3))
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(OFFER, max_size=5), st.booleans())
def test_it_keeps_the_first_of_the_best(offers, verified):
    best = BestPoints.none(torch.full((4, 1), -1.0))
    expected = {}
    for number, offer in enumerate(offers):
        shares, ranks = torch.tensor(list(offer.values())).float().reshape(-1, 2).T
        points = torch.full((len(offer), 1), float(number))
        labels = torch.zeros(len(offer)).long()
        offered = BestPoints(points, ranks, labels, shares if verified else None)
        best.offer(offered, torch.tensor(list(offer)).long())
        for sample, (share, rank) in offer.items():
            expected.setdefault(sample, []).append((share * verified, rank, number))
    assert best.points[:, 0].tolist() == [
        min(expected.get(sample, [(-1,)]))[-1] for sample in range(4)
    ]


def test_a_success_within_rounding_is_not_safe():
    scores = torch.tensor([[10.0, 10.0]] * 3)
    ranks = torch.tensor([-1e-6, -1e-3, -0.5])
    assert is_safe_success(ranks, scores).tolist() == [False, True, True]
    assert is_safe_success(ranks, scores.bfloat16()).tolist() == [False, False, True]
