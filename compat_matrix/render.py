"""Writes the files that are derived from the matrix's recorded results.

They are the matrix's page, the list of tested releases that `ioaf doctor` quotes, and the section
of docs/hardware.md on the last GPU run. A test fails if one of them is out of date.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .environments import HERE, ROOT, pins
from .gpu import manual, record
from .runner import Results, Row, recorded
from .tables import table

_STATUSES = ("passed", "failed", "broken upstream", "not applicable")
_SETTING = "{version} on Python {python}, torch {torch}, NumPy {numpy}, {hardware}."

_INTRODUCTION = """\
# Compatibility matrix

Rendered from `results/` by `python -m compat_matrix`; do not edit it.
[The maintainers' page](../docs/maintainers.md#the-compatibility-matrix) explains the cells.
"""


def documents() -> dict[Path, str]:
    """Return the text that each derived file should have."""
    cpu = recorded("cpu")
    cuda = recorded("cuda")
    tested = ROOT / "ioaf_adapters" / "adapters" / "tested.json"
    return {
        HERE / "README.md": "\n".join([_INTRODUCTION, *_summary(cpu, cuda), *_details(cpu, cuda)]),
        tested: json.dumps(_releases({"cpu": cpu, "cuda": cuda}), indent=1) + "\n",
        manual.PAGE: manual.page(record.kept()),
    }


def write() -> None:
    """Bring every derived file up to date."""
    for path, text in documents().items():
        path.write_text(text)


def _pinned_packages() -> list[tuple[str, str]]:
    """Return the name of the pin and of the package, for each row of the matrix."""
    return [(name, package) for name, pin in pins().items() for package in pin.libraries]


def _counts(row: Row) -> dict[str, int]:
    """Count a row's cells by status. The attacks that a slice left out count as "not run"."""
    statuses = Counter(cell["status"] for cell in row["cells"].values())
    counts = {status: statuses[status] for status in _STATUSES}
    left_out = len(row["inventory"]) - len(row["cells"])
    if left_out:
        counts["not run"] = left_out
    return counts


def _releases(results_by_device: dict[str, Results]) -> dict[str, Any]:
    """Return the counts by package, version and device. A release's first pin gives them."""
    releases: dict[str, Any] = {}
    for device, results in results_by_device.items():
        for name, package in _pinned_packages():
            row = results.get(name, {}).get(package)
            if row:
                release = releases.setdefault(package, {}).setdefault(row["version"], {})
                release.setdefault(device, _counts(row))
    return releases


def _pin_counts(results: Results, name: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row in results.get(name, {}).values():
        counts += Counter(_counts(row))
    return counts


def _summary(cpu: Results, cuda: Results) -> Iterator[str]:
    """Yield the lines of the table that has one row for each pin."""
    lines = []
    for name, pin in pins().items():
        anchor = f"{name}-{pin.libraries[0]}".replace(".", "")
        on_cuda = [f"{count} {status}" for status, count in _pin_counts(cuda, name).items()]
        link = f"[{name}](#{anchor})"
        lines.append([link, *_cpu_columns(cpu, name), ", ".join(on_cuda) or "not run"])
    heading = ["pin", "CPU: passed", *_STATUSES[1:], "lose successes unpatched (F3)", "CUDA"]
    yield from table(heading, *lines)


def _cpu_columns(cpu: Results, name: str) -> list[object]:
    counts = _pin_counts(cpu, name)
    if not counts:
        return ["not run"] * (len(_STATUSES) + 1)
    cells = [cell for row in cpu[name].values() for cell in row["cells"].values()]
    losing_attacks = sum(cell.get("lost", [0])[0] > 0 for cell in cells)
    return [*(counts[status] for status in _STATUSES), losing_attacks]


def _details(cpu: Results, cuda: Results) -> Iterator[str]:
    """Yield a section for each pinned package, with one line for each of its attacks."""
    for name, package in _pinned_packages():
        yield f"## {name}: {package}\n"
        rows = {"CPU": cpu.get(name, {}).get(package), "CUDA": cuda.get(name, {}).get(package)}
        attacks: list[str] = []
        for device, row in rows.items():
            if row:
                commit = f" Commit {row['commit']}." if row.get("commit") else ""
                model = f" The model is in {row['framework']}." if "framework" in row else ""
                yield f"{device}: {_SETTING.format(**row)}{model}{commit}"
                attacks += row["inventory"]
            else:
                yield f"{device}: not run."
        yield ""
        lines = [_attack_line(attack, list(rows.values())) for attack in dict.fromkeys(attacks)]
        heading = ["intercepted", "identical", "indicators", "best point", "F3", "notes"]
        if lines:
            yield from table(["attack", *rows, *heading], *lines)


def _attack_line(attack: str, rows: list[Row | None]) -> list[str]:
    """Return the attack's status on each device, and the checks of the first that ran it."""
    cells: list[dict[str, Any]] = [row["cells"].get(attack, {}) if row else {} for row in rows]
    statuses = [cell.get("status", "not run") for cell in cells]
    cell = next(filter(None, cells), {})
    words = {True: "yes", False: "**no**", None: ""}
    # Each cell's model records its queries for the checks, so this finding is true of all of them.
    findings = [code for code in cell.get("findings", ()) if code != "stateful-model"]
    return [
        attack,
        *statuses,
        words[cell.get("intercepted")],
        words[cell.get("identical")],
        " ".join(cell.get("available", ())),
        words[cell.get("best_point")],
        "/".join(map(str, cell.get("lost", ()))),
        "; ".join(filter(None, [*findings, cell.get("note")])),
    ]
