"""Runs `ioaf verify` in this process, on a model and data that a test has in memory."""

import json
import re
from dataclasses import dataclass

import numpy as np

from ioaf_adapters.cli import main

GIVEN = {}


def model():
    return GIVEN["model"]


def reject(output):
    return GIVEN["reject"](output)


def margin(output, y):
    return GIVEN["margin"](output, y)


@dataclass
class Outcome:
    status: int
    text: str

    def accuracies(self, line="found"):
        """The clean and the robust accuracy of each claim, in percent."""
        pattern = rf"{line} clean accuracy ([\d.]+)%, robust accuracy at most ([\d.]+)%"
        return [tuple(map(float, pair)) for pair in re.findall(pattern, self.text)]

    @property
    def robust(self):
        return [robust for _, robust in self.accuracies()]


class Reviewer:
    def __init__(self, folder, capsys):
        self.proof = folder / "proof.npz"
        self._data = folder / "data.npz"
        self._capsys = capsys

    def verify(self, model, x, y, *flags, **functions):
        GIVEN.update(functions, model=model)
        for name in functions:
            flags += (f"--{name}", f"{__name__}:{name}")
        np.savez(self._data, x=x.cpu().numpy(), y=y.cpu().numpy())
        self._capsys.readouterr()
        arguments = [self.proof, f"{__name__}:model", self._data, "--device", x.device, *flags]
        try:
            status = main(["verify", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, " ".join("".join(self._capsys.readouterr()).split()))

    def edit(self, change):
        """Let `change(header, arrays)` alter the proof."""
        with np.load(self.proof) as file:
            arrays = dict(file)
        header = json.loads(arrays.pop("header").tobytes())
        change(header, arrays)
        np.savez(self.proof, header=np.frombuffer(json.dumps(header).encode(), "uint8"), **arrays)


def percent(share):
    return round(100 * float(share), 1)
