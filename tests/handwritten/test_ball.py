"""With no projection seen, a ball counts only if the results lie on it and its eps is held."""

import math

import pytest
import torch

from ioaf_adapters.handwritten.ball import HeldNumbers, ball_reached


def ball(clean, points, *numbers):
    held = ball_reached(clean, points, unclipped=[], numbers=HeldNumbers(numbers), p=None)
    return held and (held.p, held.eps)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("held", [8 / 255, 8])
def test_sign_steps_that_reach_a_held_number_show_its_cube(count, held, digits):
    x, _ = digits(count)
    points = (x + 8 / 255 * torch.randn_like(x).sign()).clamp(0, 1)
    assert ball(x, points, 0.9, held, 0.01) == (math.inf, pytest.approx(8 / 255))


@pytest.mark.parametrize("p", [1, 2])
def test_results_of_one_held_length_show_its_sphere(p, digits):
    x, _ = digits(4)
    change = torch.nn.functional.normalize(torch.randn_like(x).flatten(1), p=p).view_as(x)
    assert ball(x, x + 1.5 * change, 0.1, 1.5, 10) == (p, 1.5)


def test_a_number_that_the_results_do_not_reach_is_no_eps(digits):
    x, _ = digits(4)
    points = (x + 0.05 * torch.randn_like(x).sign()).clamp(0, 1)
    assert ball(x, points, 0.9, 0.2, 0.01) is None


@pytest.mark.parametrize("count", [1, 4])
def test_results_at_any_distance_seldom_meet_a_number_by_chance(count, digits):
    x, _ = digits(count)
    numbers = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 10, 20, 40)
    for scale in torch.linspace(0.01, 0.2, 100):
        assert ball(x, (x + scale * torch.randn_like(x)).clamp(0, 1), *numbers) is None
