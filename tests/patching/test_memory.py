"""We keep to the user's batches and memory, and our own trouble never becomes a diagnosis."""

import weakref

import oracle
import pytest
import torch
from awkward import BATCH, BatchLimit, Part, SmallMemory, built
from drivers import INTEGRATIONS, audited, ensemble, findings, pgd, triggered
from running import ioaf_run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ioaf_adapters as ioaf
from ioaf_adapters.analyses.checks import effort

EPS = 0.02


@pytest.fixture
def brief_checks(monkeypatch, short_convergence):
    monkeypatch.setattr(effort, "QUICK", effort.CheckEffort(10, 20, (2, 4), (1, 8), 10))


@pytest.mark.parametrize("library", INTEGRATIONS)
def test_no_batch_of_ours_is_larger_than_the_users(library):
    model, x, y = built(BatchLimit)
    size = len(x) if library == "art" else BATCH  # ART makes its own batches
    attack = lambda: pgd(library, model, x[:size], y[:size], EPS, art_batch=BATCH)  # noqa: E731
    _, evaluation = audited(attack)
    assert evaluation["indicators"]["I2"]["of"] > 0 and evaluation["own_queries"] > 100


ANALYSES = {
    "repair": lambda *given, **more: ioaf.repair(*given, budget=100, progress=False, **more),
    "checks": lambda *given, **more: ioaf.sanity_checks(*given, progress=False, **more),
    "metrics": ioaf.masking_metrics,
}


def accuracies(result):
    (evaluation,) = result.report.to_dict()["evaluations"]
    assert not triggered(evaluation) & {"I1", "I6"} and "no-gradient" not in findings(evaluation)
    return evaluation["accuracy"]


@pytest.mark.costly_except("repair", "metrics")
@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize(
    ("part", "options"), [(BatchLimit, {"batch_size": BATCH}), (SmallMemory, {})]
)
def test_a_small_memory_changes_no_result(analysis, part, options, brief_checks):
    expected = accuracies(ANALYSES[analysis](*built(), eps=0.2))
    assert accuracies(ANALYSES[analysis](*built(part), eps=0.2, **options)) == expected
    assert not expected["reported"]


@pytest.mark.parametrize("analysis", ANALYSES)
def test_no_room_for_one_row_is_an_error(analysis):
    model, x, y = built(SmallMemory)
    model.rows = 0
    with pytest.raises(torch.cuda.OutOfMemoryError):
        ANALYSES[analysis](model, x, y, eps=EPS)


class BrokenKernel(Part):
    def forward(self, x):
        if x.requires_grad and len(x) != 3 * BATCH:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED in backward")
        return self.inner(x)


def test_an_error_in_our_gradient_is_reported_and_is_no_indicator():
    model, x, y = built(BrokenKernel)
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, EPS, 80), strict=False)
    assert evaluation["verdict"] == "not_checked" and not triggered(evaluation)
    assert "CUDNN_STATUS" in evaluation["indicators"]["I1"]["reason"]
    with pytest.raises(RuntimeError, match="CUDNN_STATUS"):
        ioaf.repair(model, x[:5], y[:5], eps=EPS, progress=False)


@pytest.mark.costly
@pytest.mark.slow
def test_repair_keeps_to_arts_batches(tmp_path):
    script = f"""
        import sys
        sys.path.insert(0, {oracle.__file__.removesuffix("oracle.py")!r})
        from awkward import BATCH, BatchLimit, built
        from drivers import pgd
        pgd("art", *built(BatchLimit), {EPS}, art_batch=BATCH)
    """
    _, report = ioaf_run(tmp_path, "--repair", "script.py", script=script)
    (evaluation,) = report["evaluations"]
    assert evaluation["accuracy"]["repaired"] <= evaluation["accuracy"]["reported"]


class LiveBytes(TorchDispatchMode):
    def __init__(self, but):
        super().__init__()
        self.live, self.peak = {but.data_ptr(): 0}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        storage = result.untyped_storage() if isinstance(result, torch.Tensor) else None
        if storage is not None and storage.data_ptr() not in self.live:
            self.live[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, storage.data_ptr(), None)
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_a_test_set_costs_at_most_two_copies_more():
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 10)).eval()
    x = torch.randint(256, (400, 3, 32, 32)) / 255
    y = model(x).argmax(1)

    def peak():
        attack = ensemble(model, x, ["apgd-ce"], eps=0.01, steps=3)
        with LiveBytes(but=x) as live:
            attack.run_standard_evaluation(x, y, batch_size=20)
        return live.peak / x.nbytes

    assert 2 < peak() < audited(peak, thresholds={"query_floor": 400})[0] <= peak() + 2
