"""A signal handler's exception reaches the program wherever it arrives, and we go on watching."""

import functools
import json
import signal
import sys

import pytest
from drivers import findings
from oracle import Calling
from running import SCRIPTS, call, ioaf_run
from scripts.interrupting import Timeout, accuracy_under, by_hand, give_up, task

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation.counting import FlagSource, ScoringMethod
from ioaf_adapters.evaluation.ledger import Ledger
from ioaf_adapters.evaluation.statements import TRANSCRIPT, Moment

SCRIPT = SCRIPTS / "interrupting.py"


def check_outcome(done, report):
    """The first model's attack was interrupted, and the second one's, on 13 samples, was not."""
    assert done.returncode == 0, done.stderr[-3000:]
    outcome = json.loads(done.stdout)
    evaluations = report["evaluations"]
    assert outcome["count"] > 500 and outcome["lost"] == []
    assert outcome["is_grad_enabled"]
    assert not any("not-measured" in findings(evaluation) for evaluation in evaluations)
    *earlier, last = evaluations
    assert last["samples"] == 13
    assert last["accuracy"]["reported"] == pytest.approx(outcome["later_accuracy"])
    assert earlier
    for evaluation in earlier:
        assert evaluation["accuracy"]["reported"] in (None, pytest.approx(outcome["accuracy"]))


@pytest.mark.costly_except("by_library")
@pytest.mark.slow
@pytest.mark.parametrize("attack", ["by_library", "watched"])
def test_a_timeout_may_arrive_at_any_call_of_ours_in_an_audit(attack, tmp_path):
    done = call(tmp_path, sys.executable, SCRIPT, attack, "report.json")
    check_outcome(done, json.loads((tmp_path / "report.json").read_text()))


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("attack", ["by_library", "by_hand"])
def test_a_timeout_may_arrive_at_any_call_of_ours_under_ioaf_run(attack, tmp_path):
    check_outcome(*ioaf_run(tmp_path, "--no-probes", SCRIPT, attack))


@pytest.fixture
def install_handler():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_a_timeout_in_our_queries_costs_a_hand_written_attack_no_figure(install_handler):
    model, x, y = task(0)
    passes = []

    def before_pass(_):
        passes.append(1)
        if len(passes) == 4:  # The attack itself makes three.
            signal.raise_signal(signal.SIGUSR1)

    install_handler(give_up)
    attack = ioaf.watch(by_hand)
    timed = Calling(model, before_pass)
    accuracies = []
    with ioaf.audit(strict=True) as run:
        for _ in range(3):
            try:
                accuracies.append(accuracy_under(attack, timed, x, y))
            except Timeout:
                accuracies.append(None)
    timed_out, _, accuracy = accuracies
    (evaluation,) = run.report.evaluations
    assert timed_out is None and evaluation.calls == 3
    assert evaluation.accuracy.reported == pytest.approx(accuracy)


class InterruptedFlag:
    def __float__(self):
        raise Timeout


def test_a_scoring_that_is_cut_short_counts_as_incomplete():
    ledger = Ledger()
    rows = ledger.add("ab")
    way = ScoringMethod(FlagSource.OBSERVED)
    moment = Moment(TRANSCRIPT.position, frozenset())
    with pytest.raises(Timeout):
        ledger.note(way, rows, [True, InterruptedFlag()], moment)
    assert ledger.count(must_be_stated=False) is None


class Watchdog:
    def __call__(self, number, frame):
        raise Timeout


def give_up_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Timeout


def give_up_without_arguments(number, frame):
    del number, frame
    raise Timeout


@pytest.mark.parametrize(
    "handler", [Watchdog(), functools.partial(give_up), give_up_once, give_up_without_arguments]
)
def test_a_timeout_in_a_save_is_not_taken_for_a_fault_of_the_disk(
    handler, install_handler, monkeypatch, tmp_path
):
    path = tmp_path / "report.json"
    path.write_text("earlier")
    install_handler(handler)
    monkeypatch.setattr("os.fchmod", lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(Timeout):
        ioaf.Report().save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
