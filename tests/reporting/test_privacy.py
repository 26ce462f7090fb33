"""What is saved unasked holds no secret and no input data."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchattacks
from running import IOAF, call, ioaf_run
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import describe_error
from ioaf_adapters.reporting.privacy import public_command, public_text

FORMATS = Path(__file__).parents[1] / "formats"
PNG = "iVBOR"  # Every PNG file begins so in base64.
HINT = "ioaf run --pictures"


@pytest.fixture
def task():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)).eval()
    x = torch.rand(8, 1, 8, 8)
    return model, x, model(x).argmax(1)


def everything_saved(report, folder):
    report.save(folder / "report.json")
    views = [report.to_html(), report.to_markdown(), report.to_latex(), report.to_csv()]
    return "\n".join([(folder / "report.json").read_text(), str(report), *views])


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--token=abc --token abc", "--token=*** --token ***"),
        ("--data /home/ann/faces --fast --name=ann", "--data *** --fast --name=***"),
        ("--eps 8/255 --lr=1e-3 --low -1.5 -n 100 7", "--eps 8/255 --lr=1e-3 --low -1.5 -n 100 7"),
        ("--eps 0.03137254901960784 --l2norm 2", "--eps 0.03137254901960784 --l2norm 2"),
        ("-pSECRET -p=SECRET -p SECRET", "-p*** -p=*** -p ***"),
        ("-p 2 -p 4711 -p4711 -n100", "-p 2 -p *** -p*** -n100"),
        ("db.user=ann +attack.eps=0.1 db.pin=4711", "db.user=*** +attack.eps=0.1 db.pin=***"),
        ("postgres://ann:pw@db/x?a=1 aGVsbG8= aGVsbA==", "*** *** ***"),
        ("--password -abc --password --abc --steps 5", "--password *** --password *** --steps 5"),
        ("--id --x9Kq2LmZ7 -- --plain", "--id *** -- ***"),
        ("--pin 4711 0815 --apiKey=12 --seed 3", "--pin *** *** --apiKey=*** --seed 3"),
        ("--use-auth --pin 4711", "--use-auth *** ***"),
        ("--opts DB.PASSWORD 4711", "--opts *** ***"),
        ("--account 4111111111111111", "--account ***"),
        ("--pin-memory --max-tokens 50", "--pin-memory --max-tokens 50"),
        ("-c print('abc')", "-c ***"),
    ],
)
def test_a_command_keeps_the_scripts_name_the_flags_names_and_plain_numbers(given, stored):
    command = public_command(["/home/ann/eval.py", *given.split()])
    assert command == ["eval.py", *stored.split()]
    assert public_command(command) == command


@pytest.mark.parametrize(
    ("message", "quoted"),
    [
        (f"bad input {torch.full((2, 2), 0.731)}", "bad input tensor(***)"),
        (f"bad input {np.full(3, 0.731)!r}", "bad input array(***)"),
        (f"bad input {np.full((2, 2), 731)}", "bad input [***]"),
        (f"bad input {np.full(3, 0.731)} here", "bad input [***] here"),
        (f"bad ids {[731] * 9} here", "bad ids [***] here"),
        ("cannot read 'Ann has a cough'", "cannot read '***'"),
        ("cannot read b'Ann'", "cannot read '***'"),
        ("401 for https://ann:pw@host/x?k=1", "401 for https://***"),
        ("denied to ann@example.org", "denied to ***"),
        ("no file '/home/ann/faces/x.pt'", "no file 'x.pt'"),
        (r"no file C:\Users\ann\x.pt", "no file x.pt"),
        ("rejected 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", "rejected hf_***"),
        ("rejected sk-4f9a8b7c6d", "rejected sk-***"),
        ("login with password=swordfish failed", "login with password=*** failed"),
        ("sent Authorization: Bearer swordfish", "sent Authorization: Bearer ***"),
        ("wrong PIN 4711", "wrong PIN ***"),
        ("neither tulip nor daisy works", "neither *** nor *** works"),
    ],
)
def test_a_quoted_error_hides_data_and_secrets(message, quoted, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["eval.py", "--login", "tulip", Path("x")])
    monkeypatch.setenv("SERVICE_TOKEN", "daisy")
    assert describe_error(ValueError(message)) == f"ValueError: {quoted}"
    assert public_text(quoted) == quoted


@pytest.mark.parametrize(
    "message",
    [
        "mat1 and mat2 shapes cannot be multiplied (8x64 and 32x3)",
        "Expected 3D (unbatched) or 4D (batched) input to conv2d, but got input of size: [8, 64]",
        "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.",
        "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 7.79 GiB total capacity)",
        "\"addmm_impl_cpu_\" not implemented for 'Half'",
        "'NoneType' object has no attribute 'grad'",
        "shape torch.Size([8, 1, 8, 8]) and float32 on cuda:0, eps=8/255 in (0.0, 1.0), tol 1e-05",
        "the derivative for 'aten::floor_divide' is not implemented in AddBackward0",
    ],
)
def test_an_ordinary_error_is_quoted_whole(message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["eval.py"])
    assert describe_error(RuntimeError(message)) == f"RuntimeError: {message}"


def test_an_error_that_prints_the_inputs_is_saved_without_them(task, tmp_path):
    class Failing(torchattacks.FGSM):
        def forward(self, images, labels):
            raise ValueError(f"cannot attack {images}")

    model, x, y = task
    with ioaf.audit() as run, pytest.raises(ValueError, match=r"0\.7310"):
        Failing(model)(torch.full_like(x, 0.731), y)
    saved = everything_saved(run.report, tmp_path)
    assert "ValueError: cannot attack" in saved
    assert "0.731" not in saved


def test_a_library_attacks_settings_keep_only_numbers_and_keywords(task, tmp_path):
    class Remote(torchattacks.FGSM):
        def __init__(self, model, server, api_key, pin, log, loss, start):
            super().__init__(model)
            vars(self).update(server=server, api_key=api_key, pin=pin, log=log, loss=loss)
            self.start = start

    model, x, y = task
    attack = Remote(model, "https://swordfish@host", "swordfish", 4711, "/swordfish/a", "dlr", x)
    with ioaf.audit(strict=True) as run:
        attack(x, y)
    settings = run.report.evaluations[0].settings
    assert settings["loss"] == "dlr"
    assert settings["eps"] == attack.eps
    assert settings["pin"] == "***"
    assert "start" not in settings
    assert "swordfish" not in everything_saved(run.report, tmp_path)


def test_hidden_settings_of_a_handwritten_attack_still_tell_runs_apart(task, tmp_path):
    @ioaf.watch(eps=0.1, norm="Linf")
    def attack(model, x, y, target_patient, loss, notes):
        points = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(points), y), points)
        return (x + 0.1 * gradient.sign()).clamp(0, 1)

    reports = []
    for patient in ("Miranda", "Ferdinand"):
        with ioaf.audit(strict=True) as run:
            attack(*task, patient, "ce", {"scans/Miranda.png": 1})
        reports.append(run.report)
    whole = ioaf.Report.combine(reports)
    assert [evaluation.settings["loss"] for evaluation in whole.evaluations] == ["ce", "ce"]
    saved = everything_saved(whole, tmp_path)
    assert "Miranda" not in saved
    assert "Ferdinand" not in saved
    assert ioaf.Report.load(tmp_path / "report.json") == whole


def test_an_older_files_command_opens_whole_and_reaches_no_page(tmp_path):
    document = json.loads((FORMATS / "report-1.json").read_text())
    document["command"] = ["/home/ann/eval.py", "--token", "swordfish", "--steps", "5"]
    older = tmp_path / "older.json"
    older.write_text(json.dumps(document))
    report = ioaf.Report.load(older)
    assert report.to_dict()["command"] == document["command"]
    page = report.to_html()
    assert "eval.py --token *** --steps 5" in page
    assert "swordfish" not in page
    assert "/home/ann" not in page


def test_an_error_that_quotes_a_flag_with_its_value_attached_loses_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["eval.py", "-pswordfish"])
    assert describe_error(OSError("no login with -pswordfish")) == "OSError: no login with ***"


def test_a_long_flag_with_one_dash_keeps_its_name_before_a_number():
    command = ["eval.py", "-eps", "8/255", "-lr=0.1", "-pswordfish", "5", "-uann"]
    assert public_command(command) == ["eval.py", "-eps", "8/255", "-lr=0.1", "-p***", "5", "-u***"]


SCRIPT = """
import os, shutil, subprocess, sys
import torch, torchattacks

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3)).eval()
x = torch.rand(8, 1, 8, 8)
torchattacks.PGD(model, eps=0.1, steps=2)(x, model(x).argmax(1))
if "--child" not in sys.argv:
    print(sys.argv[1:], "swordfish" in os.environ["IOAF_RUN"])
    subprocess.run([sys.executable, __file__, "--child", "--password=swordfish"], check=True)
    shutil.copytree(".", "../meanwhile")
"""


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--pictures"]], ids=["by default", "with pictures"])
def test_a_run_its_journal_and_its_childs_part_hold_only_what_was_asked_for(flags, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    for name in ("report.json", "found.npz"):
        (folder / name).touch(0o600)
    arguments = [*flags, "--examples", "found.npz", folder / "script.py", "--token", "swordfish"]
    done, report = ioaf_run(folder, *arguments, script=SCRIPT)
    assert done.stdout == "['--token', 'swordfish'] False\n", done.stderr
    assert report["command"] == ["script.py", "--token", "***"]
    pictured = [bool(evaluation["pictures"]) for evaluation in report["evaluations"]]
    assert pictured == [bool(flags)] * 2
    left = {path.name for path in folder.iterdir()}
    assert left == {"script.py", "report.json", "found.npz"}
    written = [path for path in tmp_path.glob("*/*") if path.suffix != ".py"]
    assert any(path.name.startswith("examples-of-report.") for path in written)
    for path in written:
        content = path.read_bytes()
        assert b"swordfish" not in content
        assert bytes(tmp_path) not in content
        assert flags or PNG.encode() not in content
        assert path.stat().st_mode & 0o777 == 0o600, path.name
    call(folder, *IOAF, "report", "report.json", "--html", "page.html")
    page = (folder / "page.html").read_text()
    assert (PNG in page) == bool(flags)
    assert page.count(HINT) == (not flags)


def audited(model, x, y, **options):
    with ioaf.audit(**options) as run:
        torchattacks.PGD(model, eps=0.1, steps=2)(x, y)
    return run.report


def patched(model, x, y, **options):
    ioaf.reset()
    ioaf.patch_all(**options)
    torchattacks.PGD(model, eps=0.1, steps=2)(x, y)
    return ioaf.report()


def repaired(model, x, y, **options):
    return ioaf.repair(model, x, y, eps=0.1, budget=0, progress=False, **options).report


def checked(model, x, y, **options):
    return ioaf.check_examples(model, x, y, x, eps=0.1, progress=False, **options).report


@pytest.mark.parametrize("make", [audited, patched, repaired, checked])
def test_pictures_are_kept_only_on_request(make, task, tmp_path):
    plain = make(*task)
    assert PNG not in everything_saved(plain, tmp_path) + plain._repr_html_()
    assert plain.to_html().count(HINT) == 1
    pictured = make(*task, pictures=True)
    assert len(pictured.to_dict()["evaluations"][0]["pictures"]) == 4
    assert PNG in pictured.to_html()
    assert HINT not in pictured.to_html()
    with pytest.raises(TypeError, match="pictures must be True or False"):
        make(*task, pictures="no")


@pytest.mark.parametrize("make", [repaired, checked])
def test_an_analysis_brings_pictures_only_into_an_audit_that_asks_for_them(make, task):
    with ioaf.audit() as plain:
        make(*task, pictures=True)
    with ioaf.audit(pictures=True) as pictured:
        make(*task)
    assert not plain.report.evaluations[0].pictures
    assert len(pictured.report.evaluations[0].pictures) == 4


def test_a_resumed_repair_drops_stored_pictures_that_it_was_not_asked_for(task, tmp_path):
    assert repaired(*task, storage=tmp_path / "state", pictures=True).evaluations[0].pictures
    assert not repaired(*task, storage=tmp_path / "state").evaluations[0].pictures


def test_older_files_keep_their_pictures(tmp_path):
    older = ioaf.Report.load(FORMATS / "report-1.json")
    pictures = [evaluation.pictures for evaluation in older.evaluations]
    assert any(pictures)
    ioaf.Report.combine([older]).save(tmp_path / "again.json")
    again = ioaf.Report.load(tmp_path / "again.json")
    assert [evaluation.pictures for evaluation in again.evaluations] == pictures
    assert main(["report", str(tmp_path / "again.json"), "--html", str(tmp_path / "page")]) == 0
    assert PNG in (tmp_path / "page").read_text()


def test_combined_parts_keep_the_pictures_of_a_later_part(task):
    model, x, y = task
    plain = audited(model, x[:4], y[:4])
    pictured = audited(model, x[4:], y[4:], pictures=True)
    (whole,) = ioaf.Report.combine([plain, pictured]).evaluations
    expected = pictured.evaluations[0].pictures
    assert expected
    assert whole.pictures == [replace(picture, sample=picture.sample + 4) for picture in expected]


def test_a_saved_attack_holds_no_box_that_is_made_of_the_inputs(tmp_path):
    model = nn.Linear(6, 3)
    x = torch.rand(6, 6)
    y = model(x).argmax(1)
    options = {"budget": {"trials": 1, "length": 1, "seconds": 0.005}, "progress": False}
    attack = ioaf.search(model, x, y, eps=0.02, bounds=(x, 1), steer=False, **options).attack
    attack.save(tmp_path / "attack.json")
    assert str(float(x[0, 0])) not in (tmp_path / "attack.json").read_text()
    points = AdaptiveAttack.load(tmp_path / "attack.json")(model, x, y, bounds=(x, 1))
    assert (points >= x).all()


@pytest.mark.costly
def test_the_pytest_plugin_saves_no_secret_parameter_and_no_picture(pytester):
    pytester.makepyfile(
        test_theirs="""
        import pytest, torch, torchattacks

        @pytest.mark.parametrize("server", ["https://ann:swordfish@host", "local-0.1"])
        def test_it(server):
            model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3)).eval()
            x = torch.rand(8, 1, 8, 8)
            torchattacks.FGSM(model)(x, model(x).argmax(1))
        """
    )
    pytester.runpytest_subprocess("--ioaf-report=seen.json").assert_outcomes(passed=2)
    saved = (pytester.path / "seen.json").read_text()
    assert "test_it[local-0.1]" in saved
    assert "test_it[***" in saved
    assert "swordfish" not in saved
    assert PNG not in saved
