"""The promises to the user's program, in every library."""

import contextlib
import copy
import gc
import inspect
import pickle
import random
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from drivers import INTEGRATIONS, audited, bare, findings, pgd
from oracle import broken, share
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation import watched_call
from ioaf_adapters.recording.recorder import Recorder

pytestmark = pytest.mark.parametrize("library", INTEGRATIONS)

PACKAGES = {"autoattack": "pyautoattack"}


class Talkative(nn.Module):
    """Prints, and draws from all three random streams."""

    def forward(self, x):
        print("forward", len(x))
        return x + 1e-3 * (torch.rand_like(x) + np.random.rand() + random.random())


def side_effects(library, model, x, y, capsys, steps=5):
    model = copy.deepcopy(model)
    capsys.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        points = bare(lambda: pgd(library, model, x, y, steps=steps))
    return {
        "points": (type(points), points.dtype, points.requires_grad, points.tolist()),
        "streams": (torch.rand(3, device=x.device).tolist(), np.random.rand(), random.random()),
        "gradients": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "state": {name: value.tolist() for name, value in model.state_dict().items()},
        "flags": [(each.training, sorted(vars(each))) for each in model.modules()],
        "trainable": [p.requires_grad for p in model.parameters()],
        "stdout": capsys.readouterr().out,
    }


@pytest.mark.costly_except("random")
@pytest.mark.parametrize("kind", ["kwta", "random", "batchnorm in train mode"])
def test_watching_changes_nothing(library, kind, models, digits, device, capsys):
    if kind == "random":
        model = nn.Sequential(Talkative(), models("standard")).eval()
    elif kind == "kwta":
        model = models(kind)
    else:
        model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.1), copy.deepcopy(models("standard")))
        model = model.to(device).train()
    x, y = digits(16)
    expected = side_effects(library, model, x, y, capsys)
    with ioaf.audit(fix=False, strict=True) as run:
        assert side_effects(library, model, x, y, capsys) == expected
    assert run.report.evaluations[0].indicators["I2"].of > 0


@pytest.mark.costly_except("cleverhans")
def test_fixing_changes_only_the_points(library, models, digits, capsys):
    expected = side_effects(library, models("kwta"), *digits(16), capsys, steps=30)
    with ioaf.audit(strict=True):
        found = side_effects(library, models("kwta"), *digits(16), capsys, steps=30)
    assert found["points"][:3] == expected["points"][:3] and found["points"] != expected["points"]
    assert found | {"points": None} == expected | {"points": None}


def names_in(library):
    """Every function and class attribute of the library, with each function's code."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == PACKAGES.get(library, library):
            for key, value in list(vars(module).items()):
                if inspect.isfunction(value):
                    found[name, key] = (value, value.__code__, dict(vars(value)))
                elif inspect.isclass(value):
                    found[name, key] = {
                        each: item for each, item in vars(value).items() if each != "__slotnames__"
                    }
    return found


def test_unpatching_restores_every_name(library, models, digits):
    pgd(library, models("standard"), *digits(2), steps=2)
    before = names_in(library)
    ioaf.patch(library)
    ioaf.patch_all()
    assert names_in(library) != before
    assert ioaf.status()[library] == "patched"
    ioaf.unpatch_all()
    assert names_in(library) == before
    seen = ioaf.report()
    pgd(library, models("standard"), *digits(2), steps=2)
    assert ioaf.report() == seen


def test_signatures_and_docstrings_are_kept(library, models, digits):
    def surface():
        functions = {}
        for key, value in names_in(library).items():
            members = value if isinstance(value, dict) else {"": value[0]}
            functions |= {(key, name): f for name, f in members.items() if inspect.isfunction(f)}
        return {
            key: (f.__name__, f.__doc__, str(inspect.signature(f))) for key, f in functions.items()
        }

    pgd(library, models("standard"), *digits(2), steps=2)
    before = surface()
    ioaf.patch(library)
    assert surface() == before


def test_patching_twice_is_patching_once(library, models, digits):
    once, expected = audited(lambda: pgd(library, models("kwta"), *digits(8)), probes=False)
    ioaf.patch_all()
    ioaf.patch_all()
    twice, evaluation = audited(lambda: pgd(library, models("kwta"), *digits(8)), probes=False)
    assert torch.equal(once, twice) and evaluation == expected


class Copying(nn.Module):
    """During each pass, pickles and copies itself and the attack objects up the stack."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x):
        frame, owners = sys._getframe(), {}
        while frame:
            owner = frame.f_locals.get("self")
            is_attack = hasattr(type(owner), "perturb") or "Attack" in str(type(owner).__mro__)
            if is_attack and not type(owner).__module__.startswith("ioaf_adapters."):
                owners[id(owner)] = owner
            frame = frame.f_back
        for each in (self, *owners.values()):
            if type(each).__module__.startswith("art."):
                each = each.estimator.model  # ART's estimators write files when pickled
            if not any(map(inspect.isfunction, vars(each).values())):  # as in our own reruns
                assert b"ioaf_adapters.adapters" not in pickle.dumps(each)
                assert type(copy.deepcopy(each)) is type(each)
        return self.model(x)


@pytest.mark.costly_except("foolbox")
def test_a_batch_is_freed_without_the_garbage_collector(library, models, digits):
    def alive(watching):
        x, y = (each.clone() for each in digits(4))
        with watching:
            pgd(library, models("standard"), x, y, steps=2)
            batch = weakref.ref(x)
            del x
            return batch() is not None

    alive(contextlib.nullcontext())  # the library's imports
    gc.disable()
    try:
        assert alive(ioaf.audit(strict=True)) == alive(contextlib.nullcontext())
    finally:
        gc.enable()


def test_objects_pickle_and_copy_during_a_call(library, models, digits):
    model = Copying(copy.deepcopy(models("standard")))
    _, evaluation = audited(lambda: pgd(library, model, *digits(4), steps=2), probes=False)
    assert evaluation["samples"] == 4 and not findings(evaluation) & {"attack-raised"}


class InStep(nn.Module):
    """Holds its first pass until the other thread has reached its own."""

    def __init__(self, model, barrier):
        super().__init__()
        self.model, self.waits = copy.deepcopy(model), [barrier.wait]
        self.eval()

    def forward(self, x):
        while self.waits:
            self.waits.pop()(timeout=60)
        return self.model(x)


def test_threads_do_not_mix(library, models, digits):
    pgd(library, models("standard"), *digits(2), steps=2)
    barrier, results = threading.Barrier(2), {}

    def work(name, count):
        x, y = digits(count)
        points = pgd(library, InStep(models(name), barrier), x, y)
        results[count] = share(~broken(models(name), points, y))

    with ioaf.audit(probes=False) as run:
        threads = [
            threading.Thread(target=work, args=job) for job in (("standard", 24), ("kwta", 17))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(results) == 2
    reasons = [evaluation.reason for evaluation in run.report.evaluations]
    assert all(evaluation.records for evaluation in run.report.evaluations), reasons
    assert {each.samples: each.accuracy.best_point for each in run.report.evaluations} == results


class Failing(nn.Module):
    def __init__(self, model, error):
        super().__init__()
        self.model, self.error, self.passes = model, error, 0
        self.eval()

    def forward(self, x):
        self.passes += 1
        if self.passes == 8:
            raise self.error
        return self.model(x)


@pytest.mark.costly_except("autoattack")
@pytest.mark.parametrize("error", [ZeroDivisionError("theirs"), KeyboardInterrupt()])
def test_the_librarys_exception_passes_unchanged(library, error, models, digits):
    with ioaf.audit(strict=True) as run:
        with pytest.raises(type(error)) as caught:
            pgd(library, Failing(models("adversarial"), error), *digits(4))
        assert caught.value is error
        assert all(each.verdict == "not_checked" for each in run.report.evaluations)
        pgd(library, models("standard"), *digits(5), steps=2)
    assert run.report.evaluations[-1].accuracy.reported is not None


@pytest.mark.parametrize(
    ("owner", "name"), [(Recorder, "__init__"), (Recorder, "observe"), (watched_call, "measure")]
)
def test_an_error_of_ours_leaves_the_run_alone(library, owner, name, models, digits, monkeypatch):
    def attack():
        return pgd(library, models("kwta"), *digits(8), steps=5)

    def fail(*args, **kwargs):
        raise LookupError("ours")

    expected = bare(attack)
    monkeypatch.setattr(owner, name, fail)
    points, evaluation = audited(attack, strict=False)
    assert torch.equal(points, expected)
    assert evaluation["verdict"] == "not_checked" and "LookupError: ours" in evaluation["reason"]
    assert "clear" not in {each["status"] for each in evaluation["indicators"].values()}
    with pytest.raises(LookupError, match="ours"):
        audited(attack)


@pytest.mark.costly_except("secmlt")
def test_a_loop_over_batches_is_one_evaluation(library, models, digits):
    model, (x, y) = models("standard"), digits(40)

    def loop():
        batches = zip(x.split(16), y.split(16), strict=True)
        return torch.cat([pgd(library, model, *batch, steps=5) for batch in batches])

    points, evaluation = audited(loop)
    assert (evaluation["samples"], evaluation["calls"]) == (40, 3)
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
    first_survivors = int((~broken(model, points[:16], y[:16])).sum())
    assert evaluation["indicators"]["I1"]["of"] == min(10, first_survivors)
    assert "drivers.py:" in evaluation["site"]


def test_a_training_loop_is_left_alone(library, models, digits, capsys):
    model, (x, y) = copy.deepcopy(models("standard")), digits(48)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with ioaf.audit(strict=True) as run:
        for step, batch in enumerate(zip(x.split(8), y.split(8), strict=True)):
            points = bare(lambda batch=batch: pgd(library, model, *batch, steps=3))
            if step == 5:
                ioaf.unpatch_all()
                assert torch.equal(points, bare(lambda b=batch: pgd(library, model, *b, steps=3)))
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(points), batch[1]).backward()
            optimiser.step()
    (evaluation,) = run.report.to_dict()["evaluations"]
    assert findings(evaluation) == {"training-loop"} and evaluation["verdict"] == "not_checked"
    assert capsys.readouterr().err.count("training loop") == 1


def test_checkpoints_are_separate_evaluations(library, models, digits):
    model = copy.deepcopy(models("standard"))
    with ioaf.audit(strict=True, probes=False) as run:
        for name in ("standard", "adversarial"):
            model.load_state_dict(models(name).state_dict())
            pgd(library, model, *digits(32))
    standard, adversarial = (each.accuracy.best_point for each in run.report.evaluations)
    assert standard < adversarial


class Weighing(nn.Module):
    """At one pass, adds up the bytes of all live tensors."""

    def __init__(self, model, when):
        super().__init__()
        self.model, self.when, self.log = model, when, []
        self.eval()

    def forward(self, x):
        self.log.append(0)
        if len(self.log) == self.when:
            gc.collect()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            self.log[0] = sum(each.numel() * each.element_size() for each in tensors)
        return self.model(x)


@pytest.mark.costly_except("torchattacks")
@pytest.mark.slow
def test_memory_grows_by_one_loss_per_sample_and_step(library, models, digits):
    def weigh(steps, run):
        model = Weighing(copy.deepcopy(models("adversarial")), when=steps)
        run(lambda: pgd(library, model, *digits(16), steps=steps))
        return model.log[0]

    def ours(steps):
        return weigh(steps, lambda attack: audited(attack, probes=False)) - weigh(steps, bare)

    ours(2)  # what a first call loads stays loaded
    assert 0 < ours(140) - ours(40) <= 100 * 16 * 4  # both after the first group of queries
