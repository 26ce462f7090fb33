"""Runs `ioaf run` in a folder, as a user would."""

import ast
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
IOAF = [sys.executable, "-m", "ioaf_adapters"]
# In the GPU run, the checkout is on the inherited path and is not installed.
SEARCH_PATH = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = os.environ | {"IOAF_STRICT": "1", "PYTHONPATH": SEARCH_PATH}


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


def pattern_lines(script):
    """The lines of each decorated function."""
    functions = (it for it in ast.parse(script.read_text()).body if isinstance(it, ast.FunctionDef))
    return {it.name: range(it.lineno, it.end_lineno + 1) for it in functions if it.decorator_list}


def by_pattern(done, report, lines):
    """What each pattern printed, and the evaluations whose sites are among its lines."""
    assert done.returncode == 0, done.stderr[-3000:]
    found = {}
    for name, printed, *_ in map(json.loads, done.stdout.splitlines()):
        own = [it for it in report["evaluations"] if int(it["site"].split(":")[-1]) in lines[name]]
        found[name] = printed, own
    assert sum(len(own) for _, own in found.values()) == len(report["evaluations"])
    return found
