"""A replaced file keeps its permissions, and a killed save leaves no copy."""

import errno
import os
import signal
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from running import call
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.adaptive import AdaptiveAttack
from ioaf_adapters.cli import main
from ioaf_adapters.reporting import files
from ioaf_adapters.runner.conclusion import Conclusion
from ioaf_adapters.runner.plan import Plan

FORMATS = Path(__file__).parents[1] / "formats"
REPORT = FORMATS / "report-1.json"
ACCESS_LIST = "system.posix_acl_access"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it tests Linux's permissions")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def _either_draft(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE")


def mode_of(file):
    return os.stat(file).st_mode & 0o777


def analysed(analysis, **options):
    model = nn.Linear(6, 3)
    x = torch.rand(6, 6)
    return analysis(model, x, model(x).argmax(1), eps=0.02, progress=False, **options)


def run_ends(path):
    Conclusion.of(Plan(str(path), ["eval.py"]), "run").conclude(ioaf.Report.load(REPORT), 0)


SHORT_SEARCH = {"budget": {"trials": 1, "length": 1, "seconds": 0.005}, "steer": False}
WRITERS = {
    "report": lambda path: ioaf.Report.load(REPORT).save(path),
    "examples": lambda path: ioaf.Report().save_examples(path),
    "page": lambda path: main(["report", str(REPORT), "--html", str(path)]),
    "run": run_ends,
    "repair": lambda path: analysed(ioaf.repair, budget=0, storage=path),
    "search": lambda path: analysed(ioaf.search, storage=path, **SHORT_SEARCH),
    "attack": lambda path: AdaptiveAttack.load(FORMATS / "attack-1.json").save(path),
}


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_keeps_a_files_permissions_and_the_link_to_it(writer, mode, tmp_path):
    target = tmp_path / "target"
    target.touch()
    target.chmod(mode)
    link = tmp_path / "link"
    link.symlink_to(target)
    WRITERS[writer](link)
    assert link.is_symlink()
    assert target.stat().st_size
    assert {mode_of(path) for path in tmp_path.iterdir()} == {mode}


@pytest.mark.usefixtures("_either_draft")
def test_a_new_file_follows_the_umask(tmp_path):
    files.write("new", tmp_path / "file")
    assert mode_of(tmp_path / "file") == 0o644


@pytest.mark.usefixtures("_either_draft")
def test_a_draft_is_never_more_open_than_its_target(tmp_path, monkeypatch):
    modes = []
    fchmod = os.fchmod

    def watched_fchmod(descriptor, mode):
        modes.append(mode_of(descriptor))
        fchmod(descriptor, mode)

    monkeypatch.setattr(os, "fchmod", watched_fchmod)
    (tmp_path / "file").touch(0o640)
    files.write(lambda file: modes.append(mode_of(file.fileno())), tmp_path / "file")
    assert modes == [0o600, 0o640]


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="chown needs root")
def test_the_owner_and_group_stay_or_else_the_group_loses_its_access(tmp_path, monkeypatch):
    def forbidden(*_):
        raise PermissionError

    path = tmp_path / "file"
    path.touch(0o640)
    os.chown(path, 1234, 5678)
    files.write("first", path)
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "fchown", forbidden)
    files.write("second", path)
    assert mode_of(path) == 0o600


def test_an_access_list_stays(tmp_path):
    # The owner reads and writes, the user 1234 reads, and the group and the others do nothing.
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    path = tmp_path / "file"
    path.touch()
    try:
        os.setxattr(path, ACCESS_LIST, packed)
    except OSError:
        pytest.skip("this file system has no access lists")
    files.write("new", path)
    assert os.getxattr(path, ACCESS_LIST) == packed


KILLED_SAVE = """
import os, signal, sys
from pathlib import Path
from ioaf_adapters.reporting import files

if sys.argv[1] == "named":
    del os.O_TMPFILE

def killed(file):
    file.write(b"samples")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

files.write(killed, Path("state"))
"""


def kill_a_save(folder, kind):
    (folder / "state").write_text("earlier")
    assert call(folder, sys.executable, "-c", KILLED_SAVE, kind).returncode == -signal.SIGKILL
    assert (folder / "state").read_text() == "earlier"
    return [path for path in folder.iterdir() if path.name != "state"]


def test_a_killed_save_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    assert kill_a_save(tmp_path, "unnamed") == []


def test_a_draft_that_needs_a_name_is_visible_and_goes_with_the_next_save(tmp_path):
    (draft,) = kill_a_save(tmp_path, "named")
    assert not draft.name.startswith(".")
    files.write("resumed", tmp_path / "state")
    assert os.listdir(tmp_path) == ["state"]


def test_another_files_draft_goes_once_it_is_old(tmp_path):
    (draft,) = kill_a_save(tmp_path, "named")
    files.write("first", tmp_path / "other")
    assert draft.exists()
    os.utime(draft, (0, 0))
    files.write("second", tmp_path / "other")
    assert not draft.exists()


@pytest.mark.usefixtures("_either_draft")
def test_a_save_leaves_the_draft_of_an_overlapping_save_alone(tmp_path):
    attempts = []

    def slow(file):
        attempts.append(file.write(b"slow"))
        files.write("quick", tmp_path / "file")

    files.write(slow, tmp_path / "file")
    assert len(attempts) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


@pytest.mark.usefixtures("_either_draft")
def test_many_writers_of_one_file_all_succeed(tmp_path):
    contents = [str(number) * 1000 for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(files.write, contents, [tmp_path / "file"] * len(contents)))
    (path,) = tmp_path.iterdir()
    assert path.read_text() in contents


def test_a_system_that_cannot_name_an_unnamed_file_still_saves(tmp_path, monkeypatch):
    def refused(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refused)
    files.write("whole", tmp_path / "file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
