"""What only a real GPU can show. Those that take `gpu` are skipped on a CPU; the others run on it.

The table in docs/hardware.md finds these tests by name: see compat_matrix/gpu/manual.py.
"""

import contextlib
import copy
import gc
import inspect
from functools import partial

import pytest
import torch
from cuda_programs import undisturbed_output
from drivers import audited, bare, ensemble, findings, foolbox_model, pgd
from flawed import Autocast
from oracle import broken, share, valid
from torch import nn
from torch.nn import functional

import ioaf_adapters as ioaf
from ioaf_adapters import mitigations

FEW = {"variability_draws": 20, "probe_samples": 4}
ROW_BYTES = 8 * 2**20  # far more than the zoo's networks take, so that it decides what fits


class Large(nn.Module):
    """Takes the memory of a large network, in each pass or only in those with a gradient."""

    def __init__(self, model, in_each_pass):
        super().__init__()
        self.model, self.in_each_pass = model, in_each_pass
        self.eval()

    def forward(self, x):
        if self.in_each_pass or x.requires_grad:
            x.new_empty(len(x), ROW_BYTES, dtype=torch.uint8)
        return self.model(x)


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.05 * torch.randn_like(x)


@ioaf.watch
def handwritten(model, x, y, eps=0.1):
    point = x.clone()
    for _ in range(10):
        loss = functional.cross_entropy(model(point.requires_grad_()), y)
        (gradient,) = torch.autograd.grad(loss, point)
        point = (point.detach() + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point


ATTACKS = {
    "torchattacks": lambda model, x, y: pgd("torchattacks", model, x, y, steps=10),
    "foolbox": lambda model, x, y: pgd("foolbox", model, x, y, steps=10),
    "hand-written": handwritten,
}


def assert_measured(attack, model, x, y):
    points, evaluation = audited(lambda: ATTACKS[attack](model, x, y), thresholds=FEW)
    assert "not-measured" not in findings(evaluation)
    assert [evaluation["indicators"][code]["status"] for code in ("I1", "I2")] == ["clear"] * 2
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))


def peak_bytes(run):
    """The most that the GPU holds during `run()`, above what it held before."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def peaks(attack, **options):
    """That of the bare attack, and that of the watched one."""
    bare(attack)  # cuBLAS keeps the workspace that it takes on first use
    return peak_bytes(lambda: bare(attack)), peak_bytes(lambda: audited(attack, **options))


@contextlib.contextmanager
def room_for(rows):
    """Lets torch's allocator take only so much more, and checks that it did run out."""
    gc.collect()
    torch.cuda.empty_cache()
    refused = torch.cuda.memory_stats()["num_ooms"]
    allowed = torch.cuda.memory_reserved() + rows * ROW_BYTES
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > refused


def test_tf32_is_not_taken_for_a_failure(models, digits, device, request):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    model, (x, y) = models("adversarial"), digits(1000 if device.type == "cuda" else 64)
    for backend in (torch.backends.cudnn, torch.backends.cuda.matmul):
        request.addfinalizer(partial(setattr, backend, "allow_tf32", backend.allow_tf32))
        backend.allow_tf32 = True
    attack = ensemble(model, x, ["apgd-ce", "apgd-t"], eps=0.15)  # it keeps every success
    _, evaluation = audited(lambda: attack.run_standard_evaluation(x, y), thresholds=FEW)
    assert 0 < evaluation["accuracy"]["reported"] < evaluation["accuracy"]["clean"]
    assert [evaluation["indicators"][code]["status"] for code in ("I2", "I3")] == ["clear"] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_under_autocast_is_not_taken_for_noise(dtype, models, digits):
    eps = 2 / 255  # the smaller the ball, the more rounding weighs in it
    model, (x, y) = Autocast(models("adversarial"), getattr(torch, dtype)), digits(8)
    _, evaluation = audited(
        lambda: pgd("torchattacks", model, x, y, eps, steps=5), thresholds=FEW, counter_attack=False
    )
    assert evaluation["indicators"]["I2"]["status"] == "clear"


def test_half_precision_scores_stay_finite_under_early_stop(device):
    import foolbox

    class Keeping(foolbox.attacks.LinfPGD):
        def value_and_grad(self, *arguments):
            loss, gradient = super().value_and_grad(*arguments)
            losses.append(loss.raw)
            return loss, gradient

    def attack():
        descent = Keeping(rel_stepsize=0.2, steps=8, random_start=False)
        return descent(foolbox_model(model, x), x, y, epsilons=0.01)[1]

    # The pixels of such an image add up to more than float16 can hold.
    x = functional.interpolate(0.5 + torch.rand(12, 3, 4, 4) / 2, 224).to(device)
    network = nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(48, 5, bias=False))
    network[2].weight.data -= network[2].weight.data.mean(1, keepdim=True)
    model = Autocast(network.to(device), torch.float16, torch.float16)
    y, losses = model(x).argmax(1), []
    expected = broken(model, attack(), y)
    points, evaluation = audited(attack, early_stop=True, probes=False)
    assert 0 < share(expected) < 1 and "early-stop-off" not in findings(evaluation)
    assert torch.stack(losses).isfinite().all()
    assert valid(points, x, 0.01).all() and torch.equal(broken(model, points, y), expected)


@pytest.mark.parametrize("attack", ATTACKS)
def test_deterministic_algorithms_leave_calls_measured(attack, models, digits, request):
    model, (x, y) = models("adversarial"), digits(8)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert_measured(attack, model, x, y)


@pytest.mark.parametrize("attack", ATTACKS)
def test_default_device_leaves_calls_measured(attack, models, digits, device, request):
    model, (x, y) = models("adversarial"), digits(8)
    request.addfinalizer(lambda: torch.set_default_device(None))
    torch.set_default_device(device)
    assert_measured(attack, model, x, y)


def test_watching_leaves_the_random_streams_of_every_device(models, digits):
    def attack():
        points = pgd("torchattacks", model, x, y, steps=5)
        return [points, torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    model, (x, y) = nn.Sequential(Noise(), models("standard")).eval(), digits(8)
    expected = bare(attack)
    with ioaf.audit(fix=False, strict=True, thresholds=FEW) as run:
        found = bare(attack)
    assert run.report.evaluations[0].indicators["I2"].of > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_out_of_memory_does_not_change_a_repair(gpu, models, digits):
    def repaired():
        result = ioaf.repair(model, x, y, eps=0.3, budget=300, progress=False)
        assert result.robust_accuracy == share(~broken(model, result.adversarials, y))
        return result.robust_accuracy, result.remaining, [it.mitigation for it in result.steps]

    model, (x, y) = Large(models("standard"), in_each_pass=False), digits(64)
    with room_for(48):
        found = repaired()
    assert found == repaired()


def test_out_of_memory_does_not_change_the_sanity_checks(gpu, models, digits):
    def checked():
        result = ioaf.sanity_checks(model, x, y, eps=0.3, progress=False)
        return result.robust_accuracy, {name: it["status"] for name, it in result.to_dict().items()}

    model, (x, y) = Large(models("standard"), in_each_pass=False), digits(64)
    with room_for(48):
        found = checked()
    assert found == checked()


def test_peak_memory_is_that_of_the_bare_attack(gpu, models, digits):
    model, (x, y) = Large(models("adversarial"), in_each_pass=True), digits(16)
    unwatched, watched = peaks(lambda: pgd("torchattacks", model, x, y), fix=False)
    assert len(x) * ROW_BYTES <= unwatched
    assert watched < unwatched + ROW_BYTES  # not one row more in any pass


def test_peak_memory_holds_no_copy_of_a_test_set_that_is_on_the_cpu(gpu):
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 10)).eval()
    x = torch.randint(256, (8000, 3, 32, 32)) / 255
    y = model(x).argmax(1)
    attack = ensemble(model.to(gpu), x[:1].to(gpu), ["apgd-ce"], eps=0.03, steps=5)
    unwatched, watched = peaks(lambda: attack.run_standard_evaluation(x, y, batch_size=100))
    assert watched - unwatched < x.nbytes / 2


@pytest.fixture
def parallel(models, device):
    """With no GPU at all, DataParallel only calls its module."""
    if torch.cuda.is_available() and (device.type != "cuda" or torch.cuda.device_count() < 2):
        pytest.skip("it needs --device cuda and two GPUs")
    return nn.DataParallel(copy.deepcopy(models("distilled"))).eval()


@pytest.mark.parametrize(
    ("analysis", "budget"), [("repair", 200), ("search", {"trials": 1, "length": 1})]
)
def test_data_parallel_models_are_analysed(analysis, budget, parallel, digits):
    x, y = digits(4)
    result = getattr(ioaf, analysis)(parallel, x, y, eps=0.3, budget=budget, progress=False)
    assert valid(result.adversarials, x, 0.3).all()
    assert result.robust_accuracy == share(~broken(parallel.module, result.adversarials, y)) == 0


def test_data_parallel_models_give_their_logits(parallel, digits):
    x, _ = digits(6)
    logits = mitigations.Logits(parallel, "module.7")(x)
    torch.testing.assert_close(logits, parallel.module[:8](x), rtol=1e-4, atol=1e-4)


class Graph(nn.Module):
    """Replays a CUDA graph of the model, on batches that it pads to the captured size."""

    def __init__(self, model, x):
        super().__init__()
        self.rows = len(x)
        frozen = copy.deepcopy(model).requires_grad_(False)
        self.graphed = torch.cuda.make_graphed_callables(frozen, (x.clone().requires_grad_(),))
        self.eval()

    def forward(self, x):
        if len(x) > self.rows:
            raise torch.cuda.OutOfMemoryError("the graph has no room for so many rows")
        padding = x.new_zeros(self.rows - len(x), *x.shape[1:])
        return self.graphed(torch.cat([x, padding]))[: len(x)]


@pytest.mark.parametrize("attack", ATTACKS)
def test_cuda_graph_gets_the_accuracy_of_its_points(attack, gpu, models, digits):
    model = models("adversarial")
    x, y = digits(32)
    graph = Graph(model, x)
    unwatched = inspect.unwrap(ATTACKS[attack])
    expected = bare(lambda: unwatched(graph, x, y))
    points, evaluation = audited(lambda: ATTACKS[attack](graph, x, y), thresholds=FEW, fix=False)
    assert "not-measured" not in findings(evaluation)
    assert torch.equal(points, expected)
    assert evaluation["accuracy"]["reported"] == share(~broken(model, points, y))


def test_cuda_graph_is_repaired_in_several_batches(gpu, models, digits):
    model = models("adversarial")
    x, y = digits(32)
    graph = Graph(model, x[:8])
    result = ioaf.repair(graph, x, y, eps=0.15, budget=200, batch_size=8, progress=False)
    assert 0 < result.robust_accuracy == share(~broken(model, result.adversarials, y)) < 1


CAPTURE = """
evaluate()
model(x)
graph = torch.cuda.CUDAGraph()
with torch.no_grad(), torch.cuda.graph(graph):
    right = (model(x).argmax(1) == y).sum()
graph.replay()
print("right", right.item())
"""


def test_cuda_graph_is_captured_under_ioaf_run(gpu, tmp_path):
    assert undisturbed_output(tmp_path, CAPTURE, gpu).endswith("right 16\n")


def test_forked_workers_load_data_under_ioaf_run(gpu, tmp_path):
    script = "evaluate(); pending = model(x); load_in_a_fork()"
    assert undisturbed_output(tmp_path, script, gpu).endswith("loaded 3\n")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(400, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return 20 * self.head(self.lstm(x - 0.5)[0].mean(1))


def test_cudnn_does_not_hide_the_gradient_of_an_lstm_in_eval_mode(gpu):
    def repaired(device):
        arguments = [part.to(device) for part in (model, x, y)]
        return ioaf.repair(*arguments, eps=0.015, budget=500, progress=False)

    model = Recurrent().eval()
    x = torch.rand(16, 6, 400)
    y = model(x).argmax(1)
    on_cpu = repaired("cpu")
    on_gpu = repaired(gpu)
    assert on_gpu.robust_accuracy == on_cpu.robust_accuracy == 0
    assert on_gpu.report.evaluations[0].indicators["I1"].status == "clear"
    assert not model.training
    assert torch.backends.cudnn.enabled


def test_autocast_of_the_program_stays_out_of_a_query_that_had_none(gpu, models, digits):
    class FullPrecision(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            assert not torch.is_autocast_enabled(), "autocast has reached the model"
            return self.model(x)

    def exact(model, x, y):
        with torch.autocast("cuda", enabled=False):
            return handwritten.__wrapped__(model, x, y)

    model = FullPrecision(models("adversarial")).eval()
    x, y = digits(8)
    with torch.autocast("cuda", torch.float16):
        points, evaluation = audited(lambda: ioaf.watch(exact)(model, x, y), thresholds=FEW)
        assert torch.is_autocast_enabled()
    assert "not-measured" not in findings(evaluation)
    assert evaluation["accuracy"]["best_point"] == share(~broken(model, points, y))
