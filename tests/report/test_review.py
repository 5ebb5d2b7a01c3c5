"""The review of a period, and segments side by side."""

import numpy as np
import pandas as pd
import pytest

from prefect_calibration import measure
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.report.segments import compare_segments
from prefect_calibration.stats.sampling import RepeatEffects
from tests.report.pages import Report
from tests.site import shift, stream, week


def review(site, folder, *span):
    result = site.command("report", "CONFIG", "-o", folder / "review.html", *span)
    assert result.exit_code == 0, result.output
    return Report((folder / "review.html").read_text("utf-8"))


def test_a_review_has_what_happened_in_its_period(eventful_site, tmp_path):
    during = review(eventful_site, tmp_path, "--from", week(5), "--before", week(12))
    kinds = set(during.table("Incidents").Incident)
    assert "Drift: all cases" in kinds and "No data: all cases" not in kinds
    assert "Recalibration 1: live" in set(during.table("Decisions").Decision)
    assert "5 Feb to 24 Mar 2024, 10,500 cases" in during.text
    assert "Only part" not in during.text and "rare disease" not in during.html


@pytest.mark.long
def test_a_review_is_not_led_by_an_earlier_incident(site, tmp_path):
    site.load(stream(22, 1500, truth=shift(-1.2, 5, 7)))
    site.run()
    assert site.store.incidents()[0].closed < week(16)
    page = review(site, tmp_path, "--from", week(16), "--before", week(22))
    first_screen = page.text.partition("Over time")[0]
    assert "overstates" not in first_screen and "February" not in first_screen
    assert [each["id"] for each in page.all("section")][-1] == "record"
    assert "Signature" in page.text


def test_a_period_that_was_not_judged_is_no_all_clear(eventful_site, tmp_path):
    before = review(eventful_site, tmp_path, "--before", week(1))
    assert "Nothing could be judged in this period" in before.text
    assert "Incidents" not in before.tables
    after = review(eventful_site, tmp_path, "--from", week(20))
    assert "Nothing was judged in this period" in after.text


@pytest.mark.parametrize("output", ["review.html", "site"])
@pytest.mark.parametrize("option", ["--from", "--before"])
def test_a_period_that_cuts_a_window_is_refused(eventful_site, tmp_path, option, output):
    result = eventful_site.command(
        "report", "CONFIG", option, "2024-02-01", "-o", tmp_path / output
    )
    assert result.exit_code == 2 and not list(tmp_path.iterdir())
    assert f"{option}: 2024-02-01" in result.stderr
    assert "Use 2024-01-29 or 2024-02-05" in result.stderr


def test_the_segment_that_differs_is_named_with_the_figures_of_its_rows(site):
    parts = {name: stream(3, 1200, seed=seed) for seed, name in enumerate("ab")}
    parts["odd"] = stream(3, 1200, truth=shift(-0.8, 0), seed=2)
    parts |= {"small": stream(3, 50, seed=3), "tiny": stream(3, 2, seed=4)}
    data = pd.concat([part.assign(site=name) for name, part in parts.items()])
    site.load(data.assign(id=np.arange(len(data))))
    site.set(segments=["site"], decision_thresholds=[0.2])
    site.run()
    path = site.command("report", "CONFIG", "--from", week(1), "--before", week(4)).stdout.strip()
    assert path.endswith("mortality-from-2024-01-08-before-2024-01-29.html")
    report = Report((site.folder / path).read_text("utf-8"))
    assert "Calibration-in-the-large differs beyond chance in site=odd." in report.text
    assert "Too small to tell: site=small." in report.text and "tiny" not in report.html
    assert "Only part of the period" in report.text
    own = parts["odd"][1200:]
    ppv = measure(own.died, own.risk).metrics["ppv_at_0.2"]
    row = report.table("Flagged at a risk of 20% or more").iloc[3]
    assert row.iloc[0].startswith("site=odd Differs beyond chance")
    assert row.iloc[3] == f"{ppv.value:.1%} ({ppv.lower:.1%} to {ppv.upper:.1%})"


@pytest.mark.slow
def test_segments_that_are_alike_seldom_differ(site):
    monitor, found = site.monitor, 0
    for seed in range(200):
        data = stream(1, 5000, seed=seed)
        parts = np.split(np.arange(5000), [200, 600, 1400, 2800])
        panels = {
            Series.of("site", str(number)): measure(data.died[rows], data.risk[rows])
            for number, rows in enumerate(parts)
        }
        found += bool(compare_segments(monitor, panels)[1])
    # A true rate of 5% stays below this 99 times in 100.
    assert found <= 18


def branches(monitor, seed, horizon, shift=0.0):
    """Three branches' accounts, scored in each of six months for a risk over `horizon` months."""
    random, panels = np.random.default_rng(seed), {}
    for branch in range(3):
        risk = random.beta(2, 14, 1200).round(2).clip(0.01)
        monthly = 1 - (1 - risk) ** ((1 + shift * (branch == 0)) / horizon)
        left = random.geometric(monthly)[:, None] - np.arange(6)
        account, month = np.nonzero(left > 0)
        tally = Tally.of(risk[account], left[account, month] <= horizon, day=30 * month)
        repeats = RepeatEffects(lasting_repeats=horizon - 1, gap=30 * (horizon > 1))
        panel = monitor.family.panel(repeats.added_to(tally), monitor.thresholds)
        panels[Series.of("branch", str(branch))] = panel
    return panels


@pytest.mark.parametrize("horizon", [1, 12])
def test_chance_is_no_difference_where_people_repeat(site, horizon):
    site.set(predictions={"repeats": "all"})
    monitor = site.monitor
    assert (
        sum(bool(compare_segments(monitor, branches(monitor, n, horizon))[1]) for n in range(15))
        <= 2
    )
    apart = compare_segments(monitor, branches(monitor, 0, horizon, shift=1))[1]
    assert {series.name for series, each in apart if each.metric == "citl"} == {"branch=0"}
