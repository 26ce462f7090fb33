"""The GPU run, rehearsed on the CPU, and what is done with its record."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile

import pytest

from compat_matrix import environments, render, runner
from compat_matrix.environments import ROOT
from compat_matrix.gpu import manual, parts, record, wheels
from compat_matrix.gpu.__main__ import main
from compat_matrix.gpu.processes import Ended, Launcher

SUITE = """
import sys
import pytest

def test_passes(digits): assert len(digits(2)[0]) == 2
def test_caches_bytecode(device): assert sys.pycache_prefix and not sys.dont_write_bytecode
def test_fails(device): assert device.type == "cuda"
def test_lacks_a_library(device): import foolbox
def test_needs_a_gpu(gpu): assert gpu.type == "cuda"
def test_takes_no_device(): raise AssertionError
@pytest.mark.download
def test_needs_the_network(device): raise AssertionError
"""


def statuses(entries):
    return {name.rpartition("::")[2]: entry["status"] for name, entry in entries.items()}


@pytest.mark.slow
@pytest.mark.costly
def test_a_rehearsal_says_how_each_part_went_and_records_nothing(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=junk)
    (checkout / "tests" / "test_few.py").write_text(SUITE)
    site.mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['foolbox'] = None")
    narrowed = "--libraries foolbox cleverhans --benchmarks call --tests tests/test_few.py"
    command = f"-m compat_matrix.gpu --device cpu --jobs 1 --commit abc {narrowed}".split()
    cache = str(environments.default_cache())
    variables = os.environ | {"PYTHONPATH": str(site), "IOAF_MATRIX_CACHE": cache}
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    done = subprocess.run(
        [sys.executable, *command], cwd=checkout, env=variables, capture_output=True, text=True
    )

    assert done.returncode == 1 and "not run: foolbox" in done.stdout, done.stdout + done.stderr
    run = json.loads((checkout / "build" / "gpu" / "run.json").read_text())
    assert (run["device"], run["commit"], run["narrowed"]) == ("cpu", "abc", narrowed)
    assert statuses(run["matrix"]) == {"foolbox": "not run", "cleverhans": "passed"}
    cells = run["matrix"]["cleverhans"]["row"]["cells"]
    assert statuses(cells) == {"projected_gradient_descent": "passed", "spsa": "passed"}
    assert statuses(run["speed"]) == {"call": "passed"}
    assert [list(row["values"]) for row in run["speed"]["call"]["rows"]] == [["cleverhans"]] * 2
    assert statuses(run["tests"]) == {
        "test_passes": "passed",
        "test_caches_bytecode": "passed",
        "test_fails": "failed",
        "test_lacks_a_library": "not run",
        "test_needs_a_gpu": "skipped",
    }
    assert "assert 'cpu' == 'cuda'" in (checkout / "build" / "gpu" / "log.txt").read_text()
    for path in [*render.documents(), *(checkout / "compat_matrix" / "results").iterdir()]:
        name = path.relative_to(checkout if path.is_relative_to(checkout) else ROOT)
        assert (checkout / name).read_text() == (ROOT / name).read_text()


def write_wheel(folder, name):
    folder.mkdir(exist_ok=True)
    information = f"{name}-1.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(
            f"{information}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1"
        )
        wheel.writestr(f"{information}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{information}/RECORD", "")


@pytest.mark.costly
@pytest.mark.slow
def test_a_rehearsal_without_art_runs_its_tests_with_the_wheels(tmp_path):
    checkout = tmp_path / "checkout"
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=junk)
    (checkout / "tests" / "test_few.py").write_text("def test_carried(device): import carried")
    write_wheel(tmp_path / "wheels", "carried")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['art'] = None")
    narrowed = "--libraries art --benchmarks call --tests tests/test_few.py"
    command = f"-m compat_matrix.gpu --device cpu --jobs 1 --wheels ../wheels {narrowed}".split()
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *command], cwd=checkout, env=variables, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    run = json.loads((checkout / "build" / "gpu" / "run.json").read_text())
    assert statuses(run["matrix"]) == {"art": "not run"}
    assert statuses(run["tests"]) == {"test_carried": "passed"}


def test_wheels_are_gathered_once(tmp_path, monkeypatch, capsys):
    write_wheel(tmp_path / "index", "carried")
    (tmp_path / "wheels.txt").write_text("carried")
    monkeypatch.setattr(wheels, "LIST", tmp_path / "wheels.txt")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    command = ["--gather", str(tmp_path / "wheels"), "--python", "3.12"]
    assert main(command) == 0
    assert os.listdir(tmp_path / "wheels") == ["carried-1-py3-none-any.whl"]
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "has wheels already" in capsys.readouterr().err


def test_it_refuses_a_folder_without_wheels(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--wheels", str(tmp_path), "--output", str(tmp_path)])
    assert "has no wheels" in capsys.readouterr().err


def test_the_wheels_have_each_library_at_a_release_of_the_matrix():
    listed = set(wheels.LIST.read_text().splitlines())
    pins = [pin for pin in environments.pins().values() if len(pin.libraries) == 1]
    covered = {pin.libraries[0] for pin in pins if pin.install[0] in listed}
    assert covered == set(parts.PACKAGES.values())


def test_it_refuses_without_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        main(["--output", str(tmp_path)])
    assert "sees no GPU" in capsys.readouterr().err and not (tmp_path / "run.json").exists()


def test_a_process_is_stopped_at_the_deadline_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    endless = "import os, signal; held = open('pipe', 'w'); os.fork(); signal.pause()"
    launcher = Launcher(os.environ, tmp_path, tmp_path / "log.txt")
    (ended,) = launcher.run([["-c", endless]], time.monotonic() + 1)
    os.set_blocking(pipe, True)
    with open(pipe) as held:
        assert held.read() == ""  # it ends only once neither process holds the pipe
    assert ended.outcome() == {"status": "cut short"}


@pytest.mark.parametrize(
    ("ended", "status"),
    [
        (Ended(None, ""), "cut short"),
        (Ended(-11, ""), "failed"),
        (Ended(3, "INTERNALERROR"), "failed"),
        (Ended(4, "ModuleNotFoundError: No module named 'ioaf_patches'"), "failed"),
    ],
)
def test_a_suite_that_does_not_finish_keeps_its_outcomes_and_is_not_sound(ended, status):
    lines = [["a", {"status": "cut short"}], ["a", {"status": "passed"}]]
    entries = parts.outcomes(lines, ended)
    assert statuses(entries) == {"a": "passed", "pytest": status}
    assert not record.is_sound({"matrix": {}, "speed": {}, "tests": entries})


SCRIPT = """
import json, sys
(path,) = (word.removeprefix("--json=") for word in sys.argv if word.startswith("--json="))
for case in (word for word in sys.argv if word in ("photos", "counts", "repair")):
    with open(path, "a") as file:
        print(json.dumps({"name": case}), file=file)
        if case == "counts":
            sys.exit("it broke")
        print(json.dumps({"finished": case, "seconds": 1}), file=file)
"""


def test_benchmarks_share_a_process_and_go_on_after_a_failure(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "passes.py").write_text(SCRIPT)
    monkeypatch.setattr(parts, "ROOT", tmp_path)
    launcher = Launcher(os.environ, tmp_path, tmp_path / "log.txt")
    plan = parts.Plan(launcher, "cpu", {"art": True}, ["photos", "counts", "repair"], [], 1)
    too_late = parts.speed(plan, time.monotonic())
    assert statuses(too_late) == dict.fromkeys(plan.benchmarks, "cut short")
    outcomes = parts.speed(plan, time.monotonic() + 60)
    assert statuses(outcomes) == {"photos": "passed", "counts": "failed", "repair": "passed"}
    assert all(outcome["rows"] == [{"name": case}] for case, outcome in outcomes.items())
    assert launcher.log.read_text().count("$ python") == 2


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """A run on an imaginary GPU, and a folder of results to keep it in."""
    shutil.copy(runner.RESULTS / "cpu.json", tmp_path)
    monkeypatch.setattr(runner, "RESULTS", tmp_path)
    row = runner.recorded("cpu")["cleverhans-4.0.0"]["cleverhans"]
    row["cells"] = {"spsa": row["cells"]["spsa"]}
    accelerator = "tests/patching/test_accelerator.py::test_"
    return {
        "device": "cuda",
        "date": "2000-01-01",
        "commit": None,
        "narrowed": "",
        "machine": {"hardware": "Imaginary", "gpus": 1, "python": "3", "torch": "2", "cuda": "1"},
        "matrix": {
            "cleverhans": {"status": "cut short", "row": row},
            "foolbox": {"status": "passed", "row": row | {"version": "99"}},
            "art": {"status": "not run"},
        },
        "speed": {
            "cnn": {"status": "passed", "rows": [{"name": "A", "target": 1, "values": {"art": 3}}]}
        },
        "tests": {
            accelerator + "tf32": {"status": "failed"},
            accelerator + "data_parallel": {"status": "skipped"},
        },
    }


def test_a_recorded_slice_is_shown_as_a_slice(made_up):
    record.keep(made_up)
    documents = {path.name: text for path, text in render.documents().items()}
    assert list(runner.recorded("cuda")) == ["cleverhans-4.0.0"]
    counts = json.loads(documents["tested.json"])["cleverhans"]["4.0.0"]["cuda"]
    assert (counts["passed"], counts["not run"]) == (1, 7)
    assert "| 1 passed, 7 not run |" in documents["README.md"]
    page = documents["hardware.md"]
    assert "1 x Imaginary" in page and "Nothing has run" not in page
    assert "| `cnn` | A | art 3 | at most 1: **missed** |" in page
    for feature, outcome in {"TF32": "1 failed", "GPUs": "1 skipped", "MPS": "not run"}.items():
        assert re.search(rf"{feature} \|.*\| {outcome} \|", page)


def test_a_slice_does_not_replace_a_full_run(made_up):
    whole = runner.recorded("cpu")["cleverhans-4.0.0"]
    runner.record("cuda", "cleverhans-4.0.0", whole)
    record.keep(made_up)
    assert runner.recorded("cuda") == {"cleverhans-4.0.0": whole} and record.kept() == made_up


@pytest.mark.parametrize("kind", ["a rehearsal", "another file"])
def test_only_a_run_on_a_gpu_is_recorded(kind, made_up, tmp_path):
    given = made_up | {"device": "cpu"} if kind == "a rehearsal" else {"device": "cuda"}
    (tmp_path / "run.json").write_text(json.dumps(given))
    with pytest.raises(SystemExit, match="2"):
        main(["--record", str(tmp_path / "run.json")])
    assert record.kept() is None and not runner.recorded("cuda")


def test_each_feature_in_the_manual_names_tests_that_exist():
    for _, _, start in manual.FEATURES:
        file, _, name = (start or "").partition("::")
        assert not name or f"def {name}" in (ROOT / file).read_text()
