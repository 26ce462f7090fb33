"""All that is derived from the recorded results: the tables, and the list of tested releases."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .environments import HERE, ROOT, pins
from .gpu import manual, record
from .runner import Results, recorded
from .tables import table

_STATUSES = ("passed", "failed", "broken upstream", "not applicable")

_INTRODUCTION = """\
# Compatibility matrix

Rendered from `results/` by `python -m compat_matrix`; do not edit it.
[The maintainers' page](../docs/maintainers.md#the-compatibility-matrix) explains the cells.
"""


def documents() -> dict[Path, str]:
    cpu, cuda = recorded("cpu"), recorded("cuda")
    tested = ROOT / "ioaf_adapters" / "adapters" / "tested.json"
    return {
        HERE / "README.md": "\n".join([_INTRODUCTION, *_summary(cpu, cuda), *_details(cpu, cuda)]),
        tested: json.dumps(_releases({"cpu": cpu, "cuda": cuda}), indent=1) + "\n",
        manual.PAGE: manual.page(record.kept()),
    }


def write() -> None:
    for path, text in documents().items():
        path.write_text(text)


def _rows() -> list[tuple[str, str]]:
    return [(name, package) for name, pin in pins().items() for package in pin.libraries]


def _counts(row: dict[str, Any]) -> dict[str, int]:
    """Its cells by status. A slice also says how many it left out."""
    counts = Counter(cell["status"] for cell in row["cells"].values())
    left_out = len(row["inventory"]) - len(row["cells"])
    return {each: counts[each] for each in _STATUSES} | ({"not run": left_out} if left_out else {})


def _releases(devices: dict[str, Results]) -> dict[str, Any]:
    releases: dict[str, Any] = {}
    for device, results in devices.items():
        for name, package in _rows():
            if row := results.get(name, {}).get(package):
                release = releases.setdefault(package, {}).setdefault(row["version"], {})
                release.setdefault(device, _counts(row))
    return releases


def _summary(cpu: Results, cuda: Results) -> Iterator[str]:
    lines = []
    for name, pin in pins().items():
        on_cpu, on_cuda = (
            sum((Counter(_counts(row)) for row in results.get(name, {}).values()), Counter[str]())
            for results in (cpu, cuda)
        )
        cells = [cell for row in cpu.get(name, {}).values() for cell in row["cells"].values()]
        anchor = f"{name}-{pin.libraries[0]}".replace(".", "")
        lines.append(
            [
                f"[{name}](#{anchor})",
                *(on_cpu[status] if on_cpu else "not run" for status in _STATUSES),
                sum(cell.get("lost", [0])[0] > 0 for cell in cells) if on_cpu else "not run",
                ", ".join(f"{count} {status}" for status, count in on_cuda.items()) or "not run",
            ]
        )
    heading = ["pin", "CPU: passed", *_STATUSES[1:], "lose successes unpatched (F3)", "CUDA"]
    yield from table(heading, *lines)


def _details(cpu: Results, cuda: Results) -> Iterator[str]:
    for name, package in _rows():
        yield f"## {name}: {package}\n"
        rows = {"CPU": cpu.get(name, {}).get(package), "CUDA": cuda.get(name, {}).get(package)}
        for device, row in rows.items():
            setting = "{version} on Python {python}, torch {torch}, NumPy {numpy}, {hardware}."
            yield f"{device}: {setting.format(**row) if row else 'not run.'}"
        yield ""
        attacks = dict.fromkeys(each for row in rows.values() if row for each in row["inventory"])
        lines = []
        for attack in attacks:
            cells = [row["cells"].get(attack) if row else None for row in rows.values()]
            statuses = [cell["status"] if cell else "not run" for cell in cells]
            lines.append([attack, *statuses, *_particulars(cells[0] or cells[1] or {})])
        heading = ["intercepted", "identical", "indicators", "best point", "F3", "notes"]
        if lines:
            yield from table(["attack", *rows, *heading], *lines)


def _particulars(cell: dict[str, Any]) -> list[str]:
    words = {True: "yes", False: "**no**", None: ""}
    return [
        words[cell.get("intercepted")],
        words[cell.get("identical")],
        " ".join(cell.get("available", ())),
        words[cell.get("best_point")],
        "{}/{}".format(*cell["lost"]) if "lost" in cell else "",
        "; ".join(filter(None, [*cell.get("findings", ()), cell.get("note")])),
    ]
