"""Telling a hand-written attack's ball from its results and its program's numbers."""

import math

import pytest
import torch

from ioaf_adapters.handwritten.ball import Numbers, Perturbations
from ioaf_adapters.handwritten.trail import Motion


def ball(clean, points, *numbers, steps=0, step=0):
    found = Perturbations(clean, points, Motion(steps, step), Numbers(numbers)).ball()
    return found and (found.p, found.eps, found.stated)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_random_start_that_never_moves_shows_the_stated_cube(count, digits):
    x, _ = digits(count)
    for _ in range(50):
        start = (x + torch.empty_like(x).uniform_(-0.25, 0.25)).clamp(0, 1)
        assert ball(x, start, 0.25) == (math.inf, 0.25, True)


@pytest.mark.parametrize("eps", [0.1, 0.5])
def test_an_eps_that_the_results_do_not_fit_is_not_taken(eps, digits):
    x, _ = digits(2)
    start = (x + torch.empty_like(x).uniform_(-0.25, 0.25)).clamp(0, 1)
    assert ball(x, start, eps) is None


def test_a_larger_number_is_the_bound_only_if_nothing_stopped_the_steps(digits):
    x, _ = digits(4)
    points = (x + 0.05 * torch.randn_like(x).sign()).clamp(0, 1)
    assert ball(x, points, 0.9, 0.2, 0.01, steps=5, step=1 / 5) == (math.inf, 0.2, True)
    assert ball(x, points, 0.9, 0.2, 0.01, steps=20, step=1 / 5) == (math.inf, 0.05, False)
    assert ball(x, points, 0.9, 0.01, steps=5, step=1 / 5) == (math.inf, 0.05, False)
