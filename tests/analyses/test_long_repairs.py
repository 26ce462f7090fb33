"""A repair's schedule: budgets, Ctrl-C, many classes, loaders, resuming and several ranks."""

import inspect
import itertools
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from flawed import Around
from oracle import Counter, broken, share
from running import call
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ioaf_adapters as ioaf

SAMPLE = Path(__file__).parents[1] / "formats" / "repair-1.npz"
OPTIONS = {"eps": 0.06, "progress": False, "batch_size": 32}


def problem(samples=96, seed=0):
    """A small network whose weights and inputs are the same on any machine."""
    random = np.random.RandomState(seed)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    model = model.append(nn.Linear(64, 6)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.from_numpy(random.randint(-8, 9, weight.shape) / 16))
    x = torch.from_numpy(random.randint(0, 17, (samples, 20)) / 16).float()
    return model, x, model(x).argmax(1)


@pytest.fixture
def ctrl_c():
    """A shell makes its background jobs ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupting(model, after):
    """Ctrl-C, once, when so many rows have been sent."""
    presses = []

    def press(_):
        if after is not None and sum(counter.batches) > after and not presses:
            presses.append(1)
            signal.raise_signal(signal.SIGINT)

    counter = Counter(oracle.Calling(model, press))
    return counter


def test_a_larger_budget_breaks_all_that_a_smaller_one_does():
    model, x, y = problem()
    flags = []
    budgets = (0, 3, 8, 15, 40, 100, 300)
    for budget in budgets:
        result = ioaf.repair(model, x, y, budget=budget, **OPTIONS)
        assert sum(step.queries for step in result.steps) <= budget * len(x)
        flags.append(broken(model, result.adversarials, y))
    assert all((larger >= smaller).all() for smaller, larger in itertools.pairwise(flags))
    assert share(flags[0]) < share(flags[-1]) < 1


@pytest.mark.costly
def test_batches_stay_full_and_the_closest_misses_get_the_queries():
    model, x, y = problem(600)
    observer = oracle.Observer(model)
    result = ioaf.repair(observer, x, y, budget=150, **OPTIONS | {"eps": 0.02})
    first_late = 3 * len(observer.queries) // 4  # By then each survivor has had its first descent.
    late = [points for points, _ in observer.queries[first_late:]]
    assert np.median(list(map(len, late))) == 32 == max(map(len, late))
    counts = torch.cdist(torch.cat(late), x).argmin(1).bincount(minlength=len(x))
    margins = -model(result.adversarials).topk(2).values.diff()[:, 0]
    survives = ~broken(model, result.adversarials, y)
    closest, *_, farthest = counts[survives][margins[survives].argsort()].chunk(5)
    assert closest.sum() > 10 * farthest.sum()


def test_rivals_are_found_among_a_thousand_classes(device):
    """The classes within reach have long weights, and are far down in the clean ranking."""
    layer = nn.Linear(60, 1000).to(device).requires_grad_(False)
    layer.weight.copy_(0.1 * torch.randn(1000, 60))
    layer.bias.zero_()[0] = 8
    layer.weight[-3:] *= 20
    x = 0.5 + 0.02 * torch.randn(40, 60, device=device)
    layer.bias[-3:] = -4 - layer.weight[-3:].sum(1) / 2
    y = layer(x).argmax(1)
    assert (layer(x).argsort(1, descending=True)[:, :500] < 997).all()
    exact = oracle.linear_robust(layer, x, y, 0.118)
    result = ioaf.repair(layer, x, y, eps=0.118, budget=100, progress=False)
    assert torch.equal(~broken(layer, result.adversarials, y), exact) and share(exact) < 0.9


@pytest.mark.parametrize("after", [500, 3000, 9000])
def test_ctrl_c_returns_what_was_found(after, ctrl_c, capsys):
    model, x, y = problem()
    result = ioaf.repair(interrupting(model, after), x, y, **OPTIONS)
    assert result.interrupted and "interrupted" in capsys.readouterr().err
    assert result.robust_accuracy == share(~broken(model, result.adversarials, y))
    assert result.robust_accuracy < 1 - 0.1 * (after > 500) + 1e-6
    assert oracle.valid(result.adversarials, x, 0.06).all() and "interrupted" in str(result)
    assert result.report.evaluations[0].verdict != "no_known_failure"


def test_a_random_models_steps_end_at_the_headline():
    network, x, y = problem()
    model = Around(network, lambda x: x + 0.1 * torch.randn_like(x))
    result = ioaf.repair(model, x, y, budget=1500, **OPTIONS | {"eps": 0.03})
    accuracies = [step.accuracy for step in result.steps]
    assert accuracies == sorted(accuracies, reverse=True) and len(accuracies) > 2
    assert accuracies[-1] == pytest.approx(result.robust_accuracy)
    fresh = np.mean([share(~broken(model, result.adversarials, y)) for _ in range(300)])
    assert result.robust_accuracy == pytest.approx(fresh, abs=0.03)


def test_a_long_loader_gives_one_evaluation_with_a_row_for_each_sample():
    model, x, y = problem(1100)
    x[-1] = x[0]
    y[-1] = y[0]
    loader = DataLoader(TensorDataset(x, y), 50)
    result = ioaf.repair(model, loader, eps=0.06, budget=10, progress=False)
    robust = [bool(record["repaired"]) for record in result.report.records()]
    assert robust == (~broken(model, result.adversarials, y)).tolist()


def test_a_resumed_repair_ends_as_an_unbroken_one_does(ctrl_c, tmp_path):
    model, x, y = problem()
    path = tmp_path / "repair.npz"
    whole = interrupting(model, None)
    counter = interrupting(model, None)
    expected = ioaf.repair(whole, x, y, budget=200, **OPTIONS)
    stop = int(0.75 * sum(whole.batches))
    first = ioaf.repair(interrupting(model, stop), x, y, budget=200, storage=path, **OPTIONS)
    assert first.interrupted
    shuffled = torch.randperm(len(x))
    result = ioaf.repair(counter, x[shuffled], y[shuffled], budget=200, storage=path, **OPTIONS)
    assert result.robust_accuracy == expected.robust_accuracy and not result.interrupted
    assert oracle.valid(result.adversarials, x[shuffled], 0.06).all()
    robust = [bool(record["repaired"]) for record in result.report.records()]
    assert robust == (~broken(model, expected.adversarials, y))[shuffled].tolist()
    assert sum(counter.batches) < sum(whole.batches) - 0.8 * stop


def test_storage_of_something_else_is_refused_and_kept(tmp_path):
    model, x, y = problem(8)
    path = tmp_path / "repair.npz"
    ioaf.repair(model, x, y, budget=0, storage=path, **OPTIONS)
    stored = path.read_bytes()
    with pytest.raises(ValueError, match="differs in its samples and threat model"):
        ioaf.repair(model, x[:4], y[:4], storage=path, **OPTIONS | {"eps": 0.1})
    with pytest.raises(ValueError, match="differs in its model"):
        ioaf.repair(problem(seed=1)[0], x, y, storage=path, **OPTIONS)
    assert path.read_bytes() == stored
    for content in (stored[:-100], b"notes", stored.replace(b"best/points", b"best/joints")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            ioaf.repair(model, x, y, storage=path, **OPTIONS)
        assert path.read_bytes() == content
    with pytest.raises(ValueError, match="there is no folder"):
        ioaf.repair(model, x, y, storage=tmp_path / "absent" / "repair.npz", **OPTIONS)


def test_format_1_still_resumes(tmp_path):
    model, x, y = problem(24)
    path = shutil.copy(SAMPLE, tmp_path)
    stored = torch.from_numpy(np.load(path)["best/points"])
    result = ioaf.repair(model, x, y, budget=0, storage=path, **OPTIONS)
    assert torch.equal(result.adversarials, stored) and len(result.steps) > 1
    assert result.robust_accuracy == share(~broken(model, stored, y)) < 1
    longer = ioaf.repair(model, x, y, budget=400, storage=path, **OPTIONS)
    assert sum(step.queries for step in longer.steps) > sum(step.queries for step in result.steps)


RANKS = """
import json, os, signal, sys, torch, ioaf_adapters as ioaf
sys.path[:0] = {paths!r}
from oracle import Calling, Counter, broken
from ioaf_adapters.analyses.repair import checkpoint, shards
{problem}
checkpoint._LEAST_INTERVAL = checkpoint._INTERVAL_PER_SAVE = 0
torch.distributed.init_process_group("gloo")
rank, (network, x, y), seen = torch.distributed.get_rank(), problem(256), {{}}
torch.manual_seed(rank)
is_first_run = not os.path.exists("state.1-of-2")

def die_midway(_):
    if is_first_run and sum(model.batches) > 10_000:
        os.kill(os.getpid(), signal.SIGKILL)

order, model = torch.randperm(len(x)), Counter(Calling(network, die_midway))
x, y, options = x[order], y[order], {options!r}

def run(name, rows, **more):
    model.batches.clear()
    result = ioaf.repair(model, x[rows], y[rows], **options, **more)
    robust = ~broken(network, result.adversarials, y[rows])
    assert (result.adversarials - x[rows]).abs().max() < 0.0601
    assert [bool(record["repaired"]) for record in result.report.records()] == robust.tolist()
    assert abs(result.robust_accuracy - robust.float().mean()) < 1e-6
    seen[name] = [result.robust_accuracy, sum(model.batches)]

run("resumed", slice(None), budget=60, storage="state")
run("shared", slice(None), budget=60)
run("own samples", slice(8), budget=0)
if rank == 0:
    shards._WAIT = 0.2
    run("alone", slice(8, 16), budget=0)
torch.distributed.barrier()
json.dump(seen, open(f"seen{{rank}}", "w"))
torch.distributed.destroy_process_group()
"""


@pytest.mark.costly
@pytest.mark.slow
def test_under_torchrun_each_rank_takes_a_shard_and_resumes_after_a_kill(tmp_path):
    source = "import numpy as np\nfrom torch import nn\n" + inspect.getsource(problem)
    parts = {"paths": [str(Path(__file__).parents[1])], "problem": source, "options": OPTIONS}
    (tmp_path / "script.py").write_text(RANKS.format(**parts))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launcher += ["--local-addr", "127.0.0.1", "script.py"]
    assert call(tmp_path, *launcher).returncode and not list(tmp_path.glob("seen*"))
    done = call(tmp_path, *launcher)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"seen{rank}").read_text()) for rank in "01")
    model, x, y = problem(256)
    counter = Counter(model)
    alone = ioaf.repair(counter, x, y, budget=60, **OPTIONS)
    assert first["shared"][0] == second["shared"][0] == pytest.approx(alone.robust_accuracy)
    for seen in (first, second):
        assert seen["shared"][1] < 0.65 * sum(counter.batches)
        assert seen["resumed"][0] == seen["shared"][0]
    assert sum(seen["shared"][1] - seen["resumed"][1] for seen in (first, second)) > 8000
    assert first.keys() - second.keys() == {"alone"}
