"""Runs the GPU run's Python processes until a deadline, and says how each one ended."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# How a library, a benchmark or a test went: a `status`, perhaps a `note`, and what was measured.
Outcome = dict[str, Any]

# A module of ours, or a part of a package that is there, should never be missing.
_ABSENT = re.compile(r"ModuleNotFoundError: (?!No module named '(ioaf|compat_matrix|\w+\.))")


def failure(error: str) -> Outcome:
    """Return the outcome for the line that names an exception. A missing package is no failure."""
    status = "not run" if _ABSENT.match(error) else "failed"
    return {"status": status, "note": error[:300]}


@dataclass(frozen=True)
class Ended:
    code: int | None  # None if it was stopped at the deadline
    output: str

    def outcome(self) -> Outcome:
        if self.code is None:
            return {"status": "cut short"}
        if self.code == 0:
            return {"status": "passed"}
        if self.code < 0:
            return failure(signal.Signals(-self.code).name)
        last_line = self.output.strip().rpartition("\n")[2]
        return failure(last_line)


@dataclass(frozen=True)
class Launcher:
    """Starts processes that work in `folder`, and adds what they print to `log`."""

    environment: Mapping[str, str]
    folder: Path
    log: Path

    def run(self, commands: Sequence[Sequence[str]], deadline: float) -> list[Ended]:
        """Run Python with each list of arguments, all at once, until that `time.monotonic()`."""
        if time.monotonic() >= deadline:
            return [Ended(None, "") for _ in commands]
        with contextlib.ExitStack() as files:
            outputs = [files.enter_context(tempfile.TemporaryFile()) for _ in commands]
            with contextlib.ExitStack() as running:
                started = []
                for command, output in zip(commands, outputs, strict=True):
                    started.append(self._start(command, output.fileno()))
                    running.callback(_stop, started[-1])
                codes = [_wait(process, deadline) for process in started]
            for output in outputs:
                output.seek(0)
            texts = [output.read().decode(errors="replace") for output in outputs]
        with self.log.open("a", encoding="utf-8") as log:
            for command, text in zip(commands, texts, strict=True):
                print("$ python", *command, f"\n{text}", file=log)
        return list(map(Ended, codes, texts))

    def _start(self, command: Sequence[str], output: int) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-u", *command],
            env=self.environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that its children can be stopped with it
        )


def _wait(process: "subprocess.Popen[bytes]", deadline: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(deadline - time.monotonic(), 0))
    return process.returncode


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    _wait(process, time.monotonic() + 2)  # one that is stuck in the GPU's driver may never end
