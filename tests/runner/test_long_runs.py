"""`ioaf run` holds only the latest calls, and says when that costs a transfer evaluation."""

import pytest
from running import ioaf_run

pytestmark = pytest.mark.slow

HEAD = """
    import gc, torch, torchattacks
    from torch import nn
    torch.manual_seed(0)
    model, other = nn.Linear(8, 4).eval(), nn.Linear(8, 4).eval()
    attack = torchattacks.FGSM(model, 0.01)

    def attacked(count):
        return (attack(x, model(x).argmax(1)) for x in torch.rand(count, 1, 8))
"""


@pytest.mark.costly
def test_the_tensors_that_are_held_stop_growing(tmp_path):
    script = """
    for count in (700, 500):
        for number, points in enumerate(attacked(count)):
            if not number % 4:
                model(points)
        gc.collect()
        print(sum(type(each) is torch.Tensor for each in gc.get_objects()))
    """
    done, report = ioaf_run(tmp_path, "script.py", script=HEAD + script)
    first, last = map(int, done.stdout.split())
    assert last < 1.02 * first and [it["samples"] for it in report["evaluations"]] == [1200]


@pytest.mark.costly
@pytest.mark.parametrize("count", [40, 600])
def test_results_that_are_scored_at_the_end(count, tmp_path):
    script = f"""
    for points in list(attacked({count})):
        other(points)
    """
    _, report = ioaf_run(tmp_path, "script.py", script=HEAD + script)
    (evaluation,) = (each for each in report["evaluations"] if each["on_target"])
    notes = [each["message"] for each in evaluation["findings"] if each["code"] == "partial"]
    left_out = count - evaluation["samples"]
    assert bool(left_out) == (count == 600) == bool(notes)
    assert all(f"leave out {left_out} samples" in each for each in notes)
