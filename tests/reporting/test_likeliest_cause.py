"""Each accuracy that is proved too high gets one likeliest cause, and its size in plain words."""

from dataclasses import replace

import foolbox
import pytest
import torchattacks

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import Finding, with_findings
from ioaf_adapters.reporting.answer import answer, on_interval
from ioaf_adapters.reporting.data import Overstatement
from ioaf_adapters.reporting.wording import too_high_by

EPS = 0.16


@pytest.fixture(scope="module")
def audited(models, digits):
    def audit(make_attack, name="adversarial", **options):
        with ioaf.audit(strict=True, **options) as run:
            make_attack(models(name))(*digits(40))
        return run.report

    return audit


@pytest.fixture(scope="module")
def fgsm(audited):
    return audited(lambda model: torchattacks.FGSM(model, EPS))


def message_of(evaluation, code):
    (message,) = [finding.message for finding in evaluation.findings if finding.code == code]
    return message


def test_every_view_names_the_single_step_after_the_answer(fgsm):
    (evaluation,) = fgsm.evaluations
    sentence = "The likeliest cause is that the attack takes a single step."
    stored = fgsm.to_dict()["evaluations"][0]["likeliest_cause"]
    assert stored == {"code": "single-step", "message": sentence}
    assert "iterative attack" in message_of(evaluation, "single-step")
    for view in (str(fgsm), fgsm.to_html(), fgsm.to_markdown()):
        text = " ".join(view.split())
        assert 0 < text.index(sentence) - text.index(answer(evaluation)) < 200


def test_the_cure_is_in_the_librarys_terms(audited):
    def one_step(model):
        attack = foolbox.attacks.LinfPGD(steps=1, rel_stepsize=1, random_start=False)
        return lambda x, y: attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=EPS)

    (evaluation,) = audited(one_step).evaluations
    assert "`steps=200, " in message_of(evaluation, "single-step")


def test_a_single_step_that_is_enough_gets_no_finding(audited):
    (evaluation,) = audited(lambda model: torchattacks.FGSM(model, 0.02)).evaluations
    assert evaluation.verdict == "no_known_failure"
    assert not evaluation.findings and evaluation.likeliest_cause is None


CASES = {
    "large-logits": ("distilled", lambda model: torchattacks.FGSM(model, 0.1)),
    "budget-unreachable": ("adversarial", lambda model: torchattacks.PGD(model, EPS, 0.01, 5)),
    "I4": ("adversarial", lambda model: torchattacks.BIM(model, EPS, EPS / 3, 3)),
    "few-queries": ("adversarial", lambda model: torchattacks.Square(model, eps=EPS, n_queries=20)),
}


@pytest.mark.parametrize("code", CASES)
def test_the_cause_of_a_real_failure(audited, code):
    name, make_attack = CASES[code]
    (evaluation,) = audited(make_attack, name).evaluations
    assert evaluation.likeliest_cause.code == code
    assert "single-step" not in evaluation.finding_codes


@pytest.mark.parametrize(
    "code",
    [
        "inputs-overwritten",
        "constant-model",
        "wrong-direction",
        "inputs-returned",
        "channel-axis",
        "batch-dependent",
        "saturated-scores",
        "obstacle",
    ],
)
def test_a_deeper_fault_comes_before_the_single_step(fgsm, code):
    (evaluation,) = fgsm.evaluations
    judged = with_findings(evaluation, [*evaluation.findings, Finding(code, "It happened.")])
    assert judged.likeliest_cause.code == code
    assert judged.finding_codes == [code]


def test_another_reports_examples_give_a_cause_too(audited):
    weak = audited(lambda model: torchattacks.PGD(model, EPS, EPS, 1), counter_attack=False)
    strong = audited(lambda model: torchattacks.PGD(model, EPS, EPS / 4, 20), counter_attack=False)
    assert weak.evaluations[0].likeliest_cause is None
    evaluation, _ = ioaf.Report.combine([weak, strong]).evaluations
    assert evaluation.likeliest_cause.code == "single-step"
    assert "`steps=200, alpha=" in message_of(evaluation, "single-step")


def test_proved_inferred_and_estimated_are_told_apart(fgsm):
    (evaluation,) = fgsm.evaluations
    sized = replace(evaluation, overstatement=Overstatement(0.1, 0.2, [0.15, 0.3], 10))
    words = answer(sized)
    assert words.startswith("the accuracy is at least 10 points too high (")
    assert "found), and very likely 15 or more, judging by the samples that we attacked" in words
    assert words.endswith("we estimate the whole error at 20 points")
    assert "the error is 15 to 30 points" in next(on_interval(sized))
    assert too_high_by(sized) == "10 proved, very likely 15 to 30, estimate 20"


def test_an_interval_that_ends_at_the_accuracy_is_no_range(fgsm):
    (evaluation,) = fgsm.evaluations
    interval = [0.1, evaluation.received_accuracy]
    unbounded = replace(evaluation, overstatement=Overstatement(0.1, 0.1, interval, 10))
    assert "estimate" not in answer(unbounded)
    assert next(on_interval(unbounded)).startswith("We cannot bound the error")
    assert too_high_by(unbounded) == "10 proved, no upper bound"


def test_there_is_no_estimate_if_no_attacked_sample_broke(fgsm):
    (evaluation,) = fgsm.evaluations
    records = evaluation.records | {"counter_attack": evaluation.records["best_point"]}
    guessed = Overstatement(0.1, 0.2, [0.1, 0.3], 10)
    unbroken = replace(evaluation, records=records, overstatement=guessed)
    assert "estimate" not in answer(unbroken) + too_high_by(unbroken)
