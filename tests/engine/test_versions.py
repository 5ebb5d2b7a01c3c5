"""A model that is replaced: each version is judged on its own rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from prefect_calibration.errors import InputError
from tests.alerts.conftest import receiver  # noqa: F401
from tests.site import shift, stream, week

FAULT = 1.0


def retrained(weeks, arrives, *, rows=400, correction=FAULT, drifts=5, seed=0):
    """Outcomes become likelier in the week `drifts`. v2 scores the rows where `arrives` holds."""
    frame = stream(weeks, rows, truth=shift(FAULT, drifts), seed=seed)
    frame["week"] = np.repeat(np.arange(weeks), rows)
    is_new = frame.eval(arrives)
    frame["model"] = np.where(is_new, "v2", "v1")
    frame["risk"] = expit(logit(frame["risk"]) + correction * is_new).round(5)
    return frame


def load(site, frame, **settings):
    site.load(frame)
    site.set(
        predictions={"version": "model"}, **{"recalibration": {"propose": "manual"}} | settings
    )


def test_a_new_version_ends_the_incident_and_is_judged_on_its_own_rows(any_site):
    site = any_site
    load(site, retrained(22, "week >= 10"))
    status = site.run()

    (incident,) = site.store.incidents()
    assert (incident.kind, incident.segment, incident.closed) == ("drift", "v1 / all", week(10))
    assert (incident.evidence.version, incident.evidence.replaced_by) == ("v1", "v2")
    assert not status.open_incidents
    assert len(site.statuses("v1 / all")) == 10
    assert site.statuses() == site.statuses("v1 / all") + site.statuses("v2 / all")
    own = site.store.history("v2 / all")
    assert [bool(each.verdict.details.get("stated")) for each in own] == [True] * 8 + [False] * 4
    assert {(each.to_dict()["segment"], each.to_dict()["version"]) for each in own} == {
        ("all", "v2")
    }


def test_a_version_that_is_wrong_from_its_start_keeps_one_incident(site):
    load(site, retrained(22, "week >= 10", correction=0))
    (incident,) = site.run().open_incidents
    assert (incident.kind, incident.segment) == ("miscalibrated", "v2 / all")
    assert incident.opened <= week(11)
    assert len(site.store.incidents()) == 2
    assert set(site.statuses()[-10:]) == {"miscalibrated"}


def told(site, subject):
    findings = site.stored("findings")
    return [each for each in findings["details"] if each.get("kind") == subject]


@pytest.mark.long
@pytest.mark.parametrize(("correction", "is_mended"), [(FAULT, True), (0.0, False)])
def test_people_hear_once_whether_the_new_version_fixed_the_fault(site, correction, is_mended):
    load(site, retrained(16, "week >= 8", correction=correction))
    for number in (8, 9, 14, 16):
        site.run(as_of=week(number))

    (said,) = told(site, "version")
    assert said["is_mended"] == is_mended
    assert not told(site, "no_data")
    assert site.command("compare", "CONFIG").stdout.splitlines()[-1] == said["text"]


@pytest.mark.long
def test_a_roll_out_ends_each_hospitals_incident_in_turn_and_a_rollback_is_judged_afresh(site):
    frame = retrained(15, "(week >= 8 and site == 'north' or week >= 10) and week < 13", rows=800)
    frame.loc[frame["week"].between(10, 12) & (frame["id"] % 400 == 0), "model"] = "v1"
    load(site, frame, segments=["site"], report="report.html")
    site.run()

    found = {(each.segment, each.closed) for each in site.store.incidents()}
    first = {("v1 / site=north", week(8)), ("v1 / site=south", week(10)), ("v1 / all", week(10))}
    assert found == first | {(name, None) for name, _ in first}
    assert all(each.since >= week(13) for each in site.store.status().open_incidents)
    both = site.store.history("all")[9].verdict
    assert (both.status, both.details["versions"]) == ("drift", {"v1": "drift", "v2": "ok"})
    assert "Each version of the model is judged" in (site.folder / "report.html").read_text()


@pytest.mark.long
def test_a_recalibration_corrects_its_own_version_alone_and_is_retired_with_it(site, receiver):  # noqa: F811
    frame = retrained(17, "week >= 13 and site == 'north' or week >= 15", rows=600)
    frame["model"] = frame["model"].replace("v1", "v'1")
    site.load(frame)
    site.set(recalibration={"approval": "auto", "logged": "raw"})
    site.run(as_of=week(13))
    # The column is named only now, when the recalibration is already live.
    site.set(predictions={"version": "model"})
    with pytest.raises(InputError, match="Run the monitor first"):
        site.store.active_map(version="v2")
    site.run(as_of=week(15))

    store = site.store
    live = store.active_map(version="v'1")
    assert live.steps
    assert not store.active_map(version="v2").steps
    with pytest.raises(InputError, match=r"active_map\(version="):
        store.active_map()
    rows = frame[frame["week"] == 14]
    served = np.where(rows["model"] == "v2", rows["risk"], live.apply(rows["risk"]))
    sql = site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    exported = pd.read_sql(f"SELECT {sql} FROM scores WHERE week = 14 ORDER BY id", site.engine)
    assert exported.iloc[:, 0].to_numpy() == pytest.approx(served)
    judged = store.history("all")[-1].judged.metrics["mean_prediction"].value
    assert judged == pytest.approx(served.mean(), rel=1e-3)
    assert not any(each.corrected for each in store.history("v2 / all"))

    site.set(alerts=[{"webhook": receiver.url(), "when": ["ready"]}])
    assert not site.run().open_incidents
    site.run()
    (alert,) = receiver.got()
    assert alert["title"].endswith("A recalibration is retired")
    assert "What to do: Stop applying any copy" in alert["text"]
    (retired,) = site.store.recalibrations().records
    assert (retired.state, retired.live[0][1]) == ("retired", week(15))


def test_without_versions_a_jump_under_a_live_recalibration_suggests_a_new_model(site):
    site.load(retrained(15, "week >= 13", rows=600))
    site.set(recalibration={"approval": "auto", "logged": "raw"}, until=None)
    site.set(outcomes={"delay": "14 days"})
    site.run(as_of=week(13))
    (jump,) = (each for each in site.run(as_of=week(15)).open_incidents if each.kind == "shift")
    assert jump.evidence.may_be_replaced


def test_a_null_version_is_missing_and_too_many_are_refused(site):
    frame = retrained(6, "week >= 3", rows=1500)
    frame.loc[frame["model"] == "v1", "model"] = None
    frame["run"] = frame["id"]
    load(site, frame)
    site.run()
    assert {each.series.version for each in site.store.history()} == {None, "(missing)", "v2"}
    for column, cure in (("run", "changes only when the model does"), ("mode", "'model'")):
        site.set(predictions={"version": column})
        with pytest.raises(InputError, match=rf"predictions\.version: .*{cure}"):
            site.run()


@pytest.mark.long
def test_a_model_that_is_retrained_daily_is_not_stopped_by_its_old_versions(site):
    frame = stream(30, 210)
    load(site, frame.assign(model=frame["at"].dt.strftime("m%j")))
    site.run()
    assert len({each.series.version for each in site.store.history()} - {None}) > 200
