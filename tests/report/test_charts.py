from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from prefect_calibration import measure
from prefect_calibration.assessment import privacy
from prefect_calibration.report import charts, timeline
from tests.real_data import real_data


@pytest.fixture
def ax():
    return Figure().add_subplot()


def drawn(ax, label):
    return next(each for each in ax.get_children() if each.get_label() == label)


def measured(name, **options):
    data = pd.read_csv(real_data(f"{name}.csv"))
    return measure(data.outcome, data.prediction, **options)


def test_the_band_stops_where_there_are_no_events(ax):
    random = np.random.default_rng(0)
    risks = random.beta(1, 8, 1000)
    panel = measure(random.random(1000) < risks, risks)
    assert panel.tables["curve"]["upper"][0] > 0.9
    charts.plot_calibration(panel, ax=ax)
    x, y = np.concatenate([path.vertices for path in ax.collections[1].get_paths()]).T
    assert y[x < 0.02].max() < 0.1 and x.max() > 0.4


def test_a_rare_outcome_fills_the_axes(ax):
    panel = measured("flights_rare_large")
    assert charts.plot_calibration(panel, ax=ax) is ax
    deciles = privacy.safe_table(panel, "deciles")
    assert drawn(ax, "Deciles").get_ydata() == pytest.approx(deciles["observed"])
    assert ax.get_xlim() == ax.get_ylim()
    assert 0.7 < deciles["predicted"][-1] / ax.get_xlim()[1] < 1


def test_the_area_under_the_drawn_roc_curve_is_the_auc(ax):
    panel = measured("loans_overfit")
    x, y = drawn(charts.plot_roc(panel, ax=ax), "Model").get_data()
    assert np.trapezoid(y, x) == pytest.approx(panel.metrics["auc"].value, abs=0.005)


@pytest.mark.parametrize(("rows", "points"), [(200, 200), (900, 0)])
def test_regression_has_equal_axes_and_points_only_when_small(ax, rows, points):
    data = pd.read_csv(real_data("house_price_regression.csv"))[:rows]
    panel = measure(data.outcome, data.prediction, kind="regression")
    charts.plot_predicted_actual(panel, ax=ax)
    assert (ax.get_xlim(), ax.get_aspect()) == (ax.get_ylim(), 1)
    assert sum(len(line.get_xdata()) for line in ax.lines if line.get_marker() == "o") == points
    assert len(ax.collections) == (not points)
    x, y = drawn(ax, "Fitted line").get_data()
    assert y == pytest.approx(np.polyval(np.polyfit(data.prediction, data.outcome, 1), x))


@pytest.mark.long
def test_the_names_of_changes_that_come_close_do_not_cover_each_other(ax, eventful_site):
    history = eventful_site.store.history("all")
    days = [history[place].verdict.window.start for place in (3, 4, 4)]
    marks = timeline.Marks(changes=list(zip(days, ["(missing)", "v1", "off"], strict=True)))
    timeline.plot_metric(history, "citl", marks=marks, ax=ax)
    ax.figure.draw_without_rendering()
    places = [text.get_window_extent() for text in ax.texts]
    assert len(places) == 3
    assert not any(a.padded(-2).overlaps(b.padded(-2)) for a, b in combinations(places, 2))


def test_the_timeline_marks_what_happened(ax, eventful_site):
    store = eventful_site.store
    history, reference = store.history("all"), store.reference()["all"]
    incidents = [each for each in store.incidents() if each.segment == "all"]
    timeline.plot_metric(history, "citl", reference, timeline.Marks(incidents), ax=ax)
    for label, status in (("No drift", "ok"), ("Incident open", "drift")):
        values = [r.judged.metrics["citl"].value for r in history if r.verdict.status == status]
        assert list(drawn(ax, label).get_ydata()) == values
    assert drawn(ax, "No drift").get_marker() != drawn(ax, "Incident open").get_marker()
    assert len(drawn(ax, "Not judged").get_paths()) == 2
    assert len(drawn(ax, "Incident").get_paths()) == 1
    band = drawn(ax, "Tolerance").get_data()
    level = reference.metrics["citl"].value
    assert (band.baseline[0], band.values[0]) == pytest.approx((level - 0.2, level + 0.2))
    assert np.nanmax(drawn(ax, "Before correction").get_ydata()) < -0.5


@pytest.mark.parametrize("plot", [timeline.plot_means, timeline.plot_volume])
def test_an_empty_history_says_so(ax, plot):
    assert [text.get_text() for text in plot([], ax=ax).texts] == ["Too little data to draw"]
