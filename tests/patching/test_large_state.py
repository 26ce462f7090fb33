"""What our queries do not write costs us nothing, however large. What they write is put back."""

import tracemalloc

import numpy as np
import pytest
import torch
from awkward import CLASSES, Part, built
from drivers import audited, findings, pgd
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ioaf_adapters as ioaf

ROWS = 500_000  # Of ten single-precision numbers, which makes 20 MB.


class Record:
    def __init__(self):
        self.hits = 0

    def touch(self):
        self.hits += 1


class WithBanks(Part):
    def prepare(self):
        self.array = np.zeros((ROWS, CLASSES), np.float32)
        self.register_buffer("tensor", torch.zeros(ROWS, CLASSES))
        self.table = nn.Embedding(ROWS, CLASSES, _weight=torch.zeros(ROWS, CLASSES))
        self.table.requires_grad_(False)
        self.gallery = [{"label": number} for number in range(50_000)]
        self.records = [Record() for _ in range(5_000)]

    def trace(self):
        tensors = float(self.tensor.sum()), float(self.table.weight.sum())
        labels = sum(entry["label"] for entry in self.gallery)
        hits = sum(record.hits for record in self.records)
        return float(self.array.sum()), tensors, len(self.gallery), labels, hits


class Reading(WithBanks):
    def forward(self, x):
        scores = self.inner(x) + torch.from_numpy(self.array[7]) + self.tensor[:3].mean(0)
        scores += self.table(torch.tensor(self.gallery[9]["label"])) + self.records[4].hits
        return scores


class Touched(TorchDispatchMode):
    """Keeps the size of the largest tensor that an operation has read whole."""

    largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "embedding" not in str(operation):
            sizes = (given.numel() for given in args if isinstance(given, torch.Tensor))
            self.largest = max([self.largest, *sizes])
        return operation(*args, **(kwargs or {}))


def watch(model, x, y):
    audited(lambda: pgd("torchattacks", model, x, y, 0.02, steps=3))


def repair(model, x, y):
    ioaf.repair(model, x, y, eps=0.02, budget=20, progress=False)


@pytest.mark.costly_except("repair")
@pytest.mark.parametrize("work", [watch, repair])
def test_data_that_is_only_read_is_neither_copied_nor_compared(work):
    model, x, y = built(Reading)
    with Touched():
        work(model, x, y)  # The first call imports what it needs.
    tracemalloc.start()
    with Touched() as touched:
        work(model, x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert touched.largest < ROWS
    assert peak < 2**21


def add_to_row(bank, row):
    bank[row] += 1


class Writing(WithBanks):
    def forward(self, x):
        self.write()
        return self.inner(x)


class ByIndex(Writing):
    def write(self):
        self.array[1001, 3] += 1
        self.tensor[5] = self.tensor[5] + 1
        self.gallery[30_000]["label"] += 1


class ByAlias(Writing):
    def bank(self):
        return self.tensor.data

    def write(self):
        view = self.array.reshape(-1) if self.training else self.array[1001]
        np.add(view, 1, out=view)
        self.bank().view(-1)[77].add_(1)
        for entry in self.gallery[30_000:30_002]:
            entry.update(label=entry["label"] + 1)


class ByHelper(Writing):
    def write(self):
        add_to_row(self.array, 1001)
        add_to_row(self.table.weight.data, 9)
        self.records[4_000].touch()
        self.gallery.append({"label": 1})


class ByParameters(Writing):
    def write(self):
        for weight in self.table.parameters():
            weight.data[3] += 1


@pytest.mark.costly_except("ByParameters")
@pytest.mark.parametrize("part", [ByIndex, ByAlias, ByHelper, ByParameters])
def test_large_data_that_is_written_is_put_back(part):
    model, x, y = built(part)
    before = model.trace()
    repair(model, x, y)
    assert model.trace() == before
    model(x)
    assert model.trace() != before


class AdaptsThroughData(WithBanks):
    def forward(self, x):
        scores = self.inner(x)
        self.tensor.data[77] += 0.001 * scores.detach().mean(0)
        return scores - self.tensor[77]


@pytest.mark.costly
def test_a_large_tensor_that_is_written_through_data_makes_a_model_stateful():
    model, x, y = built(AdaptsThroughData)
    _, evaluation = audited(lambda: pgd("torchattacks", model, x, y, 0.02, steps=3))
    assert "stateful-model" in findings(evaluation) and "random-model" not in findings(evaluation)


class Hidden(Writing):
    def prepare(self):
        self.register_buffer("hidden_bank", torch.zeros(ROWS, CLASSES))

    def write(self):
        getattr(self.hidden_bank, "add" + str(chr(95)))(1)


def test_a_write_that_no_code_shows_is_told_and_not_repeated():
    model, x, y = built(Hidden)
    with pytest.warns(match="write to 'hidden_bank'.*not undone"):
        repair(model, x[:2], y[:2])
    before = model.hidden_bank.clone()
    repair(model, x[:2], y[:2])
    assert torch.equal(model.hidden_bank, before)
