"""Further score columns on the same rows."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit

from prefect_calibration import Monitor, measure
from prefect_calibration.core.windows import ALL_TIME
from tests.alerts.conftest import receiver  # noqa: F401
from tests.site import history, shift, stream, week


def test_a_challenger_is_measured_and_changes_no_verdict(site):
    frame = stream()
    frame["other"] = np.where(frame["id"] % 5 == 0, np.nan, frame["risk"] / 3)
    site.load(frame)
    site.run()
    before, fingerprint = history(site.config), site.monitor.fingerprint
    site.set(predictions={"challengers": ["other"]})
    status = site.run()

    assert site.monitor.fingerprint == fingerprint
    assert not status.open_incidents
    assert [{**each, "revision": 1} for each in history(site.config)] == before
    scored = frame.dropna()
    pooled = site.store.pooled(ALL_TIME, "challenger other / all")
    assert pooled.rows == len(scored)
    expected = measure(scored["died"], scored["other"]).metrics["oe_ratio"].value
    assert pooled.metrics["oe_ratio"].value == pytest.approx(expected)


def rivals(weeks=8):
    """The champion is far too low from the start, and `other` is right where it scores."""
    frame = stream(weeks, truth=shift(1.2, 0))
    frame["other"] = np.where(frame["id"] % 5, expit(logit(frame["risk"]) + 1.2), np.nan)
    frame["worse"] = frame["risk"] / 4
    frame["heft"] = 1 + frame["id"] % 3
    return frame


def compared(site, *words):
    return json.loads(site.command("compare", "CONFIG", "--json", *words).stdout)["challengers"]


def test_an_exclusion_is_named_if_it_leaves_nothing_to_compare(site):
    site.load(rivals())
    exclusion = {"from": week(5), "before": week(8), "segment": "site=north", "why": "A fault"}
    site.set(predictions={"challengers": ["other"]}, segments=["site"], exclude=[exclusion])
    site.run()
    said = site.command("compare", "CONFIG", "--from", week(5)).stdout
    assert "outside the windows that have an exclusion" in " ".join(said.split())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["binary", "regression", "rate"])
def test_the_database_finds_the_differences_that_measure_finds(any_site, kind):
    site, frame = any_site, rivals(5)
    frame.loc[:3, "other"] = [0, 1, 1e-300, 0.1] if kind == "binary" else [1e-3, 1, 1, 0.1]
    site.load(frame)
    site.set(kind=kind, reference="perfect", recalibration={"propose": "manual"})
    site.set(predictions={"challengers": ["other"], "weight": "heft"})
    site.run()

    found = compared(site)["other"]
    columns = {"challenger": frame["other"], "weight": frame["heft"]}
    expected = measure(frame["died"], frame["risk"], kind=kind, **columns).challengers["other"]
    assert (found["rows"], found["not_scored"]) == (1600, 400)
    ranking = found["difference"].pop(site.monitor.family.discrimination_metric)
    assert ranking["value"] is None and "99% of the rows" in ranking["reason"]
    for name, estimate in found["difference"].items():
        assert estimate["value"] == pytest.approx(expected.difference[name].value, rel=1e-6), name
        assert estimate["se"] >= expected.difference[name].se * (1 - 1e-6), name
    assert found["difference"].keys() == expected.difference.keys() - {"auc"}


def test_compare_gives_the_difference_in_auc(site):
    frame = stream(5)
    noise = np.random.default_rng(1).normal(size=len(frame))
    site.load(frame.assign(other=expit(logit(frame.risk) + noise).round(3)))
    site.set(reference="perfect", predictions={"challengers": ["other"]})
    site.run()
    aucs = [
        measure(frame.died, score).metrics["auc"].value
        for score in (expit(logit(frame.risk) + noise), frame.risk)
    ]
    found = compared(site)["other"]["difference"]["auc"]["value"]
    assert found == pytest.approx(aucs[0] - aucs[1], abs=1e-3) and found < -0.02
    assert "AUC" in site.command("compare", "CONFIG").stdout


@pytest.mark.long
def test_a_better_challenger_is_announced_once_to_those_who_ask(site, receiver):  # noqa: F811
    site.load(rivals(12))
    hooks = [
        {"webhook": receiver.url(f"/{word}"), "when": [word]} for word in ("challenger", "drift")
    ]
    site.set(predictions={"challengers": ["other", "worse"]}, alerts=hooks)
    site.set(recalibration={"propose": "manual"})
    for number in (3, 10, 11, 12):
        site.run(as_of=week(number))

    (alert,) = receiver.got("/challenger")
    assert [each["challenger"] for each in alert["findings"]] == ["other"]
    assert not receiver.got("/drift")
    assert [each["verdict"] for each in compared(site).values()] == ["better", "worse"]
    early = compared(site, "--before", week(3))["other"]
    assert (early["verdict"], early["rows"]) == ("unknown", 960)
    last = site.command("compare", "CONFIG").stdout.splitlines()[-1]
    assert last.startswith("worse is worse than the champion")


@pytest.mark.long
@pytest.mark.parametrize("rescale", [lambda x: x * 4, lambda x: x * 100 + 2, lambda _: "high"])
def test_a_challenger_on_another_scale_gets_no_verdict(site, rescale):
    frame = rivals()
    site.load(frame.assign(other=rescale(frame["other"])))
    site.set(predictions={"challengers": ["other"]}, recalibration={"propose": "manual"})
    site.run()
    found = compared(site)["other"]
    assert found["verdict"] == "unknown"
    assert "of its scores are not" in found["sentence"]


def test_a_win_over_an_earlier_champion_says_so_and_lost_labels_restart_nothing(site):
    frame = rivals()
    number = np.repeat(np.arange(8), 400)
    frame["model"] = np.where(number < 6, "v1", "v2")
    frame.loc[(number == 3) & (frame["id"] % 10 == 0), "model"] = None
    frame.loc[number >= 6, "other"] = np.nan
    site.load(frame)
    site.set(predictions={"challengers": ["other"], "version": "model"})
    site.set(recalibration={"propose": "manual"})
    site.run()
    found = compared(site)["other"]
    assert (found["verdict"], found["rows"]) == ("better", 6 * 320)
    assert found["sentence"].endswith("; that was before model version v2 came into use.")


def test_the_outcome_is_no_challenger():
    settings = {"name": "m", "source": "sqlite://", "outcomes": {"value": "died", "delay": "1 day"}}
    settings["predictions"] = {"table": "t", "time": "at", "value": "risk", "challengers": ["Died"]}
    with pytest.raises(ValueError, match="'died' is the outcome"):
        Monitor(**settings)


@pytest.mark.parametrize(
    ("challengers", "words", "cure"),
    [
        ([], [], "nothing to compare. Set predictions.version"),
        (["risk"], [], "is the score itself"),
        (["other", "OTHER"], [], "listed twice"),
        (["other"], ["--from", "2024-01-03"], "Use 2024-01-01 or 2024-01-08"),
    ],
)
def test_bad_input_to_compare_gets_a_cure(site, challengers, words, cure):
    site.set(predictions={"challengers": challengers})
    result = site.command("compare", "CONFIG", *words)
    assert result.exit_code == 2
    assert cure in result.stderr


def test_versions_and_challengers_are_read_from_a_file(site):
    frame = rivals()
    frame["model"] = np.where(frame["at"] < str(week(6)), 1, 2)
    frame.to_parquet(site.folder / "rows.parquet")
    predictions = {"table": None, "version": "model", "challengers": ["other"]}
    site.set(source="rows.parquet", predictions=predictions, outcomes={"table": None})
    site.set(until=week(8), recalibration={"propose": "manual"})
    site.run()
    found = json.loads(site.command("compare", "CONFIG", "--json").stdout)
    assert {name: each["rows"] for name, each in found["versions"].items()} == {"1": 2400, "2": 800}
    # The comparison starts afresh with the new champion.
    assert found["challengers"]["other"]["rows"] == 640


@pytest.mark.long
@pytest.mark.parametrize("kind", ["binary", "regression", "rate"])
def test_a_challenger_that_equals_the_champion_differs_by_zero(site, kind, tmp_path):
    frame = stream()
    site.load(frame.assign(other=frame["risk"]))
    site.set(kind=kind, predictions={"challengers": ["other"]})
    site.run()
    found = compared(site)["other"]
    assert {each["value"] for each in found["difference"].values()} == {0}
    assert found["verdict"] == "unknown"
    assert site.command("report", "CONFIG", "-o", tmp_path / "report.html").exit_code == 0


def test_a_threshold_that_neither_model_reaches_differs_by_zero(site):
    frame = stream()
    site.load(frame.assign(risk=frame["risk"] / 4, other=frame["risk"] / 5))
    site.set(predictions={"challengers": ["other"]})
    site.run()
    difference = compared(site)["other"]["difference"]
    assert difference["net_benefit_at_0.3"]["value"] == 0 < difference["log_loss"]["value"]
