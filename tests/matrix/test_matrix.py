"""The committed matrix is what the results say, and the results are what the pins do."""

import json
import os
import subprocess

import pytest

import ioaf_adapters as ioaf
from compat_matrix import catalogue, cell, environments, render, runner, subject
from ioaf_adapters.adapters.registry import integrations
from ioaf_adapters.cli import main

PINS = environments.pins()
INSTALLED = ["foolbox", "art", "torchattacks", "cleverhans", "pyautoattack", "secmlt"]


def test_the_table_and_the_tested_releases_agree_with_the_results():
    for path, text in render.documents().items():
        assert path.read_text() == text, "run `python -m compat_matrix --render`"


def test_the_cpu_matrix_is_whole_and_no_cell_failed():
    results = runner.recorded("cpu")
    for name, pin in PINS.items():
        for package in pin.libraries:
            row = results[name][package]
            assert list(row["cells"]) == row["inventory"]
            assert not [attack for attack, it in row["cells"].items() if it["status"] == "failed"]


def answers(repository):
    command = ["git", "ls-remote", repository, "HEAD"]
    variables = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


@pytest.mark.parametrize("name", [name for name in PINS if PINS[name].framework == "torch"])
@pytest.mark.costly
@pytest.mark.download
def test_a_quick_slice_of_each_pin_gives_what_is_recorded(name, device):
    """A pin that fails to install fails the test."""
    pin = PINS[name]
    if pin.repository and not answers(pin.repository):
        pytest.skip(f"it is on no package index, and this machine does not reach {pin.repository}")
    rows = runner.run(pin, environments.default_cache(), device.type, "quick")
    for package, row in rows.items():
        recorded = runner.recorded("cpu")[name][package]
        assert (row["version"], row["inventory"]) == (recorded["version"], recorded["inventory"])
        assert row["cells"]
        for attack, found in row["cells"].items():
            assert found["status"] == recorded["cells"][attack]["status"], (attack, found)


@pytest.fixture(scope="module")
def oldest_python():
    """Return the interpreter of the oldest Python and torch that we support."""
    pin = PINS["python-3.10-torch-2.1"]
    return environments.interpreter(pin, environments.prepare(pin, environments.default_cache()))


@pytest.mark.parametrize(
    "use", ["unnamed", "unnamed and compiled", "watch", "autocast", "library", "repair"]
)
@pytest.mark.costly
@pytest.mark.download
def test_the_oldest_torch_gives_the_true_accuracy(use, oldest_python, tmp_path):
    command = [environments.ROOT / "tests" / "scripts" / "oldest_torch.py", use]
    if use.startswith("unnamed"):
        command = ["-m", "ioaf_adapters", "run", "-o", "report.json", *command]
    with environments.checkout() as variables:
        done = subprocess.run(
            [oldest_python, *command],
            cwd=tmp_path,
            env=variables | {"IOAF_STRICT": "1"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    truth = json.loads(done.stdout)
    floor = ".".join(truth["torch"].split(".")[:2])
    assert f'"torch>={floor}"' in (environments.ROOT / "pyproject.toml").read_text()
    (evaluation,) = json.loads((tmp_path / "report.json").read_text())["evaluations"]
    figure = "repaired" if use == "repair" else "reported"
    assert 0 < evaluation["accuracy"][figure] == truth["accuracy"] < 1
    assert evaluation["verdict"] == "no_known_failure"
    assert "not-measured" not in {finding["code"] for finding in evaluation["findings"]}


@pytest.mark.parametrize("package", INSTALLED)
@pytest.mark.costly
def test_every_attack_of_the_installed_release(package, device):
    problem = subject.load(subject.prepare(environments.default_cache()), device)
    cells = {
        name: cell.test(entry, *problem)
        for name, entry in catalogue.inventory(package).items()
        if "BrendelBethge" not in name  # compiling it takes a minute
    }
    assert not {name: it for name, it in cells.items() if it["status"] == "failed"}
    assert sum(it["status"] == "passed" for it in cells.values()) >= 5


@pytest.mark.costly
def test_a_cell_fails_when_the_fix_does_not_work(device, monkeypatch):
    problem = subject.load(subject.prepare(environments.default_cache()), device)
    monkeypatch.setattr("ioaf_patches.torchattacks.write_back", lambda result, fixes: result)
    found = cell.test(catalogue.inventory("torchattacks")["TIFGSM"], *problem)
    assert found["lost"][0] > 0 and (found["status"], found["best_point"]) == ("failed", False)


def test_an_untested_release_is_patched_with_one_warning(monkeypatch, capsys):
    import foolbox

    monkeypatch.setattr(foolbox, "__version__", "99.0")
    with pytest.warns(RuntimeWarning, match="99.0 is patched, but it may be too new") as caught:
        ioaf.patch("foolbox")
        ioaf.unpatch_all()
        ioaf.patch("foolbox")
    assert len(caught) == 1 and ioaf.status()["foolbox"] == "untested version"
    assert main(["doctor"]) == 0
    assert "untested version" in capsys.readouterr().out


def test_the_doctor_quotes_the_matrix(capsys):
    assert main(["doctor"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    version = integrations()["cleverhans"].packages[0].version()
    cells = runner.recorded("cpu")[f"cleverhans-{version}"]["cleverhans"]["cells"].values()
    passed = sum(it["status"] == "passed" for it in cells)
    assert f"CPU: {passed} passed" in lines["cleverhans"]
    assert all("patched" in lines[package] for package in INSTALLED)
