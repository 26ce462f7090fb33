"""The lock on a search's file needs no privilege, and no killed process can block it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.analyses.search import lock


@pytest.fixture
def search(tmp_path):
    model = nn.Linear(6, 3)
    x = torch.rand(6, 6)
    y = model(x).argmax(1)
    options = {"steer": False, "progress": False, "storage": tmp_path / "search.log"}

    def run(trials):
        budget = {"trials": trials, "length": 1, "seconds": 0.005}
        return ioaf.search(model, x, y, eps=0.02, budget=budget, **options)

    return run


def test_a_search_needs_no_symbolic_link(search, tmp_path, monkeypatch):
    def unprivileged(*_):
        raise OSError(1314, "A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", unprivileged)
    assert search(trials=1).trials
    assert os.listdir(tmp_path) == ["search.log"]


@pytest.mark.parametrize("left", ["a file", "a dangling link"])
def test_a_search_resumes_after_a_kill_in_the_middle_of_a_line(left, search, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "ABANDONED_SECONDS", 0.1)
    first = search(trials=1)
    with (tmp_path / "search.log").open("ab") as file:
        file.write(b'{"op_code":4,"work')
    if left == "a file":
        (tmp_path / "search.log.lock").touch()
    else:  # Optuna's own lock leaves this if the storage is a relative path in another folder.
        (tmp_path / "search.log.lock").symlink_to("runs/search.log")
    resumed = search(trials=2)
    assert resumed.trials[0] == first.trials[0]
    assert len(resumed.trials) > len(first.trials)
    assert os.listdir(tmp_path) == ["search.log"]


def test_only_one_worker_holds_the_lock(tmp_path):
    journal = tmp_path / "search.log"
    journal.write_text("0\n")

    def count(_):
        journal_lock = lock.JournalLock(journal)
        journal_lock.acquire()
        number = int(journal.read_text())
        time.sleep(0.001)
        journal.write_text(f"{number + 1}\n")
        journal_lock.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(100)))
    assert journal.read_text() == "100\n"


def test_a_stalled_worker_does_not_release_its_successors_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "ABANDONED_SECONDS", 0.1)
    journal = tmp_path / "search.log"
    journal.touch()
    stalled = lock.JournalLock(journal)
    stalled.acquire()
    lock.JournalLock(journal).acquire()
    stalled.release()
    assert (tmp_path / "search.log.lock").exists()
