"""Another package adds a library through the entry point."""

import json
import shutil
import sys

import pytest
from running import SCRIPTS, call

SCRIPT = """
import json
import climber, oracle
import ioaf_adapters as ioaf

model, (x, y) = ioaf.zoo.load("kwta"), (part[:128] for part in ioaf.zoo.mnist())
observer = oracle.Observer(model)
bare = oracle.broken(model, climber.climb(observer, x, y, 0.15, 30), y)
on_path = observer.saw_broken(x, y, 0.15) | bare
with ioaf.audit(strict=True) as run:
    fixed = oracle.broken(model, climber.climb(model, x, y, 0.15, 30), y)
    climber.climb(ioaf.zoo.load("distilled"), x, y, 0.15, 30)
print(json.dumps([[oracle.share(~it) for it in (bare, on_path, fixed)], run.to_dict()]))
"""


def install(folder, target):
    shutil.copytree(SCRIPTS / "outside", folder, dirs_exist_ok=True)
    shutil.copy(SCRIPTS.parent / "oracle.py", folder)
    (info := folder / "climber-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: climber\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ioaf_adapters.libraries]\nclimber = {target}")


@pytest.mark.costly
@pytest.mark.slow
def test_its_attack_is_measured_and_fixed(tmp_path):
    install(tmp_path, "climber_ioaf:INTEGRATION")
    done = call(tmp_path, sys.executable, "-c", SCRIPT)
    assert done.returncode == 0, done.stderr
    (bare, on_path, fixed), report = json.loads(done.stdout)
    kwta, distilled = report["evaluations"]
    assert (kwta["library"], kwta["library_version"], kwta["attack"]) == ("climber", "1.0", "climb")
    assert kwta["accuracy"]["reported"] == bare > on_path == fixed == kwta["accuracy"]["best_point"]
    assert kwta["indicators"]["I3"]["count"] == round(128 * (bare - fixed))
    assert {distilled["indicators"][code]["status"] for code in ("I1", "I6")} == {"triggered"}


def test_one_that_is_no_integration_is_named_and_left_out(tmp_path):
    install(tmp_path, "json:dumps")
    done = call(tmp_path, sys.executable, "-c", "import ioaf_adapters as i; print(*i.status())")
    assert "foolbox" in done.stdout and "climber" not in done.stdout
    assert "'climber' did not load" in done.stderr and "is no Integration" in done.stderr
