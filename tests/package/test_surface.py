"""The public names: options, results, lazy modules and `reset`."""

import dataclasses
import gc
import inspect
import json
import pkgutil
import sys
from importlib import metadata

import pytest
import torch
from drivers import pgd
from running import call, ioaf_run
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.evaluation.options import Options
from ioaf_adapters.evaluation.totals import Totals


@pytest.mark.parametrize("function", [ioaf.patch_all, ioaf.patch, ioaf.audit])
def test_each_option_is_a_typed_keyword_with_its_default(function):
    parameters = inspect.signature(function).parameters.values()
    keywords = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    assert list(keywords) == [field.name for field in dataclasses.fields(Options)]
    for name, keyword in keywords.items():
        assert keyword.annotation is not keyword.empty
        assert keyword.default == (None if name == "thresholds" else getattr(Options, name))


def test_no_public_name_shadows_a_module():
    assert not {module.name for module in pkgutil.iter_modules(ioaf.__path__)} & set(ioaf.__all__)


def test_the_version_is_the_installed_one():
    assert ioaf.__version__ == metadata.version("ioaf-adapters")


@pytest.mark.slow
def test_modules_load_on_first_use(tmp_path):
    script = (
        "import sys, ioaf_adapters as ioaf\n"
        "assert 'torch' not in sys.modules and 'zoo' in dir(ioaf) and not hasattr(ioaf, 'zo')\n"
        "print(ioaf.zoo.load, ioaf.mitigations.EOT)\n"
        "print(ioaf.testing.check_attack, ioaf.adaptive.Searched)"
    )
    done = call(tmp_path, sys.executable, "-c", script)
    assert done.returncode == 0 and "check_attack" in done.stdout, done.stderr


def audited(model, x, y, **_):
    with ioaf.audit() as run:
        pgd("torchattacks", model, x, y, steps=2)
    return run


def searched(*given, **options):
    budget = {"trials": 1, "length": 1, "seconds": 0.005}
    return ioaf.search(*given, **options, budget=budget, steer=False)


RESULTS = {
    "audit": (audited, "evaluations"),
    "repair": (ioaf.repair, "steps"),
    "examples": (
        lambda model, x, y, **options: ioaf.check_examples(model, x, y, x, **options),
        "verdict",
    ),
    "search": (searched, "trials"),
    "a found attack": (
        lambda *given, **options: searched(*given, **options).attack.run(*given),
        "robust_error",
    ),
    "checks": (ioaf.sanity_checks, "unbounded"),
    "binarization": (ioaf.binarization_test, "success_rate"),
    "metrics": (lambda *given, eps, **_: ioaf.masking_metrics(*given, eps=eps), "gradient_norm"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_has_a_report_a_dict_a_text_and_a_notebook_view(name, tmp_path):
    model = nn.Linear(6, 3)
    x = torch.rand(6, 6)
    make, key = RESULTS[name]
    y = model(x).argmax(1)
    result = make(model, x, y, eps=0.02, progress=False)
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert key in plain and "%" in str(result) and "<table>" in result._repr_html_()
    result.report.save(tmp_path / "report.json")
    (evaluation,) = ioaf.Report.load(tmp_path / "report.json").evaluations
    assert (evaluation.samples, evaluation.accuracy.clean) == (6, 1)
    if "robust_accuracy" in plain:
        real = (model(result.adversarials).argmax(1) == y).float().mean()
        assert plain["robust_accuracy"] == pytest.approx(float(real))
        assert name == "examples" or plain["robust_accuracy"] == evaluation.accuracy.repaired


@pytest.mark.costly
def test_reset_frees_what_was_seen_and_keeps_watching(models, digits):
    def live():
        gc.collect()
        return sum(type(value) is Totals for value in gc.get_objects())

    def attack():
        pgd("torchattacks", models("standard"), *digits(4), steps=2)

    ioaf.reset()
    before = live()
    ioaf.patch_all()
    attack()
    kept = audited(models("standard"), *digits(4))
    audited(models("standard"), *digits(4))
    assert len(ioaf.report().evaluations) == 3 and live() == before + 3
    ioaf.reset()
    assert not ioaf.report().evaluations and live() == before + 1
    assert len(kept.report.evaluations) == 1
    with ioaf.audit() as run:
        attack()
        ioaf.reset()
        attack()
    attack()
    assert [evaluation.calls for evaluation in ioaf.report().evaluations] == [1, 1]
    assert [evaluation.calls for evaluation in run.report.evaluations] == [1]
    ioaf.reset()


@pytest.mark.costly
@pytest.mark.slow
def test_a_program_cannot_reset_the_report_of_ioaf_run(tmp_path):
    script = """
    import ioaf_adapters, torchattacks
    from patterns import MODELS, X, Y
    torchattacks.FGSM(MODELS["standard"])(X[:4], Y[:4])
    ioaf_adapters.reset()
    """
    assert len(ioaf_run(tmp_path, "script.py", script=script)[1]["evaluations"]) == 1
