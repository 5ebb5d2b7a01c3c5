"""The life cycle's decisions, on exact counts.

Each week 1,000 people get a risk of 20%. A recalibration to 10% breaks even at 145 events a week,
and in one week one standard error of its gain is about 9.5 events. That of the opposite change is
12.6.
"""

from datetime import date

import pytest

from prefect_calibration.core.decisions import Approver
from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.approval import approve, roll_back
from prefect_calibration.recalibration.lifecycle import ProposalRequest, advance_lifecycle
from prefect_calibration.registry.records import Registry
from prefect_calibration.stats.sampling import RepeatEffects
from tests.site import week

FIT = [100, 100]


class Weeks:
    """A past with an incident that is open throughout, and each ward's events by week."""

    def __init__(self, wards):
        self.wards, self.categories = wards, {}
        self.incidents = [Incident("drift", "all", "level", week(0), week(0), [], Evidence())]
        self.windows = [Window(week(n), week(n + 1)) for n in range(len(wards[0]))]

    model = None

    recent_scores = Tally.sum([])

    def window_tallies(self, span):
        within = (n for n, each in enumerate(self.windows) if span.start <= each.start < span.end)
        return {self.windows[n]: Tally.sum(self.tally(w, n) for w in self.wards) for n in within}

    def segment_tallies(self, span):
        within = [self.windows.index(window) for window in self.window_tallies(span)]
        return {
            Series.of("ward", str(number)): Tally.sum(self.tally(ward, n) for n in within)
            for number, ward in enumerate(self.wards)
        }

    def tally(self, ward, n):
        return Tally.of([0.2], [ward[n]], rows=1000, day=week(n).toordinal())

    def exact_tally(self, span):
        return None

    def missing_share(self, span):
        return 0.0


@pytest.fixture
def monitor(site):
    site.set(recalibration={"logged": "raw"})
    return site.monitor


def after(monitor, *wards, registry=None, request=None):
    return advance_lifecycle(registry or Registry(), monitor, Weeks(wards), date.max, request)


def committee(number):
    return Approver("the committee", week(number))


@pytest.mark.parametrize(
    ("later", "state"),
    [
        pytest.param([131], "ready", id="wins by 1.5 standard errors"),
        pytest.param([138], "shadow", id="wins by 0.8"),
        pytest.param([147], "rejected", id="loses"),
        pytest.param([143] * 7, "shadow", id="narrowly ahead for 49 days"),
        pytest.param([143] * 8, "rejected", id="narrowly ahead for 56 days"),
        pytest.param([49], "shadow", id="49 events"),
        pytest.param([50], "ready", id="50 events"),
        pytest.param([100] * 6 + [164], "ready", id="lately loses by 1.5"),
        pytest.param([100] * 6 + [177], "rejected", id="lately loses by 2.5"),
    ],
)
def test_later_windows_decide_on_a_requested_candidate(monitor, later, state):
    requested = after(monitor, FIT, request=ProposalRequest())
    assert after(monitor, FIT + later, registry=requested)[1].state == state


@pytest.mark.parametrize(
    ("later", "is_offered"), [([], False), ([126], True), ([135], False), ([49], False)]
)
def test_a_candidate_is_offered_only_if_it_wins_on_later_windows(monitor, later, is_offered):
    records = after(monitor, FIT + later).records
    assert [(each.state, each.fitted_on.end) for each in records] == [
        ("ready", week(2))
    ] * is_offered


def test_a_recalibration_that_would_harm_a_segment_is_declined(monitor):
    registry = after(monitor, [30] * 4, [200] * 4)
    assert not registry.records
    assert "does not affect everyone" in registry.note


def test_a_recalibration_is_fitted_on_the_windows_since_the_error_changed(monitor):
    registry = approve(after(monitor, FIT * 2), monitor, 1, committee(4))
    registry = after(monitor, FIT * 2 + [50] * 3, registry=registry)
    assert registry[2].fitted_on == Window(week(4), week(6))
    assert registry[2].map.apply(0.2) == pytest.approx(0.05, abs=1e-3)


def test_a_rollback_withdraws_the_recalibration_that_was_fitted_on_top(monitor):
    registry = approve(after(monitor, FIT * 2), monitor, 1, committee(4))
    registry = after(monitor, FIT * 2 + [50] * 4, registry=registry)
    assert registry[2].state == "ready"
    registry = roll_back(registry, monitor, committee(8))
    assert [version.state for version in registry.records] == ["retired", "rejected"]


def test_deciding_changes_nothing_that_it_is_given(monitor):
    empty = Registry()
    ready = after(monitor, FIT * 2, registry=empty)
    live = approve(ready, monitor, 1, committee(4))
    assert (empty, ready[1].state) == (Registry(), "ready")
    assert [decision.kind for decision in live.decisions] == ["shadow", "ready", "active"]


def test_a_trial_that_is_put_off_for_people_who_repeat_says_why(monitor, monkeypatch):
    assert "outcomes" not in after(monitor, FIT).note
    monkeypatch.setattr(RepeatEffects, "of", lambda _: RepeatEffects(lasting_repeats=11, gap=28))
    assert "share no outcomes" in after(monitor, [100] * 30).note
    note = after(monitor, [100] * 30, request=ProposalRequest()).note
    assert note.endswith("Earlier rows share outcomes with those that it was fitted on.")
