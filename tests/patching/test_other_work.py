"""What the program's threads, signal handlers and hooks do is neither undone nor added to."""

import contextlib
import pickle
import queue
import random
import signal
import threading
import time
from random import gauss

import numpy as np
import pytest
import scipy.stats
import torch
from awkward import BATCH, Part, built
from drivers import audited, findings, seed
from numpy.random import rand
from oracle import Calling, broken, share
from surroundings import (
    Configured,
    draw_from_global_streams,
    handling,
    holds_every_tick,
    in_background,
    tick,
)
from torch import nn

import ioaf_adapters as ioaf

EPS = 0.02


def attack_without_drawing(model, x, y):
    import torchattacks

    return torchattacks.PGD(model, EPS, EPS / 4, 4, random_start=False)(x, y)


def repair(model, x, y, **options):
    return ioaf.repair(model, x, y, **{"eps": EPS, "budget": 100, "progress": False} | options)


def check(model, x, y):
    import torchattacks

    attack = torchattacks.APGD(model, eps=EPS, steps=4)  # It seeds PyTorch, and draws its start.
    return ioaf.sanity_checks(model, x[:4], y[:4], eps=EPS, attack=attack, progress=False)


def watch(model, x, y):
    with ioaf.audit(strict=True):
        attack_without_drawing(model, x, y)


@pytest.mark.parametrize("work", [watch, repair, check])
def test_a_prefetching_thread_gets_the_draws_of_its_own_seed(work):
    model, x, y = built()
    seed()
    with in_background(draw_from_global_streams) as drawn:
        work(model, x, y)
    seed()
    assert len(drawn) > 3 and drawn == [draw_from_global_streams() for _ in drawn]


class Noisy(Part):
    def forward(self, x):
        noise = torch.randn_like(x) + torch.randint(3, x.shape) + torch.empty_like(x).uniform_()
        noise += torch.randint_like(x, 2) + np.random.randn() + random.random()
        return self.inner(nn.functional.dropout(x, 0.01) + 0.003 * noise)


def test_a_repair_of_a_random_model_is_the_same_beside_another_thread():
    model, x, y = built(Noisy)
    alone = repair(model, x[:6], y[:6], budget=300)
    seed()
    expected = draw_from_global_streams()
    seed()
    with in_background(lambda: None):
        beside = repair(model, x[:6], y[:6], budget=300)
    assert draw_from_global_streams() == expected
    assert torch.equal(beside.adversarials, alone.adversarials)


class DrawsThroughOtherNames(Part):
    def forward(self, x):
        return self.inner(x + 0.003 * (gauss(0, 1) + rand() + scipy.stats.norm.rvs()))


def test_a_model_that_draws_through_other_names_leaves_the_streams_alone():
    model, x, y = built(DrawsThroughOtherNames)
    seed()
    expected = draw_from_global_streams()
    seed()
    with in_background(lambda: None):
        repair(model, x[:2], y[:2], budget=20)
    assert draw_from_global_streams() == expected


def test_a_model_that_another_thread_trains_is_left_to_it():
    model, x, y = built(Configured)
    model.run.student = student = nn.BatchNorm1d(2)

    def train():
        student(torch.eye(2)).sum().backward()

    with in_background(train) as steps:
        repair(model, x, y)
    assert student.num_batches_tracked == len(steps)
    assert student.bias.grad.tolist() == [2 * len(steps)] * 2


def test_a_generator_that_only_another_thread_uses_is_left_to_it():
    model, x, y = built(Configured)
    model.run.generator = np.random.default_rng(0)
    with in_background(model.run.generator.random) as drawn:
        repair(model, x, y)
    assert drawn == np.random.default_rng(0).random(len(drawn)).tolist()


class ReadsTheResults(Configured):
    def forward(self, x):
        self.run.passes = getattr(self.run, "passes", 0) + 1
        return self.inner(x) + 0 * len(self.run.results) * self.run.ticks


def test_what_the_model_reads_and_another_thread_writes_is_kept():
    model, x, y = built(ReadsTheResults)
    with in_background(lambda: tick(model.run)) as calls:
        _, evaluation = audited(lambda: attack_without_drawing(model, x, y))
    assert holds_every_tick(model.run, len(calls))
    assert model.run.passes == 4 and evaluation["own_queries"] > 0


def test_an_event_that_another_thread_sets_stays_set():
    model, x, y = built(Configured)
    model.run.stop = threading.Event()
    repair(Calling(model, lambda _: model.run.stop.set()), x, y)
    assert model.run.stop.is_set()


class LogsItsPasses(Configured):
    def forward(self, x):
        self.run.results.append("pass")
        return self.inner(x)


@contextlib.contextmanager
def logging_thread(run):
    done = threading.Event()
    written = []

    def log():
        while not done.wait(0.002):
            run.results.append("thread")
            written.append(1)

    thread = threading.Thread(target=log)
    thread.start()
    yield written
    done.set()
    thread.join()


def test_a_list_that_both_write_to_stops_our_queries():
    model, x, y = built(LogsItsPasses)
    with logging_thread(model.run) as written:
        _, evaluation = audited(lambda: attack_without_drawing(model, x, y))
    assert model.run.results.count("thread") == len(written)
    assert model.run.results.count("pass") == 4
    assert evaluation["verdict"] == "not_checked"
    assert "'results', which another thread changes too" in evaluation["reason"]


def test_a_repair_says_that_it_leaves_its_rows_in_such_a_list():
    model, x, y = built(LogsItsPasses)
    with logging_thread(model.run) as written, pytest.warns(match="another thread changes too"):
        repair(model, x, y)
    assert model.run.results.count("thread") == len(written) > 0


def test_a_thread_that_only_waits_for_the_attack_shares_nothing():
    class KeepsFeatures(Part):
        def forward(self, x):
            self.features = self.inner(x)
            return self.features

    model, x, y = built(KeepsFeatures)
    with ioaf.audit(strict=True) as run:
        thread = threading.Thread(target=attack_without_drawing, args=(model, x, y))
        thread.start()
        thread.join()
    assert run.report.evaluations[0].accuracy.reported is not None


def slowly(model, number, after=3):
    """Take 20 ms for each pass, and send the signal during one of them."""
    passes = []

    def before_pass(_):
        passes.append(time.monotonic())
        if len(passes) == after:
            signal.raise_signal(number)
        if len(passes) < after + 40:
            time.sleep(0.02)

    return Calling(model, before_pass), passes


@pytest.mark.costly
def test_a_handler_need_not_wait_for_the_end_of_a_long_repair(capsys):
    model, x, y = built(LogsItsPasses)
    expected = repair(model, x, y, budget=300, batch_size=4)
    slow, passes = slowly(model, signal.SIGUSR1)
    seen = []

    def on_preemption(*_):
        seen.append((len(passes), list(model.run.results), draw_from_global_streams()))
        model.run.results.append("stop")
        model.run.temperature = 2
        print("saved")

    seed()
    with handling(signal.SIGUSR1, on_preemption):
        result = repair(slow, x, y, budget=300, batch_size=4)
    after = draw_from_global_streams()
    ((passes_before, results, drawn),) = seen
    assert passes_before < len(passes) and results == []
    assert (model.run.results, model.run.temperature) == (["stop"], 2)
    assert capsys.readouterr().out == "saved\n"
    seed()
    assert [drawn, after] == [draw_from_global_streams(), draw_from_global_streams()]
    assert torch.equal(result.adversarials, expected.adversarials)


@pytest.mark.parametrize("work", [repair, attack_without_drawing])
@pytest.mark.parametrize("error", [TimeoutError("theirs"), SystemExit(3)])
def test_a_handlers_exception_reaches_the_program(work, error):
    model, x, y = built(LogsItsPasses)
    slow, _ = slowly(model, signal.SIGUSR1, after=5)

    def give_up(*_):
        model.run.results.append("stop")
        raise error

    with handling(signal.SIGUSR1, give_up), ioaf.audit(), pytest.raises(type(error)) as caught:
        work(slow, x, y)
    assert caught.value is error
    assert model.run.results == ["pass"] * (0 if work is repair else 4) + ["stop"]


def test_a_hook_that_sends_its_features_away_gets_none_of_ours():
    model, x, y = built()
    outbox = queue.Queue()
    filled = torch.zeros(4 * len(x), 24)

    def send(module, inputs, output):
        filled[outbox.qsize() * len(x) :][: len(x)] = output.detach()
        outbox.put(len(output))

    model[2].register_forward_hook(send)
    _, evaluation = audited(lambda: attack_without_drawing(model, x, y))
    assert list(outbox.queue) == [len(x)] * 4
    assert evaluation["own_queries"] > 0 and "stateful-model" not in findings(evaluation)


class Dump:
    def __init__(self, folder):
        self.folder = folder
        self.count = 0

    def __call__(self, module, inputs, output):
        self.data = output.detach()
        torch.save(self.data, self.folder / f"{self.count}.pt")
        self.count += 1


def saving_hook(folder):
    def save(module, inputs, output):
        np.save(folder / f"{len(list(folder.iterdir()))}.npy", output.detach().numpy())
        return output

    return save


def queueing_hook(folder):
    outbox = queue.Queue()

    def send(module, inputs, output):
        outbox.put(output.detach())
        (folder / str(outbox.qsize())).touch()

    return send


@pytest.mark.parametrize("hook", [Dump, saving_hook, queueing_hook])
def test_a_hook_that_saves_files_saves_none_for_us(hook, tmp_path):
    model, x, y = built()
    model[2].register_forward_hook(hook(tmp_path))
    _, evaluation = audited(lambda: attack_without_drawing(model, x, y))
    assert len(list(tmp_path.iterdir())) == 4
    assert evaluation["own_queries"] > 0 and "stateful-model" not in findings(evaluation)


class ScoresByHook(Part):
    def prepare(self):
        self.kept = {}
        self.inner.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.kept["scores"] = output

    def forward(self, x):
        self.inner(x)
        return self.kept["scores"]


class ScoresByAttribute(Part):
    def prepare(self):
        self.inner.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        module.latest = output

    def forward(self, x):
        self.inner(x)
        return self.inner.latest


class NegatedByHook(Part):
    def prepare(self):
        self.inner.register_forward_hook(self.negate)

    def negate(self, module, inputs, output):
        output *= -1

    def forward(self, x):
        return -self.inner(x)


@pytest.mark.parametrize("part", [ScoresByHook, ScoresByAttribute, NegatedByHook])
def test_a_hook_that_the_scores_depend_on_runs_in_our_queries(part):
    plain, x, y = built()
    model, _, _ = built(part)
    result = repair(model, x, y)
    assert result.robust_accuracy == pytest.approx(share(~broken(plain, result.adversarials, y)))
    assert result.robust_accuracy == repair(plain, x, y).robust_accuracy > 0


def test_a_hook_that_a_detector_reads_runs_in_our_queries():
    model, x, y = built()
    kept = []

    def keep(module, inputs, output):
        kept.append(output)

    def by_hook(_):
        return 0.5 - kept[-1].softmax(1).amax(1)

    expected = repair(model, x, y, reject=lambda scores: 0.5 - scores.softmax(1).amax(1))
    model.register_forward_hook(keep)
    assert torch.equal(repair(model, x, y, reject=by_hook).adversarials, expected.adversarials)
    assert kept == []


def note_shape(module, inputs, output):
    module.shape_seen = output.shape


def test_a_model_whose_hook_is_muted_pickles_without_anything_of_ours():
    model, x, y = built()
    model.register_forward_hook(note_shape)
    pickles = []
    repair(Calling(model, lambda _: pickles.append(pickle.dumps(model))), x, y, budget=5)
    assert b"ioaf" not in pickles[-1]
    assert list(pickle.loads(pickles[-1])._forward_hooks.values()) == [note_shape]


def test_a_hook_that_is_to_run_once_runs_for_the_program():
    model, x, y = built()
    sizes = []

    def once(module, inputs):
        sizes.append(len(inputs[0]))
        handle.remove()
        return tuple(inputs)

    handle = model[1].register_forward_pre_hook(once)
    repair(model, x, y, budget=5)
    model(x[:BATCH])
    assert sizes == [BATCH]
