"""Parts join if they are shards of one evaluation, and no other run vanishes in them."""

import enum
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchattacks
from running import ioaf_run
from torch import nn
from torchvision.transforms import Compose, Normalize

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main

X = torch.rand(24, 1, 4, 4, generator=torch.Generator().manual_seed(0))
STRENGTH = 1


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        linear = nn.Linear(16, 3)
    linear.bias.data = -linear.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), linear).eval()


Y = network()(X).argmax(1)


class Mode(enum.Enum):
    WEAK = 1
    STRONG = 2


class Defended(nn.Module):
    """It scales the scores by what `read` makes of its setting."""

    def __init__(self, setting, read=float):
        super().__init__()
        self.net = network()
        self._setting = setting
        self.read = read

    def forward(self, x):
        return self.net(x) * self.read(self._setting)


class ByGlobal(Defended):
    def forward(self, x):
        return self.net(x) * STRENGTH


class Configured(Defended):
    def forward(self, x):
        return self.net(x) * self._setting.strength


class ByKey(Defended):
    def forward(self, x):
        return self.net(x) * self._setting["strength"]


def scaled(scores, factor):
    return scores * factor


class ByKeywords(Defended):
    def forward(self, x):
        return scaled(self.net(x), **self._setting)


class Transformed(Defended):
    def forward(self, x):
        return self.net(self._setting(x))


class Counting(Defended):
    def __init__(self, start):
        super().__init__(1)
        self.queries = start
        self.batches_seen = start
        self.sizes = [start]
        self.tally = {"rows": start}

    def forward(self, x):
        self.queries += 1
        self.sizes.append(len(x))
        self.tally["rows"] += len(x)
        return self.net(x)


def by_global(strength):
    globals()["STRENGTH"] = strength
    return ByGlobal(1)


def by_hook(strength):
    model = Defended(1)
    model.net.register_forward_hook(lambda module, inputs, scores: scores * strength)
    return model


def by_closure(strength):
    return Defended(1, lambda _: strength)


DEFENCES = {
    "integer": Defended,
    "flag": lambda strength: Defended(strength > 1, lambda flag: 1 + flag),
    "text": lambda strength: Defended("secret" * strength, len),
    "list": lambda strength: Defended([1, strength], sum),
    "set": lambda strength: Defended({0, strength}, sum),
    "tuple": lambda strength: Defended((1, strength), sum),
    "enum": lambda strength: Defended(Mode(strength), lambda mode: mode.value),
    "namespace": lambda strength: Configured(SimpleNamespace(strength=strength)),
    "dictionary": lambda strength: ByKey({"strength": strength}),
    "keywords": lambda strength: ByKeywords({"factor": strength}),
    "NumPy number": lambda strength: Defended(np.float32(strength)),
    "tensor": lambda strength: Defended(torch.tensor(strength)),
    "transform": lambda strength: Transformed(Compose([Normalize([0.0], [1 / strength])])),
    "hook": by_hook,
    "closure": by_closure,
    "global": by_global,
}


def attack(model, rows=slice(None), random_start=False):
    torchattacks.PGD(model.eval(), 0.05, 0.02, 2, random_start)(X[rows], Y[rows])


def run(model, rows=slice(None), random_start=False, **options):
    with ioaf.audit(strict=True, probes=False, **options) as audit:
        attack(model, rows, random_start)
    return audit.report


def combined(*reports):
    """Return the evaluations, after a check that the other order gives the same figures."""
    forwards = ioaf.Report.combine(reports).evaluations
    backwards = ioaf.Report.combine(reports[::-1]).evaluations
    figures = [
        sorted((part.samples, part.accuracy.reported, part.received_accuracy) for part in order)
        for order in (forwards, backwards)
    ]
    assert figures[0] == figures[1]
    return forwards


def with_column(report, column, values):
    (evaluation,) = report.evaluations
    return ioaf.Report([replace(evaluation, records=evaluation.records | {column: values})])


@pytest.mark.parametrize("kind", DEFENCES)
def test_a_setting_tells_two_defences_apart_even_on_other_samples(kind):
    make = DEFENCES[kind]
    weak = run(make(1), slice(12))
    assert [part.samples for part in combined(weak, run(make(2), slice(12, 24)))] == [12, 12]
    assert [part.samples for part in combined(weak, run(make(1), slice(12, 24)))] == [24]
    assert "secret" not in str(weak.to_dict())


@pytest.mark.parametrize("kind", ["list", "set", "dictionary"])
def test_a_collection_tells_two_defences_apart_within_one_process(kind):
    with ioaf.audit(strict=True, probes=False) as audit:
        for strength in (1, 2):
            attack(DEFENCES[kind](strength))
    assert [part.samples for part in audit.report.evaluations] == [24, 24]


@pytest.mark.parametrize(
    "make",
    [
        Counting,
        lambda shard: Configured(SimpleNamespace(strength=1, shard=shard)),
        lambda shard: ByKey({"strength": 1, "shard": shard}),
    ],
    ids=["counters", "namespace", "dictionary"],
)
def test_what_decides_nothing_does_not_keep_shards_apart(make):
    (whole,) = combined(run(make(0), slice(12)), run(make(1), slice(12, 24)))
    assert whole.samples == 24


def test_a_log_that_the_program_keeps_on_its_model_splits_no_evaluation():
    model = Defended(1)
    model.history = []
    with ioaf.audit(strict=True, probes=False) as audit:
        for rows in torch.arange(24).split(8):
            attack(model, rows)
            model.history.append(len(rows))
    assert [part.samples for part in audit.report.evaluations] == [24]


@pytest.mark.parametrize("rows", [slice(None), slice(11, 24)], ids=["all shared", "one shared"])
def test_a_setting_that_we_cannot_see_shows_in_the_shared_samples(rows, monkeypatch):
    model = Defended("STRENGTH", lambda name: float(os.getenv(name)))
    monkeypatch.setenv("STRENGTH", "1")
    weak = run(model, slice(12))
    monkeypatch.setenv("STRENGTH", "2")
    strong = run(model, rows)
    assert weak.evaluations[0].model_settings == strong.evaluations[0].model_settings
    assert len(combined(weak, strong)) == 2


def test_two_runs_with_other_results_both_stay_and_a_file_counts_once():
    first = run(network(), random_start=True)
    second = run(network(), random_start=True)
    assert len(combined(first, second, first, second)) == 2
    assert len(combined(run(network()), run(network(), fix=False))) == 2
    assert [part.samples for part in combined(run(network()), run(network()))] == [24]


def test_parts_that_list_their_defences_in_other_orders_join_rightly():
    def both(strengths, rows):
        return ioaf.Report([run(Defended(it), rows).evaluations[0] for it in strengths])

    wholes = combined(both((1, 2), slice(12)), both((2, 1), slice(12, 24)))
    for whole, strength in zip(wholes, (1, 2), strict=True):
        margins = run(Defended(strength)).evaluations[0].records["clean_margin"]
        assert whole.records["clean_margin"] == pytest.approx(margins, rel=1e-3)


def test_a_padded_sample_with_two_results_counts_with_the_lower_and_is_named():
    first = with_column(run(network(), slice(13)), "best_point", [1.0] * 13)
    second = with_column(run(network(), slice(12, 24)), "best_point", [0.0] * 12)
    (whole,) = combined(first, second)
    assert (whole.samples, whole.accuracy.best_point) == (24, 0.5)
    assert "parts-differ" in [finding.code for finding in whole.findings]


def test_shards_of_which_one_was_fixed_give_what_the_programs_got():
    fixed = with_column(run(network(), slice(12)), "best_point", [0.0] * 12)
    unfixed = run(network(), slice(12, 24), fix=False)
    (whole,) = combined(fixed, unfixed)
    assert not whole.fixed
    assert whole.received_accuracy == pytest.approx(unfixed.evaluations[0].received_accuracy / 2)
    assert "best points for 12 of 24 samples" in whole.findings[-1].message


def test_a_file_without_the_digest_of_the_settings_still_joins():
    older = replace(run(Defended(1), slice(12)).evaluations[0], model_settings=None)
    (whole,) = combined(ioaf.Report([older]), run(Defended(1), slice(12, 24)))
    assert whole.samples == 24


def test_compare_knows_another_defence_by_its_settings(tmp_path, capsys):
    for strength in (1, 2):  # It changes no score.
        run(Defended(strength, lambda _: 1)).save(tmp_path / f"{strength}.json")
    assert main(["compare", str(tmp_path / "1.json"), str(tmp_path / "2.json")]) == 0
    assert "another model" in capsys.readouterr().out


@pytest.mark.costly
@pytest.mark.slow
def test_child_processes_with_other_defences_stay_apart(tmp_path):
    script = """
        import multiprocessing, torch, torchattacks

        class Scaled(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x.flatten(1)) * self.scale

        def work(scale, start):
            torch.manual_seed(0)
            model, x = Scaled(16, 3).eval(), torch.rand(16, 1, 4, 4)[start : start + 8]
            model.scale = scale
            torchattacks.PGD(model, 0.05, 0.02, 2)(x, model(x).argmax(1))

        for job in [(1, 0), (2, 0), (2, 8), (1, 8)]:
            child = multiprocessing.get_context("fork").Process(target=work, args=job)
            child.start()
            child.join()
    """
    done, report = ioaf_run(tmp_path, "--no-probes", "script.py", script=script)
    assert done.returncode == 0, done.stderr
    assert [part["samples"] for part in report["evaluations"]] == [16, 16]
