"""The examples of the guide to Keras, TensorFlow and JAX run, and show what it says."""

import manual
import numpy as np


def test_the_guide_finds_the_accuracy_that_rounding_hides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = manual.run_examples(manual.FRAMEWORKS)
    (evaluation,) = variables["run"].report.evaluations
    result = variables["result"]
    assert evaluation.verdict == "unreliable"
    assert result.robust_accuracy == np.mean(variables["predictions"] == variables["y"])
    assert result.robust_accuracy < evaluation.accuracy.reported - 0.2
    assert [obstacle.split()[0] for obstacle in result.obstacles] == ["round"]
