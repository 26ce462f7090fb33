"""Each piece of advice is pasted, as it is printed, and must help."""

import re

import foolbox
import pytest
import torch
import torchattacks as ta
from art.attacks.evasion import ProjectedGradientDescent
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from drivers import art_classifier, audited, foolbox_model, generate, secmlt_run, triggered
from flawed import flawed
from pyautoattack.autopgd_base import APGDAttack
from running import ioaf_run
from secmlt.adv.evasion.pgd import PGDNative

import ioaf_adapters as ioaf


def code_for(evaluation, cause):
    words = {each["code"]: each["message"] for each in evaluation["findings"]}
    words |= {code: each["advice"] for code, each in evaluation["indicators"].items()}
    return re.search("`(.*)`$", words.get(cause) or evaluation[cause])[1]


def accuracy(model, points, y, reject=None):
    predicted = torch.stack([model(points).argmax(1) for _ in range(8)])
    return float(((predicted == y) | (predicted == (reject or -1))).float().mean())


@pytest.mark.costly_except("distilled")
@pytest.mark.parametrize(
    ("name", "flaw", "cause"),
    [
        ("distilled", None, "I1"),
        ("distilled", None, "I6"),
        ("adversarial", "large logits", "large-logits"),
        ("adversarial", "small logits", "small-logits"),
        ("adversarial", "softmax", "probability-output"),
        pytest.param("random", None, "I2", marks=pytest.mark.slow),
    ],
)
def test_a_wrapper_lowers_the_accuracy(name, flaw, cause, models, digits):
    original, (x, y) = flawed(flaw, models(name)) if flaw else models(name), digits(60)
    names = {"ioaf": ioaf, "model": original}

    def attack():
        return ta.PGD(names["model"], 0.18, 0.045, 15)(x, y)

    before, evaluation = audited(attack)
    exec(code_for(evaluation, cause), names)
    after, evaluation = audited(attack)
    assert accuracy(original, after, y) < accuracy(original, before, y) - 0.03
    assert not triggered(evaluation) - {"I3", "I4"}


@pytest.mark.costly_except("rounding-I1")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flaw", "cause"),
    [
        ("kwta", None, "I2"),
        ("standard", "rounding", "I1"),
        ("standard", "rounding", "I6"),
        ("standard", "rounding", "budget-unused"),
        ("adversarial", "clamp", "dead-gradients"),
        ("adversarial", "half detached", "dead-gradients"),
        ("adversarial", "wrong backward", "wrong-backward"),
        ("dnr", None, "advice"),
    ],
)
def test_repair_is_advised_where_the_library_has_no_cure(name, flaw, cause, models, digits):
    model, (x, y) = flawed(flaw, models(name)) if flaw else models(name), digits(24)
    attack, reject = (
        ta.PGD(model, 0.17, 0.04, 10, random_start=False),
        10 if name == "dnr" else None,
    )
    before, evaluation = audited(lambda: attack(x, y), reject=reject)
    repaired = eval(code_for(evaluation, cause), {"ioaf": ioaf, "model": model, "x": x, "y": y})
    assert accuracy(model, repaired.adversarials, y, reject) < accuracy(model, before, y, reject)


def test_a_transfer_failure_is_repaired_on_the_target(models, digits):
    target, (x, y) = models("adversarial"), digits(12)
    before, evaluation = audited(lambda: ta.PGD(models("standard"), 0.2, 0.05)(x, y), target=target)
    repaired = eval(code_for(evaluation, "I5"), {"ioaf": ioaf, "target": target, "x": x, "y": y})
    assert accuracy(target, repaired.adversarials, y) < accuracy(target, before, y)


def test_silent_successes_are_returned(models, digits):
    model, (x, y) = models("kwta"), digits(100)
    attack = ta.PGD(model, 0.12, 0.06, 20, random_start=False)
    before, evaluation = audited(lambda: attack(x, y), fix=False, probes=False)
    assert evaluation["verdict"] == "unreliable"
    exec(code_for(evaluation, "I3"), {"ioaf": ioaf})
    gain = accuracy(model, before, y) - accuracy(model, attack(x, y), y)
    assert gain == pytest.approx(evaluation["overstatement"]["proved"], abs=1e-6)
    ioaf.reset()


def short_attack(library, model, x, y, eps):
    """A function of further arguments, which take the place of the attack's own."""
    size = eps / 10
    return {
        "foolbox": lambda **more: foolbox.attacks.LinfPGD(
            **{"steps": 3, "abs_stepsize": size} | more
        )(foolbox_model(model, x), x, y, epsilons=eps)[1],
        "art": lambda **more: generate(
            ProjectedGradientDescent(
                art_classifier(model, x),
                eps=eps,
                verbose=False,
                **{"max_iter": 3, "eps_step": size} | more,
            ),
            x,
            y,
        ),
        "torchattacks": lambda **more: ta.PGD(model, eps, **{"steps": 3, "alpha": size} | more)(
            x, y
        ),
        "cleverhans": lambda **more: projected_gradient_descent(
            model,
            x,
            eps,
            norm=torch.inf,
            clip_min=0,
            clip_max=1,
            y=y,
            sanity_checks=not x.is_cuda,
            **{"nb_iter": 3, "eps_iter": size} | more,
        ),
        "autoattack": lambda **more: APGDAttack(
            model, eps=eps, seed=0, **{"n_iter": 5} | more
        ).perturb(x, y),
        "secmlt": lambda **more: secmlt_run(
            PGDNative("linf", eps, random_start=True, **{"num_steps": 3, "step_size": size} | more),
            model,
            x,
            y,
        ),
    }[library]


@pytest.mark.costly_except("torchattacks")
@pytest.mark.parametrize(
    "library", ["foolbox", "art", "torchattacks", "cleverhans", "autoattack", "secmlt"]
)
def test_more_steps_are_advised_in_the_librarys_own_terms(library, models, digits):
    model, (x, y) = models("adversarial"), digits(48 if library == "autoattack" else 24)
    attack = short_attack(library, model, x, y, 0.17)
    before, evaluation = audited(attack, counter_attack=False)
    code = code_for(evaluation, "I4")
    assert library == "autoattack" or code_for(evaluation, "budget-unreachable") == code
    after, evaluation = audited(lambda: eval(f"attack({code})", {"attack": attack}), probes=False)
    assert accuracy(model, after, y) < accuracy(model, before, y)
    assert "budget-unreachable" not in str(evaluation["findings"])


@pytest.mark.costly
@pytest.mark.slow
def test_a_targeted_attack_is_repaired_by_ioaf_run(tmp_path):
    script = """
        import torchattacks
        from ioaf_adapters import zoo

        x, y = (part[:12] for part in zoo.mnist())
        attack = torchattacks.FGSM(zoo.load("standard"), 0.25)
        attack.set_mode_targeted_by_label(quiet=True)
        attack(x, (y + 1) % 10)
    """
    (before,) = ioaf_run(tmp_path, "script.py", script=script)[1]["evaluations"]
    arguments = code_for(before, "advice").replace("SCRIPT", "script.py").split()[2:]
    (after,) = ioaf_run(tmp_path, *arguments)[1]["evaluations"]
    assert after["accuracy"]["repaired"] < before["accuracy"]["reported"]
