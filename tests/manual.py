"""Finds and runs the examples on a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The examples on these pages need TensorFlow or JAX, so the tests in frameworks/ run them.
FRAMEWORKS = ROOT / "docs" / "frameworks.md"
OF_OTHER_FRAMEWORKS = [FRAMEWORKS, ROOT / "docs" / "tensorflow1.md"]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_examples(page):
    """Run a page's examples in order, as one program, and return its variables."""
    variables = {"__name__": "manual"}
    exec(compile("\n".join(examples(page)), page.name, "exec"), variables)
    return variables
