"""Runs `ioaf run` in a folder, as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
IOAF = [sys.executable, "-m", "ioaf_adapters"]
ENVIRONMENT = os.environ | {"IOAF_STRICT": "1", "PYTHONPATH": str(SCRIPTS)}


def call(folder, *command):
    command = list(map(str, command))
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


def ioaf_run(folder, *arguments, script=None):
    """The finished process, and its report."""
    if script:
        (folder / "script.py").write_text(textwrap.dedent(script))
    done = call(folder, *IOAF, "run", "-o", "report.json", *arguments)
    path = folder / "report.json"
    return done, json.loads(path.read_text()) if path.exists() else None
