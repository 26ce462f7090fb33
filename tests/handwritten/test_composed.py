"""Loops that are composed at random get their own accuracy or none, whatever their names.

To see one loop alone: `python benchmarks/composed.py --seeds SEED --only NUMBER --keep FOLDER`.
"""

import composing
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.costly]

LOOPS_PER_SEED = 4


def run(folder, loops_per_seed, naming):
    loops = [
        composing.compose(seed, number, naming)
        for number in range(loops_per_seed)
        for seed in composing.HELD_OUT_SEEDS
    ]
    judgements, unplaced = composing.run(folder, loops)
    assert not unplaced
    return {judgement.loop.name: judgement for judgement in judgements}


@pytest.fixture(scope="module")
def judgements(tmp_path_factory):
    return run(tmp_path_factory.mktemp("composed"), LOOPS_PER_SEED, naming=0)


def test_no_figure_is_wrong_and_no_gradient_attack_vanishes(judgements):
    failures = {
        name: (judgement.outcome, judgement.mistakes)
        for name, judgement in judgements.items()
        if judgement.outcome in ("wrong", "vanished")
    }
    assert not failures


def test_most_loops_get_their_accuracy(judgements):
    missed = [name for name, judgement in judgements.items() if judgement.outcome != "right"]
    assert len(judgements) - len(missed) >= 0.85 * len(judgements), missed


def test_other_names_change_nothing(judgements, tmp_path):
    def summary(judgement):
        keys = ("norm", "eps", "samples", "accuracy", "verdict", "indicators")
        return [[evaluation[key] for key in keys] for evaluation in judgement.evaluations]

    for name, renamed in run(tmp_path, loops_per_seed=1, naming=1).items():
        assert renamed.loop.source != judgements[name].loop.source
        assert summary(renamed) == summary(judgements[name]), name
