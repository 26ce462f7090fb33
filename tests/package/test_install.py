"""The package as users get it: installed outside the checkout, over this environment's torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from drivers import LIBRARIES

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.costly
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
@pytest.mark.download
def test_the_demo_runs_after_a_plain_install(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, clone, ignore=junk)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step)
        requirement = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    weights = Path("ioaf_adapters", "zoo", "weights")
    assert sorted(os.listdir(site / weights)) == sorted(os.listdir(ROOT / weights))
    # The wheel's demo gets all five libraries; the other shows that any may be absent.
    present = LIBRARIES if source == "wheel" else ["cleverhans"]
    absent = {"foolbox", "art", "torchattacks", "pyautoattack"} if source == "git" else ()
    (site / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    where = "import ioaf_adapters, ioaf_patches; print(ioaf_adapters, ioaf_patches)"
    assert run(sys.executable, "-c", where, **outside).count(str(site)) == 2
    output = run(site / "bin" / "ioaf", "demo", "-o", "demo.json", **outside)

    assert all(library in output for library in present) and len(output.splitlines()) <= 24
    assert re.search(r"FGSM +8\d.\d% +at least [12]\d\S* +unreliable", output)
    assert re.search(r"adversarial .* PGD-20 .* no known failure", output)
    assert re.search(r"\ndistilled .* 9\d.\d% +at least [345]\d\S* +unreliable", output)
    assert re.search(r"Rescaled\(distilled\) .* [345]\d.\d% ", output) and "large-logits" in output
    command = sys.executable, "-m", "ioaf_adapters", "report", "demo.json", "--details"
    assert run(*command, **outside).count("\n  verdict ") == 5
