"""Charts that one could print, and a page that fits its screen."""

import html
import json
import math
import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torchattacks
from browser import elements, rendered
from drivers import pgd, seed
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import ioaf_adapters as ioaf
from ioaf_adapters.reporting import plots
from ioaf_adapters.reporting.charts import ticks
from ioaf_adapters.reporting.html import templates
from ioaf_adapters.reporting.plots import Line, Plot

# Opens every fold of each framed page, and lists what sticks out of the page or of its chart.
MEASURE = """<script>onload = () => document.title = JSON.stringify([...document.querySelectorAll(
  "iframe")].map(({contentDocument: page}) => {
    page.querySelectorAll("details").forEach(each => each.open = true);
    const clipped = [...page.querySelectorAll("svg text")].filter(text => {
      const [a, b] = [text, text.ownerSVGElement].map(each => each.getBoundingClientRect());
      return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
    });
    const {scrollWidth, clientWidth} = page.documentElement;
    return [page.querySelectorAll("svg").length, scrollWidth - clientWidth,
      clipped.map(each => each.textContent)];
}))</script>"""


def chart(plot):
    return str(templates().get_template("chart.html").module.charts([plot]))


@pytest.fixture(scope="module")
def attacked(models, digits):
    model, (x, y) = models("standard"), digits(12)
    seed()
    with ioaf.audit(strict=True) as run:
        torchattacks.PGD(model, 0.1, 0.01, 12, random_start=False)(x, y)
        torchattacks.FGSM(model, 0.1)(x, y)
        pgd("foolbox", model, x, y, steps=1)
    return run.report.evaluations, cross_entropy(model(x), y, reduction="none")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(-1e30, 1e30), st.floats(1e-30, 1e30))
def test_ticks_are_round_and_enclose_the_range(low, span):
    found = ticks(low, high := low + span)
    (size,) = {b - a for a, b in pairwise(found)}
    assert 2 <= len(found) <= 7 and all(each % size == 0 for each in found)
    assert f"{float(size):.6e}"[:8] in ("1.000000", "2.000000", "5.000000")
    assert found[0] <= low + 1e-5 * abs(low) and found[-1] >= high - 1e-5 * abs(high)


def test_the_loss_is_the_cross_entropy_itself_on_labelled_axes(attacked):
    (evaluation, *_), clean_losses = attacked
    losses, survival = plots.of_attack(evaluation)
    for line, curve in zip(losses.lines, evaluation.curves, strict=True):
        assert line.points[0][1] == pytest.approx(clean_losses[curve.sample].item(), 1e-2, 1e-5)
    labels = re.findall(r"<text[^>]*>([^<]*)", chart(losses))
    assert {"step", "cross-entropy", "0"} <= set(labels)
    assert not any(each.startswith("-") for each in labels)
    assert {"step", "accuracy", "0%", "100%"} <= set(re.findall(r">([^<]*)</text", chart(survival)))


def test_a_single_step_has_no_chart(attacked):
    for evaluation in attacked[0][1:]:
        assert "svg" not in [tag for tag, _ in elements(ioaf.Report([evaluation]).to_html())[0]]


def test_in_chromium_no_label_is_clipped_and_no_page_is_wider_than_its_screen(attacked, tmp_path):
    evaluations = attacked[0]
    lines = [Line("W" * 8 + " long name" * 9, [(0, -1.234e-7), (125000, math.pi * 1e-7)])] * 3
    extreme = chart(Plot(lines, "caption", "step", "cross-entropy"))
    pages = []
    for count in (1, 9, 100):
        rows = (
            replace(evaluations[it % 3], name=f"WideResNet-70-16 {it // 3}") for it in range(count)
        )
        pages.append(ioaf.Report(rows).to_html().replace("</h1>", f"</h1>{extreme}"))
    frames = [
        f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>'
        for page in pages
        for width in (360, 1150)
    ]
    dom = rendered(MEASURE + "".join(frames), tmp_path)
    found = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert len(found) == 6 and all(charts >= 3 for charts, *_ in found)
    assert [rest for _, *rest in found] == [[0, []]] * 6
