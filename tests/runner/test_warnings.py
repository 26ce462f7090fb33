"""Under `ioaf run`, a warning of PyTorch's names the same line as without us."""

import sys

import pytest
from running import call, ioaf_run

SCRIPT = """
import torch

scores = torch.nn.Linear(8, 3)(torch.rand(4, 8))
torch.tensor(scores)
torch.nn.functional.mse_loss(scores, torch.zeros(3))
"""


@pytest.mark.costly
@pytest.mark.slow
def test_a_warning_names_the_line_of_the_program(tmp_path):
    done, _ = ioaf_run(tmp_path, "script.py", script=SCRIPT)
    expected = call(tmp_path, sys.executable, "script.py").stderr
    assert expected.count("script.py:") == 2
    assert expected in done.stderr
