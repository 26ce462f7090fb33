"""Writes the last section of docs/hardware.md, which says what has run on a GPU."""

from collections.abc import Iterator

from ..environments import ROOT
from ..tables import table
from .processes import Outcome
from .record import PARTS, Run, counts

PAGE = ROOT / "docs" / "hardware.md"
_HEADING = "## What has run where\n"
_TESTS = "tests/patching/test_accelerator.py::test_"

# Each feature, what stands in for it on a CPU, and how the names of its tests on a GPU begin.
FEATURES = [
    ("CUDA, one GPU", "a second device that refuses what a GPU refuses", "tests/"),
    ("`DataParallel` on several GPUs", "replicas on that second device", _TESTS + "data_parallel"),
    ("Apple's MPS", "a device without float64", None),
    ("TF32", "scores that depend a little on the batch size", _TESTS + "tf32"),
    ("float16 and bfloat16", "the CPU's own half precision", _TESTS + "half_precision"),
    ("Running out of memory", "a model that raises on a large batch", _TESTS + "out_of_memory"),
    ("Peak GPU memory", "a count of live tensors", _TESTS + "peak_memory"),
    ("Deterministic algorithms", "operations that raise as on CUDA", _TESTS + "deterministic"),
    ("A GPU as the default device", "the second device as the default", _TESTS + "default_device"),
    ("CUDA graphs", "a model that reuses its memory, and a mocked capture", _TESTS + "cuda_graph"),
    ("An LSTM in eval mode under cuDNN", "a backward pass that refuses", _TESTS + "cudnn"),
    ("Forked `DataLoader` workers", "generators and tensors that end a child", _TESTS + "forked"),
    ("CUDA's autocast", "its flags, without a GPU", _TESTS + "autocast"),
]


def page(run: Run | None) -> str:
    written = PAGE.read_text().partition(_HEADING)[0]
    return "\n".join([written + _HEADING, *_section(run)])


def _section(run: Run | None) -> Iterator[str]:
    yield "<!-- From here on, `python -m compat_matrix --render` writes this page. -->\n"
    if run is None:
        yield "**Nothing has run on a real GPU.**\n"
        yield from _feature_table({})
        return
    yield from _setting(run)
    yield from _feature_table(run["tests"])
    yield from _speed_table(run)


def _feature_table(tests: dict[str, Outcome]) -> Iterator[str]:
    lines = []
    for feature, emulation, prefix in FEATURES:
        outcomes = [tests[name] for name in tests if prefix and name.startswith(prefix)]
        lines.append([feature, emulation, counts(outcomes)])
    yield from table(["feature", "emulated on a CPU by", "tests on real hardware"], *lines)


def _speed_table(run: Run) -> Iterator[str]:
    lines = []
    for benchmark, outcome in run["speed"].items():
        for row in outcome.get("rows", ()):
            values = [f"{column} {_number(value)}" for column, value in row["values"].items()]
            lines.append([f"`{benchmark}`", row["name"], ", ".join(values), _target(row)])
    if not lines:
        return
    yield (
        "A benchmark passes if it runs to its end, whether or not it meets its targets. A figure\n"
        "with no unit is a ratio, of watched to bare wall-clock time or of `repair` to\n"
        "AutoAttack.\n"
    )
    yield from table(["benchmark", "case", "on that GPU", "target"], *lines)


def _target(row: Outcome) -> str:
    if row["target"] is None:
        return ""
    is_met = round(max(row["values"].values()), 2) <= row["target"]
    verdict = "met" if is_met else "**missed**"
    return f"at most {row['target']:g}: {verdict}"


def _setting(run: Run) -> Iterator[str]:
    yield (
        "The last run was on {date}, at commit {commit}, on {gpus} x {hardware}, with Python"
        " {python}, torch {torch} and CUDA {cuda}.\n"
        "[Its record](../compat_matrix/results/gpu-run.json) has each outcome.\n"
    ).format(**run | run["machine"] | {"commit": run["commit"] or "unknown"})
    if run["narrowed"]:
        yield f"It was narrowed to `{run['narrowed']}`.\n"
    names = ("a slice of the matrix, by library", "benchmarks", "tests")
    outcomes = [counts(run[part].values()) for part in PARTS]
    yield from table(["part", "outcome"], *zip(names, outcomes, strict=True))
    if "pytest" in run["tests"]:
        yield f"The tests' count includes pytest itself, as {run['tests']['pytest']['status']}.\n"


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.2f}"
