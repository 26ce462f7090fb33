"""The progress bar, on a clock that the tests move."""

import io
import math
import re

import pytest
from oracle import Calling
from scripts.interrupting import by_hand, by_library, task
from tqdm import tqdm

import ioaf_adapters as ioaf
from ioaf_adapters.core import progress
from ioaf_adapters.core.progress import bar, expect_passes, note_pass
from ioaf_adapters.reporting.status_line import StatusLine


class Clock:
    now = 0.0

    def tick(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    monkeypatch.setattr(StatusLine, "_latest_plain_line", -math.inf)
    monkeypatch.setenv("TERM", "xterm")
    return clock


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """Return the lines that a user would see, and the cursor's line and column."""
        lines = [""] * 6
        row = column = 0
        for code in re.findall(r"\x1b\[[AK]|\x1b.|.", self.getvalue(), re.S):
            if code in ("\x1bD", "\n"):
                row += 1
            elif code in ("\x1bM", "\x1b[A"):
                row -= 1
            elif code == "\x1b7":
                saved = row, column
            elif code == "\x1b8":
                row, column = saved
            elif code == "\x1b[K":
                lines[row] = lines[row][:column]
            elif code != "\r":
                lines[row] = lines[row][:column].ljust(column) + code + lines[row][column + 1 :]
                column += 1
            if code in ("\r", "\n"):
                column = 0
        return "\n".join(lines).rstrip().splitlines(), (row, column)


class OutStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def test_a_log_gets_nothing_at_first_and_then_a_plain_line_now_and_then(clock, capsys):
    with bar("repairing", shown=True) as show:
        for second in range(1, 70):
            clock.tick(1)
            show("PGD", second / 300)
    out, err = capsys.readouterr()
    assert not out
    assert err == (
        "ioaf: repairing: 1%, 3 s so far, about 5 min left (PGD)\n"
        "ioaf: repairing: 11%, 33 s so far, about 4 min left (PGD)\n"
        "ioaf: repairing: 21%, 63 s so far, about 4 min left (PGD)\n"
    )


def test_many_slow_calls_do_not_flood_a_log(clock, capsys):
    for _ in range(10):
        with bar("checking", shown=True):
            clock.tick(4)
            note_pass()
    assert capsys.readouterr().err == "ioaf: checking: 0%, 4 s so far\n" * 2


def test_the_share_follows_the_expected_passes_and_never_reaches_their_end(clock, capsys):
    with bar("checking", shown=True) as show:
        show("probes", 0)
        expect_passes(4, until=0.8)
        for _ in range(7):
            note_pass()
            clock.tick(30)
    err = capsys.readouterr().err
    assert re.findall(r"(\d+)%", err) == ["20", "40", "60", "72", "72", "72"]
    assert "40%, 60 s so far, about 90 s left" in err


def test_the_time_left_keeps_to_a_limit(clock, capsys):
    with bar("searching", shown=True, seconds=20) as show:
        clock.tick(5)
        show("trial", 0.01)
    assert "about 15 s left" in capsys.readouterr().err


def test_a_bar_inside_another_is_not_shown(clock, capsys):
    with bar("outer", shown=False), bar("inner", shown=True) as show:
        clock.tick(5)
        show("PGD", 0.5)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("users_bars", [0, 1, 2])
def test_a_terminal_keeps_the_programs_lines_and_its_cursor(users_bars, clock, monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    bars = [tqdm(total=3, file=terminal, ncols=40) for _ in range(users_bars)]
    if not bars:
        terminal.write("attacking... ")
    lines, cursor = before = terminal.screen()
    with bar("checking", shown=True) as show:
        clock.tick(5)
        show("x" * 200, 0.5)
        (*above, ours), cursor_meanwhile = terminal.screen()
    after = terminal.screen()
    for users_bar in bars:
        users_bar.close()
    assert [line.rstrip() for line in above] == [line.rstrip() for line in lines]
    assert ours.startswith("ioaf: checking: 50%, 5 s so far, about 5 s left") and len(ours) < 80
    assert cursor_meanwhile == cursor and after == before


def test_a_notebook_gets_one_line_that_is_redrawn_and_removed(clock, monkeypatch):
    stream = OutStream()
    monkeypatch.setattr("sys.stderr", stream)
    with bar("checking", shown=True) as show:
        for share in (0.25, 0.5):
            clock.tick(5)
            show("PGD", share)
    _, first, second, blank, end = stream.getvalue().split("\r")
    assert "25%" in first and "50%" in second and (first + second).isprintable()
    assert blank.isspace() and len(blank) >= len(second.rstrip()) and not end


def audited(attack):
    def work(model, x, y, **options):
        with ioaf.audit(strict=True, **options):
            attack(model, x, y)

    return work


WORK = {
    "checking LinfProjectedGradientDescentAttack": audited(by_library),
    "checking by_hand": audited(ioaf.watch(by_hand)),
    "repairing": lambda *given, **options: ioaf.repair(*given, eps=0.05, budget=50, **options),
    "checking examples": lambda model, x, y, **options: ioaf.check_examples(
        model, x, y, x, eps=0.05, **options
    ),
}


@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize("title", WORK)
def test_our_passes_drive_the_bar_while_the_model_is_muted(title, shown, clock, capsys):
    network, x, y = task(0)
    WORK[title](Calling(network, lambda _: clock.tick(10)), x, y, progress=shown)
    out, err = capsys.readouterr()
    assert not out
    if shown:
        assert re.search(rf"^ioaf: {title}: [1-9]\d%, .* left \(.*\)$", err, re.M)
    else:
        assert not err
