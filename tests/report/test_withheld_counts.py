"""No count that a page withholds follows from the counts that it prints."""

from itertools import product

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.assessment import privacy
from prefect_calibration.core.small_groups import using_min_group
from prefect_calibration.report.grades import back_test_sections
from tests.report.pages import Report, report_of
from tests.site import stream

RISKS = np.array([0.004, 0.01, 0.03, 0.06, 0.12, 0.25])


def portfolio(rows, events):
    grade = np.repeat(np.arange(len(rows)), rows)
    outcome = np.concatenate([np.arange(n) < k for n, k in zip(rows, events, strict=True)])
    return outcome, RISKS[grade], [f"G{each}" for each in grade]


def printed_sums(panel, rows):
    """Each count of events that the page gives, as a vector of the grades that it adds up."""
    (section,) = back_test_sections(panel)
    table = section.blocks[0]
    column = [each.lstrip(">") for each in table.headings].index("Events")
    assert len(table.rows) == len(rows)
    sums = [np.eye(len(rows))[at] for at, row in enumerate(table.rows) if row[column] != "-"]
    cuts = {panel.rows}
    for name in ("deciles", "equal_events", "adjusted"):
        cuts |= set(np.cumsum(privacy.safe_table(panel, name).get("rows", [])))
    for name in ("ranking", "thresholds", "decision_curve"):
        cuts |= {panel.rows - n for n in privacy.safe_table(panel, name).get("flagged", [])}
    for outcome in ("events", "non_events"):
        if histogram := privacy.safe_score_histogram(panel, outcome):
            cuts |= {rows[edge > RISKS].sum() for edge in histogram[0][1:-1]}
    return np.array([*sums, *(np.cumsum(rows) <= cut for cut in cuts)], float)


@pytest.mark.parametrize("limit", [10, 25])
@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_no_sum_of_grades_with_few_events_can_be_worked_out(seed, segmented, limit):
    random = np.random.default_rng(seed)
    rows = random.integers(150, 900, len(RISKS))
    events = random.binomial(rows, RISKS * random.choice([0.5, 1, 2], len(RISKS)))
    outcome, risk, grade = portfolio(rows, events)
    with using_min_group(limit):
        panel = privacy.protect(measure(outcome, risk, segment=grade if segmented else None))
        printed = printed_sums(panel, rows)
    rank = np.linalg.matrix_rank(printed)
    for grades in product([0, 1], repeat=len(RISKS)):
        if 0 < events @ grades < limit:
            assert np.linalg.matrix_rank(np.vstack([printed, grades])) > rank, grades


def test_a_low_default_portfolio_keeps_its_traffic_lights(tmp_path):
    outcome, risk, grade = portfolio([300, 200, 100], [0, 1, 8])
    panel = measure(outcome, risk / 2, segment=grade)
    tables = []
    for limit in (10, 0):
        panel.save_report(tmp_path / "page.html", min_group=limit)
        page = Report((tmp_path / "page.html").read_text("utf-8"))
        tables.append(page.table("By segment"))
        assert ("privacy.min_group" in page.text) == bool(limit)
    assert [list(each.Light) for each in tables] == [["Green", "Green", "Red"]] * 2
    assert [list(each.Events) for each in tables] == [["0", "-", "-"], ["0", "1", "8"]]


@pytest.mark.long
def test_the_setting_decides_what_a_monitor_withholds(site):
    frame = stream(6, 500)
    site.load(frame.assign(site=frame.site.mask(frame.index >= len(frame) - 18, "isle")))
    site.set(segments=["site"])
    site.run()
    assert "site=isle" in report_of(site).text
    site.set(privacy={"min_group": 25})
    text = report_of(site).text
    assert "isle" not in text and "fewer than 25 people (privacy.min_group)" in text
