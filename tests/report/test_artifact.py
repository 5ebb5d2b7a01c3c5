"""The page that each run leaves in Prefect's UI."""

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from prefect_calibration import measure
from prefect_calibration.assessment.privacy import DisclosureControl
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.series import Series
from prefect_calibration.core.verdicts import Verdict, WindowResult
from prefect_calibration.core.windows import Window
from prefect_calibration.registry.records import Registry
from prefect_calibration.report.artifact import curve_image, summary_page
from prefect_calibration.report.style import BLUE, GREY, INK
from prefect_calibration.results.store import Status
from tests.alerts.samples import HOSTILE
from tests.site import shift, stream, week


def panel(rows, size=0):
    frame = stream(1, rows, truth=shift(size, 0))
    return measure(frame["died"], frame["risk"])


def lines(image):
    """The diagonal, the reference and the window's curve, as arrays of x and y."""
    root = ElementTree.fromstring(base64.b64decode(image.partition(",")[2]))
    plotted = [p for p in root.iter("{http://www.w3.org/2000/svg}path") if p.get("clip-path")]

    def longest(colour):
        paths = [p.get("d") for p in plotted if f"stroke: {colour}" in p.get("style")]
        return np.array(re.findall(r"([\d.]+) ([\d.]+)", max(paths, key=len, default="")), float)

    return [longest(colour) for colour in (INK, GREY, BLUE)]


def test_a_model_that_overstates_is_drawn_below_the_diagonal():
    diagonal, reference, window = lines(curve_image(panel(20_000, -1), panel(20_000)))

    def below(points):
        # In SVG, y grows downwards.
        return points[:, 1] - np.interp(points[:, 0], *diagonal.T)

    assert (below(window) >= 0).all()
    assert np.median(below(window)) > 10
    assert np.median(abs(below(reference))) < 3


def test_a_regression_is_drawn_and_a_handful_of_people_is_not():
    price = np.random.default_rng(0).normal(300_000, 50_000, (2, 500))
    assert len(lines(curve_image(measure(price.mean(0), price[0], kind="regression"), None))[0])
    assert curve_image(panel(9), None) is None


def page_with(site, latest):
    verdict = latest[0].verdict
    assessment = Assessment(
        "ok", "", verdict.reasons, ["Nothing."], status="ok", window=verdict.window
    )
    status = Status(latest, [], None, None, Registry(), [], assessment)
    return summary_page(site.monitor, status, None, DisclosureControl({}))


def page_of(site, sample, **more):
    result = WindowResult(
        Series(), Verdict(Window(week(0), week(1)), "ok", ["Fine."]), sample, {}, 1
    )
    return page_with(site, [replace(result, **more)])


def test_a_few_events_are_withheld_as_in_the_report(site):
    risks = np.linspace(0.005, 0.05, 300)
    few, many = (page_of(site, measure(np.arange(300) % n == 0, risks)) for n in (100, 10))
    assert "Mean outcome" in many and "data:image" in many
    assert "Mean outcome" not in few and "data:image" not in few


def test_rows_that_are_excluded_are_not_called_a_recalibration(site):
    sample = panel(500)
    assert "allow for excluded rows" in page_of(site, sample, corrected=sample)
    assumed = page_of(site, sample, corrected=sample, recalibration=2, is_assumed=True)
    assert "assume that recalibration 2 is served" in assumed


@pytest.mark.parametrize("value", [*HOSTILE, "a | b"])
def test_users_text_stays_text(site, value):
    verdict, sample = Verdict(Window(week(0), week(1)), "ok", [f"In {value}."]), panel(5)
    latest = [
        WindowResult(each, verdict, sample, {}, 1)
        for each in (Series(), Series(f"ward= {value}", "ward"))
    ]
    page = page_with(site, latest)
    assert "Against the reference" not in page
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(page)
    parts = [part for token in tokens for part in token.children or ()]
    assert [part.type for part in parts if part.type != "text"] == ["strong_open", "strong_close"]
    # The row keeps its cells, and the value its letters.
    segment, status, rows = (part.content for part in parts[-3:])
    assert (status, rows) == ("ok", "<10")
    assert re.findall("[a-z]", segment) == re.findall("[a-z]", latest[1].segment)
