"""Files of earlier releases open with their own verdicts and figures, and are saved unchanged."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
from oracle import with_keys_of

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import Evaluation

FORMATS = Path(__file__).parents[1] / "formats"
OLDEST = FORMATS / "report-1.json"


def opened(document, folder):
    path = folder / "report.json"
    path.write_text(json.dumps(document))
    return ioaf.Report.load(path)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("report-*.json")), ids=lambda path: path.name)
def test_every_stored_value_survives_loading_twice(path, tmp_path):
    stored = json.loads(path.read_text())["evaluations"]
    again = opened(ioaf.Report.load(path).to_dict(), tmp_path).to_dict()["evaluations"]
    for before, after in zip(stored, again, strict=True):
        assert with_keys_of(before, after) == before


def test_the_keys_that_a_file_lacks_are_null():
    for stored in ioaf.Report.load(OLDEST).to_dict()["evaluations"]:
        assert stored["standard_error"] is stored["understatement"] is None
        assert stored["likeliest_cause"] is stored["more_steps"] is None


def test_an_indicator_that_a_file_lacks_is_unmeasured(tmp_path):
    document = json.loads(OLDEST.read_text())
    del document["evaluations"][0]["indicators"]["I2"]
    evaluation = opened(document, tmp_path).evaluations[0]
    assert list(evaluation.indicators) == ["I1", "I2", "I3", "I4", "I5", "I6"]
    assert evaluation.indicators["I2"].status == "not_measured"


def test_a_stored_rise_with_eps_is_not_judged_again(tmp_path):
    document = json.loads(OLDEST.read_text())
    first = document["evaluations"][0]
    small = first | {"eps": first["eps"] / 2, "accuracy": first["accuracy"] | {"reported": 0.0}}
    small["records"] = first["records"] | {"reported": [0.0] * 3}
    rise = {"code": "accuracy-rises-with-eps", "message": "It rises.", "effect": "unreliable"}
    large = first | {"findings": [rise], "accuracy": first["accuracy"] | {"reported": 1.0}}
    report = opened(document | {"evaluations": [small, large]}, tmp_path)
    evaluation = report.evaluations[1]
    assert "100.0% here and 0.0%" in evaluation.findings[0].message
    assert evaluation.verdict == large["verdict"]
    assert evaluation.overstatement is None
    assert evaluation.sampling_interval is None


def test_joined_shards_without_a_tolerance_still_count_every_sign_of_failure(tmp_path):
    document = json.loads(OLDEST.read_text())
    first = document["evaluations"][0]
    clear = {"status": "clear", "count": 0, "of": 3}
    indicators = dict.fromkeys(first["indicators"], clear)
    indicators["I3"] = {"status": "triggered", "count": 1, "of": 3}
    first["records"] |= {"I1": [False] * 3, "I3": [True, False, False], "I6": [False] * 3}
    first["records"]["best_point"][0] = 0.0  # The library lost this sample's success.
    first["accuracy"]["best_point"] = 2 / 3
    first |= {"indicators": indicators, "findings": [], "fixed": True, "verdict": "unreliable"}
    other_ids = [sample_id[::-1] for sample_id in first["records"]["id"]]
    second = first | {"records": first["records"] | {"id": other_ids}}
    shards = [opened(document | {"evaluations": [shard]}, tmp_path) for shard in (first, second)]
    (joined,) = ioaf.Report.combine(shards).evaluations
    assert joined.samples == 2 * first["samples"]
    assert joined.verdict == "unreliable"
    assert joined.overstatement is None


def test_each_key_belongs_to_one_group_that_explains_it():
    groups = Evaluation.__bases__
    keys = [field.name for group in groups for field in fields(group)]
    assert sorted(keys) == sorted(field.name for field in fields(Evaluation))
    for group in groups:
        assert all(f" {field.name}: " in group.__doc__ for field in fields(group))
