"""What the layout promises: a kind of model is one file, and a word has one meaning."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import prefect_calibration
from prefect_calibration import measure
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family, Metric
from prefect_calibration.families.regression import Regression
from prefect_calibration.families.scales import ARRAYS, Link, Scale
from prefect_calibration.stats.step import Step
from tests.site import stream


class Log(Link):
    def line(self, mean, maths=ARRAYS):
        return maths.ln(maths.clip(mean, 1e-12, 1e12))

    def mean(self, line, maths=ARRAYS):
        return maths.exp(line)


class Visits(Regression):
    """Counts, with a link, a scale, a metric and a loss that the package has never heard of."""

    name, link, loss, curvature = "visits", Log(), "surprise", 0.5
    scales = {"probability": Scale("visits", link, 0, 1e6, "a count")}  # noqa: RUF012
    metrics = (*Regression.metrics, "surprise")
    shown = Regression.shown | {"surprise": Metric("Surprise", None, "Sur.", ("Surprise", "Low."))}
    tolerances, mapped = Family.tolerances, Family.mapped

    def measure(self, draft, tally, thresholds, fitted):
        super().measure(draft, tally, thresholds, fitted)
        draft.metric("surprise", self.losses(tally).sum() / tally.weight.sum())

    def information(self, mean):
        return mean

    def losses(self, tally):
        return tally.expected - tally.total * self.line(tally)

    def fit(self, design, tally, offset, ridge=0.0):
        found = np.zeros(design.shape[1])
        for _ in range(25):
            mean = tally.weight * np.exp(offset + design @ found)
            found += np.linalg.solve(design.T * mean @ design, design.T @ (tally.total - mean))
        return found

    def updates(self, tally):
        return [Step(float(np.log(tally.total.sum() / tally.expected.sum())))]


def test_a_new_kind_needs_only_its_family(any_site, monkeypatch):
    monkeypatch.setitem(FAMILIES, "visits", Visits())
    frame = stream(12, 500).eval("risk = risk * 10")
    frame["died"] = np.random.default_rng(0).poisson(frame.risk * np.where(frame.id > 2500, 1.5, 1))
    assert measure(frame.died, frame.risk, kind="visits").metrics["surprise"].value
    any_site.load(frame)
    any_site.set(
        kind="visits", report="r.html", recalibration={"approval": "auto", "logged": "raw"}
    )
    assert "Sur." in any_site.command("run", "CONFIG").stdout
    assert "drift" in any_site.statuses()
    assert "Surprise" in (any_site.folder / "r.html").read_text()
    live = any_site.store.active_map()
    assert live.apply([1, 4]) == pytest.approx([1.5, 6], rel=0.05)
    sql = any_site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    with any_site.engine.connect() as connection:
        score, mapped = connection.exec_driver_sql(f"SELECT risk, {sql} FROM scores").first()
    assert mapped == pytest.approx(live.apply(score))


def test_no_two_classes_share_a_name():
    files = Path(prefect_calibration.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.parse(file.read_text("utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1 and name[0] != "_"] == []
