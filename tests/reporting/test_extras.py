"""How the checks, the metrics and a search read in a report."""

import io
from dataclasses import replace
from pathlib import Path

import pytest

import ioaf_adapters as ioaf
from ioaf_adapters.analyses.evaluations import with_checks
from ioaf_adapters.reporting.data import Check, IndicatorResult, Metric, SearchOutcome

SAMPLE = Path(__file__).parents[1] / "formats" / "report-1.json"
FALLING = Check("clear", "it falls", curve=[[0, 1], [0.1, 0.57], [0.2, 0]])


@pytest.fixture
def sound():
    stored = ioaf.Report.load(SAMPLE).evaluations[0]
    indicators = dict.fromkeys(stored.indicators, IndicatorResult("clear"))
    return replace(stored, indicators=indicators, findings=[], verdict="no_known_failure")


def words(evaluation):
    return " ".join(str(ioaf.Report([evaluation])).split())


def test_the_terminal_plots_the_curves(sound):
    section = {"model": [[0, 1], [1, 8]], "reference": [[0, 1], [1, 2]]}
    text = words(replace(sound, checks={"eps_monotonic": FALLING}, cross_section=section))
    assert f"{'#' * 8}{'=' * 8}{'_' * 8} accuracy against eps: 100% at 0, 0% at 0.2" in text
    assert f"{'_' * 12}{'#' * 12} model loss" in text
    assert f"{'_' * 12}{'.' * 12} reference loss" in text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_stream_without_unicode_gets_plain_bars(sound, is_terminal):
    class Stream(io.TextIOWrapper):
        def isatty(self):
            return is_terminal

    stream = Stream(io.BytesIO(), "ascii", write_through=True)
    ioaf.Report([replace(sound, checks={"eps_monotonic": FALLING})]).show(stream)
    assert b"########========________" in stream.buffer.getvalue()


@pytest.mark.parametrize("losses", [[0, 0], [9e307, 9e307], [-9e307, 9e307], [0, 5e-324]])
def test_flat_and_extreme_curves_are_drawn(sound, losses):
    section = {"model": [list(it) for it in enumerate(losses)]}
    drawn = replace(sound, checks={"eps_monotonic": FALLING}, cross_section=section)
    assert "model loss" in words(drawn) and "along the gradient" in ioaf.Report([drawn]).to_html()


def test_checks_on_some_of_the_samples_say_so(sound):
    checks, total = {"eps_monotonic": FALLING}, sound.samples
    assert f"25.0%, on 2 of the {total} samples check" in words(with_checks(sound, checks, 0.25, 2))
    assert "attacks is 25.0% check" in words(with_checks(sound, checks, 0.25, total))


@pytest.mark.parametrize("order", [1, -1])
def test_a_check_that_triggered_in_one_process_survives_the_combination(sound, order):
    unmeasured = {"gradient_free": Check("not_measured", "no library")}
    parts = [
        ioaf.Report([with_checks(sound, {"unbounded": Check(status, "")} | unmeasured, worst, 2)])
        for status, worst in (("clear", 0.5), ("triggered", 0.25))
    ]
    (joined,) = ioaf.Report.combine(parts[::order]).evaluations
    assert (joined.verdict, joined.checks["unbounded"].status) == ("unreliable", "triggered")
    assert joined.checked_accuracy == 0.25


def test_a_metric_and_a_search_say_how_to_read_them(sound):
    metrics = {"pgd_collinearity": Metric("defined", 0.5, 0.1, [0.4, 0.6])}
    text = words(replace(sound, metrics=metrics, search=SearchOutcome("repair", 0.25)))
    assert "metric mean spread if masked pgd collinearity 0.5 0.1 low" in text
    assert "25.0% under repair: the search found nothing stronger" in text
