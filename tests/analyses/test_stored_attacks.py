"""A saved attack or a stored search that makes no sense is refused before it runs."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.analyses.search.state import SearchState

SAMPLE = Path(__file__).parents[1] / "formats" / "attack-1.json"


def pgd(step=50, rel_stepsize=0.1):
    return {"backbone": "PGD", "parameters": {"step": step, "rel_stepsize": rel_stepsize}}


def edited(folder, part, changes):
    document = json.loads(SAMPLE.read_text())
    entry = document[part] if part == "threat" else document[part][0]
    entry.update(changes)
    path = folder / "attack.json"
    path.write_text(json.dumps(document))
    shutil.copy(f"{SAMPLE}.safetensors", f"{path}.safetensors")
    return path


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        (
            "stages",
            pgd(rel_stepsize=-0.1),
            "rel_stepsize must be a finite number, above 0, not -0.1",
        ),
        ("stages", pgd(rel_stepsize=math.nan), "rel_stepsize must be a finite number, not nan"),
        ("stages", pgd(step=0), "step must be a whole number, above 0"),
        ("stages", pgd(step=2.5), "step must be a whole number"),
        ("stages", pgd(step="50"), "step must be a finite number"),
        ("stages", {"parameters": {"n_iter": 9, "rho": 7}}, "rho must be .* at most 1"),
        ("stages", {"parameters": {"steps": 9}}, "APGD's parameters must be"),
        ("stages", {"seconds": math.nan}, "seconds must be"),
        ("stages", {"repeat": True}, "repeat must be a whole number"),
        ("stages", {"queries": 0}, "queries must be a whole number"),
        ("stages", {"noise": -1}, "noise must be"),
        ("stages", {"surrogate": {"opening": "door"}}, "opening must be one of"),
        ("threat", {"eps": -1}, "eps must be"),
        ("threat", {"norm": "L7"}, "unknown norm"),
        ("threat", {"bounds": [1, 0]}, "bounds must be"),
        ("threat", {"seed": 0.5}, "seed must be"),
        ("changes", {"kind": "secant"}, "width must be a finite number, above 0"),
        ("changes", {"shape": [10**9, 10**9, 2]}, "channels must be"),
    ],
)
def test_a_senseless_value_is_named(part, changes, message, tmp_path):
    with pytest.raises(ValueError, match=f"attack.json .*{message}"):
        AdaptiveAttack.load(edited(tmp_path, part, changes))


def test_more_steps_than_the_search_would_try_are_welcome(tmp_path):
    assert "step=5000" in str(AdaptiveAttack.load(edited(tmp_path, "stages", pgd(step=5000))))


def test_weights_must_be_finite(tmp_path):
    path = edited(tmp_path, "stages", {})
    weights = load_file(f"{SAMPLE}.safetensors")
    spoilt = {key: torch.full_like(values, math.nan) for key, values in weights.items()}
    save_file(spoilt, f"{path}.safetensors")
    with pytest.raises(ValueError, match="NaN"):
        AdaptiveAttack.load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("winner 0 of 3", pgd(step=-4) | {"loss": {}}, "PGD's step"), ("rows 0", [1, -2], "rows 0")],
)
def test_a_stored_search_is_checked_when_it_is_opened(key, value, message, tmp_path):
    SearchState(tmp_path / "search.log", "problem").decide(key, lambda: value)
    with pytest.raises(ValueError, match=f"stored search is damaged: .*{message}"):
        SearchState(tmp_path / "search.log", "problem")
