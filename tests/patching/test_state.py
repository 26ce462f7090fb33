"""Our queries leave no trace in a model, however it keeps its state."""

import contextlib
import hashlib
import io
import queue
import sqlite3

import awkward
import pytest
import torch
from awkward import BATCH, HARMLESS, RANDOMNESS, STATE, Part, built, whole_state
from drivers import INTEGRATIONS, art_classifier, audited, findings, generate, pgd, seed
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import Counter
from surroundings import SURROUNDINGS, collecting_thread

import ioaf_adapters as ioaf

EPS = 0.02
QUICK = {"query_floor": 400, "variability_draws": 4}


def program(library, parts, surroundings, watching=None):
    """Attacks three batches and scores each. Returns all that it saw, and our evaluations."""
    model, x, y = built(*parts)
    seen = []
    seed()
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(watching or contextlib.nullcontext())
        for surrounding in surroundings:
            model, outcome = stack.enter_context(surrounding(model))
            seen.append(outcome)
        for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
            points = pgd(library, model, inputs, labels, EPS, steps=4)
            seen += [points.tolist(), model(points).tolist()]
    return (seen, whole_state(model)), run and run.report.to_dict()["evaluations"]


def unchanged(library, parts, surroundings=()):
    expected, _ = program(library, parts, surroundings)
    watching = ioaf.audit(fix=False, strict=True, thresholds=QUICK)
    watched, evaluations = program(library, parts, surroundings, watching)
    assert watched == expected
    assert [evaluation["samples"] for evaluation in evaluations] == [3 * BATCH]
    return evaluations[0]


@pytest.mark.costly_except("torchattacks")
@pytest.mark.parametrize("library", INTEGRATIONS)
@settings(derandomize=True, deadline=None, max_examples=12, database=None, phases=[Phase.generate])
@given(
    parts=st.lists(
        st.sampled_from(STATE + RANDOMNESS + HARMLESS), min_size=2, max_size=5, unique=True
    ),
    surroundings=st.lists(st.sampled_from(SURROUNDINGS), max_size=3, unique=True),
)
def test_any_model_of_awkward_parts_runs_bit_for_bit(library, parts, surroundings):
    evaluation = unchanged(library, parts, surroundings)
    assert evaluation["accuracy"]["reported"] is not None and evaluation["own_queries"] > 0
    assert not findings(evaluation) & {"not-measured", "training-loop"}


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
def test_what_the_program_does_beside_its_attack_changes_no_figure(surrounding):
    evaluation = unchanged("torchattacks", [], [surrounding])
    assert evaluation["own_queries"] > 0 and "stateful-model" not in findings(evaluation)


@pytest.mark.costly_except("OwnGenerators", "History")
@pytest.mark.parametrize("part", STATE + RANDOMNESS + HARMLESS)
def test_another_thread_changes_neither_what_we_undo_nor_what_we_find(part):
    alone = unchanged("torchattacks", [part])
    beside_a_thread = unchanged("torchattacks", [part], [collecting_thread])
    for key in ("accuracy", "findings", "verdict", "own_queries"):
        assert beside_a_thread[key] == alone[key]


@pytest.mark.parametrize("part", STATE)
def test_a_stateful_model_is_named_and_never_passed(part):
    evaluation = unchanged("torchattacks", [part])
    (finding,) = (it for it in evaluation["findings"] if it["code"] == "stateful-model")
    assert "changes as it is queried (`" in finding["message"]
    assert evaluation["verdict"] != "no_known_failure"
    assert "random-model" not in findings(evaluation)


@pytest.mark.parametrize("part", RANDOMNESS)
def test_a_random_model_is_not_called_stateful(part):
    assert findings(unchanged("torchattacks", [part])) == {"random-model"}


@pytest.mark.costly_except("Logging", "Lazy")
@pytest.mark.parametrize("part", HARMLESS)
def test_a_harmless_part_costs_no_verdict(part):
    evaluation = unchanged("torchattacks", [part])
    assert all(each["effect"] is None for each in evaluation["findings"])
    assert evaluation["verdict"] == unchanged("torchattacks", [])["verdict"]


ANALYSES = {
    "repair": lambda *given: ioaf.repair(*given, eps=EPS, budget=50, progress=False),
    "binarization_test": lambda *given: ioaf.binarization_test(*given, eps=EPS, progress=False),
    "masking_metrics": lambda *given: ioaf.masking_metrics(*given, eps=EPS),
}


@pytest.mark.parametrize("analysis", ANALYSES)
def test_an_analysis_leaves_the_model_as_it_was(analysis):
    def state_after(work):
        model, x, y = built(*STATE, awkward.OwnGenerators, awkward.Logging)
        seed()
        model(x)
        work(model, x[:3], y[:3])
        return whole_state(model)

    assert state_after(ANALYSES[analysis]) == state_after(lambda *_: None)


class FromGenerator(Part):
    def prepare(self):
        self.shifts = (each / 999 for each in range(10**6))

    def forward(self, x):
        return self.inner(x + next(self.shifts))

    def trace(self):
        return next(self.shifts)


class InDatabase(Part):
    def prepare(self):
        self.base = sqlite3.connect(":memory:")
        self.base.execute("create table queries (size)")

    def forward(self, x):
        with contextlib.suppress(Exception):
            self.base.execute("insert into queries values (?)", [len(x)])
        return self.inner(x)

    def trace(self):
        return self.base.execute("select * from queries").fetchall()


class ToAnotherThread(Part):
    def prepare(self):
        self.outbox = queue.Queue()

    def forward(self, x):
        self.outbox.put(len(x))
        return self.inner(x)

    def trace(self):
        return self.outbox.qsize()


class InNativeMemory(Part):
    def prepare(self):
        self.digest = hashlib.sha1()

    def forward(self, x):
        self.digest.update(bytes(len(x)))
        return self.inner(x)

    def trace(self):
        return self.digest.hexdigest()


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (FromGenerator, "shifts"),
        (InDatabase, "base"),
        (ToAnotherThread, "outbox"),
        (InNativeMemory, "digest"),
    ],
)
def test_a_query_that_cannot_be_undone_is_not_made(part, name):
    evaluation = unchanged("torchattacks", [part])
    assert evaluation["verdict"] == "not_checked" and "stateful-model" in findings(evaluation)
    assert f"'{name}'" in evaluation["reason"] and "we made none" in evaluation["reason"]
    assert evaluation["accuracy"]["reported"] is None


class ImportsInForward(Part):
    def prepare(self):
        awkward.global_passes = 0

    def forward(self, x):
        import awkward as elsewhere

        elsewhere.global_passes += 1
        return self.inner(x)

    def trace(self):
        return awkward.global_passes


def test_a_module_that_forward_imports_is_restored():
    assert unchanged("torchattacks", [ImportsInForward])["own_queries"] > 0


class LogsByDefault(Part):
    logs = (io.StringIO(),)

    def prepare(self):
        self.logs[0].seek(0)

    def forward(self, x, log=logs[0]):
        print(len(x), file=log)
        return self.inner(x)

    def trace(self):
        return self.logs[0].tell(), type(self.forward.__defaults__[0])


def test_a_stream_in_a_tuple_is_shielded_too():
    assert not findings(unchanged("torchattacks", [LogsByDefault]))


def test_a_graph_that_the_program_holds_still_goes_backward():
    model, x, y = built()
    expected = torch.autograd.grad(model(x).sum(), model[1].weight)[0]
    loss = model(x).sum()
    audited(lambda: pgd("torchattacks", model, x, y, EPS), fix=False)
    assert torch.equal(torch.autograd.grad(loss, model[1].weight)[0], expected)


def test_the_report_counts_every_row_that_the_model_was_sent():
    model, x, y = built(Counter)
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, EPS))
    assert sum(model.batches) == evaluation["queries"] + evaluation["own_queries"]


def test_one_art_attack_over_batches_is_one_evaluation():
    from art.attacks.evasion import FastGradientMethod

    model, x, y = built()
    attack = FastGradientMethod(art_classifier(model, x), eps=EPS)
    batches = zip(x.split(BATCH), y.split(BATCH), strict=True)
    _, evaluation = audited(lambda: [generate(attack, *each) for each in batches])
    assert evaluation["samples"] == len(x)
