"""The one line, in a fresh interpreter, and its options."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from drivers import INTEGRATIONS

import ioaf_adapters as ioaf

IMPORTS = {
    "foolbox": "import foolbox",
    "art": "from art.attacks.evasion import ProjectedGradientDescent",
    "torchattacks": "from torchattacks import PGD",
    "cleverhans": "import cleverhans.torch.attacks.projected_gradient_descent",
    "autoattack": "from pyautoattack import AutoAttack",
    "secmlt": "from secmlt.adv.evasion.pgd import PGD",
}
PATCH = "import ioaf_adapters; ioaf_adapters.patch_all()"
DATA = "from ioaf_adapters import zoo; model = zoo.load('standard'); x, y = zoo.mnist()"


def python(*lines, folder=None):
    preamble = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    command = [sys.executable, "-c", "\n".join([preamble, *lines])]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.costly
@pytest.mark.parametrize("order", [1, -1], ids=["patch first", "import first"])
@pytest.mark.slow
def test_the_order_of_imports_does_not_matter(order, tmp_path):
    done = python(
        *[PATCH, "\n".join(IMPORTS.values())][::order],
        DATA,
        "import drivers",
        "for library in drivers.INTEGRATIONS: drivers.pgd(library, model, x[:4], y[:4], steps=3)",
        folder=tmp_path,
    )
    assert done.stdout == "" and not list(tmp_path.iterdir())
    tables = done.stderr.partition("Best known counts")[0]
    headings = {"autoattack": "AutoAttack", "secmlt": "PGDNative-3"}
    assert all(tables.split().count(headings.get(it, it)) == 1 for it in INTEGRATIONS)
    assert tables.count("%") == len(INTEGRATIONS) + 2  # with the clean and the lowest accuracy


def test_cleverhans_is_reached_through_names_bound_before_patching(models, digits):
    import functools

    from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method

    bound = functools.partial(fast_gradient_method, eps=0.1, norm=2)
    with ioaf.audit(strict=True) as run:
        bound(models("standard"), digits(4)[0])
    assert [each.attack for each in run.report.evaluations] == ["fast_gradient_method"]


def test_patching_imports_no_library_and_no_torch():
    done = python(
        PATCH,
        "import json; print(json.dumps([ioaf_adapters.status(), list(sys.modules)]))",
    )
    statuses, modules = json.loads(done.stdout)
    assert statuses == dict.fromkeys(INTEGRATIONS, "pending")
    assert not {"torch", "numpy", "pyautoattack", *INTEGRATIONS} & set(modules)
    assert "no attack was seen" in done.stderr and "`ioaf run SCRIPT`" in done.stderr


@pytest.mark.slow
def test_a_library_that_cannot_be_patched_still_imports(tmp_path):
    (tmp_path / "foolbox.py").write_text("answer = 42")
    done = python(
        "sys.modules['art'] = None",
        PATCH,
        "import foolbox; status = ioaf_adapters.status()",
        "print(foolbox.answer, status['foolbox'], status['art'])",
        folder=tmp_path,
    )
    assert done.stdout == "42 failed absent\n" and "runs unchecked" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixx": True}, "unknown option 'fixx': choose from name, fix, probes"),
        ({"fix": "no"}, "fix must be True or False"),
        ({"target": "model.pt"}, "target must be the defended model"),
        ({"reject": 1.5}, "reject must be a class index"),
        ({"thresholds": {"tau": 1}}, "unknown threshold 'tau': choose from"),
        ({"thresholds": {"probe_samples": 0}}, "probe_samples must be 1 or more"),
    ],
)
def test_a_wrong_option_is_named_and_patches_nothing(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ioaf.patch_all(**options)
    assert set(ioaf.status().values()) == {"pending"}


def test_a_wrong_library_is_named():
    with pytest.raises(ValueError, match="unknown library 'fools': choose from foolbox, art"):
        ioaf.patch("fools")


@pytest.mark.costly
@pytest.mark.slow
def test_autoattack_is_patched_under_its_upstream_name_too(tmp_path):
    import pyautoattack

    (tmp_path / "autoattack").mkdir()
    for source in Path(pyautoattack.__file__).parent.glob("*.py"):
        renamed = source.read_text().replace("pyautoattack", "autoattack")
        (tmp_path / "autoattack" / source.name).write_text(renamed)
    done = python(
        PATCH,
        DATA,
        "import autoattack, drivers",
        "attack = drivers.ensemble(model, x, ['apgd-ce'], package=autoattack)",
        "adversarials, _ = attack.run_standard_evaluation(x[:8], y[:8])",
        "print(int((adversarials != x[:8]).flatten(1).any(1).sum()))",
        folder=tmp_path,
    )
    assert done.stdout == "8\n" and "AutoAttack at" in done.stderr
