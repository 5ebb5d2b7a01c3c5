import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from getpass import getuser

import pytest

from prefect_calibration import Recalibration
from prefect_calibration.errors import InputError
from tests.alerts.samples import finding
from tests.recalibration.sites import drifting, load, twice
from tests.report.pages import Report
from tests.site import shift, week


@pytest.fixture
def drifted(site):
    load(site, drifting(12))
    site.set(recalibration={"logged": "raw"})
    return site


def do(site, command, *options):
    result = site.command("recalibration", command, "CONFIG", *options)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(site, command, *options):
    result = site.command("recalibration", command, "CONFIG", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def listed(site):
    return json.loads(do(site, "list", "--json"))


def test_before_the_first_run(drifted):
    assert listed(drifted) == []
    assert "No recalibration has been proposed" in do(drifted, "list")
    assert "No recalibration is live" in refusal(drifted, "export")
    for command in ("propose", "approve", "rollback"):
        assert "never run" in refusal(drifted, command)


@pytest.mark.long
def test_approve_export_and_roll_back(drifted):
    drifted.run()
    shown = do(drifted, "list")
    assert "Benefit before" in shown and "Next: prefect-calibration recalibration approve" in shown

    do(drifted, "approve", "--from", week(10), "--by", "the model committee")
    assert drifted.statuses()[-3:] == ["drift", "ok", "ok"]
    (version,) = listed(drifted)
    assert (version["state"], version["approved_by"]) == ("active", "the model committee")
    assert version["approval"] == "manual"
    age = datetime.now(UTC) - datetime.fromisoformat(version["approved_at"])
    assert timedelta() <= age < timedelta(minutes=10)
    assert Recalibration.from_json(do(drifted, "export")) == drifted.store.active_map()
    with drifted.engine.connect() as connection:
        query = f"SELECT risk, {do(drifted, 'export', '--format', 'sql')} FROM scores"
        risk, corrected = connection.exec_driver_sql(query).first()
    assert corrected == pytest.approx(drifted.store.active_map().apply(risk), abs=1e-9)

    assert "last changed on" in refusal(drifted, "rollback", "--from", week(9))
    do(drifted, "rollback", "--from", week(11))
    assert drifted.statuses()[-3:] == ["drift", "ok", "drift"]
    assert [drifted.store.active_map(week(n)).version for n in (9, 10, 11)] == [None, 1, None]
    (version,) = listed(drifted)
    assert version["live"] == [{"from": str(week(10)), "before": str(week(11))}]
    assert (version["state"], version["changes"][-1]["actor"]) == ("retired", getuser())
    shown = do(drifted, "list")
    assert "2024-03-11 to 2024-03-17" in shown and f"Rolled back by {getuser()}" in shown

    do(drifted, "approve", "--version", 1, "--from", week(11))
    assert drifted.statuses()[-3:] == ["drift", "ok", "ok"]


@pytest.mark.long
def test_rollback_restores_the_previous_version(site):
    load(site, twice())
    site.set(recalibration={"logged": "raw", "approval": "auto"})
    site.run()
    assert "(automatic)" in do(site, "list")
    assert [(each["approval"], each["approved_by"]) for each in listed(site)] == [
        ("auto", None)
    ] * 2
    assert "approval: auto" not in do(site, "list") + do(site, "list", "--json")
    assert "approval: auto" not in site.command("status", "CONFIG", "--json").stdout
    do(site, "rollback")
    assert [version["state"] for version in listed(site)] == ["active", "retired"]
    assert json.loads(do(site, "export"))["version"] == 1
    do(site, "rollback")
    assert "tested while recalibration 1 was live" in refusal(site, "approve", "--version", 2)


@pytest.mark.long
def test_what_makes_no_sense_is_refused(drifted):
    drifted.run(as_of=week(7))
    do(drifted, "propose")
    assert "has not passed its trial. Waiting" in refusal(drifted, "approve")
    assert "has not passed its trial" in refusal(drifted, "export", "--version", 1)
    drifted.run()
    for number in (0, 7):
        assert f"no recalibration {number}" in refusal(drifted, "approve", "--version", number)
    assert f"Give {week(8)} or later" in refusal(drifted, "approve", "--from", week(7))
    assert "in the future" in refusal(drifted, "approve", "--from", "2999-01-01")
    assert "--by" in refusal(drifted, "approve", "--by", " ")
    assert "nothing to roll back" in refusal(drifted, "rollback")
    assert "export it with --version 1" in refusal(drifted, "export")
    drifted.set(recalibration={"logged": None})
    assert "recalibration.logged: set this" in refusal(drifted, "approve")
    assert [version["state"] for version in listed(drifted)] == ["ready"]

    drifted.set(recalibration={"logged": "raw"})
    do(drifted, "approve")
    assert "is active" in refusal(drifted, "approve", "--version", 1)
    drifted.set(recalibration={"logged": "corrected"})
    for command in ("approve", "rollback", "export", "propose"):
        assert "went live with raw" in refusal(drifted, command)


@pytest.mark.long
def test_a_refusal_does_not_wait_for_prefect(drifted):
    drifted.run(as_of=week(7))
    do(drifted, "propose")
    script = (
        "import sys; sys.modules['prefect'] = None\n"
        "from prefect_calibration.cli import main; main()"
    )
    for command, cause in (
        ("approve", "has not passed its trial"),
        ("rollback", "nothing to roll back"),
    ):
        words = [sys.executable, "-c", script, "recalibration", command, drifted.config]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        assert done.returncode == 2 and cause in done.stderr


@pytest.mark.long
def test_the_report_follows_each_decision(drifted):
    def shown():
        return Report((drifted.folder / "out.html").read_text(encoding="utf-8")).text

    drifted.run()
    drifted.set(report="out.html")
    do(drifted, "approve", "--from", week(10))
    assert "Assuming that recalibration 1 is served" in shown() and "Make sure that" not in shown()
    do(drifted, "rollback", "--from", week(12))
    assert "Make sure that the uncorrected model is served from 25 Mar 2024" in shown()
    assert "Nothing." not in shown()


@pytest.mark.long
def test_the_report_shows_a_proposal_whose_alert_did_not_get_out(drifted, monkeypatch):
    monkeypatch.setattr("prefect_calibration.engine.deliver.BACK_OFF_SECONDS", ())
    drifted.set(recalibration={"propose": "manual"})
    drifted.run(as_of=week(8))
    drifted.set(report="out.html", alerts=[{"webhook": "${NEVER_SET}"}])
    drifted.run(as_of=week(8))
    with drifted.store.database.writing(drifted.monitor) as stored:
        stored.outbox.add([finding()], muted=False)
    assert drifted.command("recalibration", "propose", "CONFIG").exit_code == 1
    text = Report((drifted.folder / "out.html").read_text(encoding="utf-8")).text
    assert "Recalibration 1, a new intercept: on trial" in text
    assert "An alert could not be delivered" in text


def test_serving_from_the_wrong_store_is_not_taken_for_no_recalibration(drifted):
    with pytest.raises(InputError, match="never run"):
        drifted.store.active_map()
    drifted.run(as_of=week(5))
    assert drifted.store.active_map().apply(0.3) == 0.3
    drifted.set(name="mortallity")
    with pytest.raises(InputError, match="'mortallity' has never run"):
        drifted.store.active_map()


@pytest.mark.long
def test_an_approval_reaches_the_verdicts_of_earlier_settings(drifted):
    drifted.run()
    drifted.set(drift={"false_alarms_per_year": 0.01})
    drifted.run()
    do(drifted, "approve", "--from", week(10))
    drifted.set(drift=None)
    drifted.run()
    assert drifted.statuses()[-3:] == ["drift", "ok", "ok"]


@pytest.mark.long
def test_a_recalibration_that_was_served_before_its_approval_can_still_be_recorded(site):
    frame = drifting(13)
    load(site, frame)
    site.set(recalibration={"logged": "corrected"})
    site.run(as_of=week(9))
    served = Recalibration.from_json(do(site, "export", "--version", 1)).apply(frame.risk)
    load(site, frame.assign(risk=frame.risk.where(frame["at"] < str(week(9)), served)))
    site.run()
    assert "is rejected. Withdrawn" in refusal(site, "approve", "--version", 1)
    do(site, "approve", "--version", 1, "--from", week(9))
    assert site.statuses()[9:] == ["ok"] * 4


@pytest.mark.long
def test_proposing_by_hand(drifted):
    drifted.set(recalibration={"propose": "manual"})
    assert "recalibration propose" in drifted.run(as_of=week(6)).recalibrations.note
    assert "Waiting for enough data" in do(drifted, "propose")
    drifted.run(as_of=week(8))
    assert listed(drifted) == []
    assert "Waiting for later data" in do(drifted, "propose")
    drifted.run()
    assert "ready" in do(drifted, "propose")
    assert "--force" in refusal(drifted, "propose", "--since", week(9))
    do(drifted, "propose", "--since", week(9), "--force")
    first, second = listed(drifted)
    assert (first["state"], second["state"]) == ("rejected", "shadow")
    assert second["fitted_on"]["from"] == str(week(9))


def test_a_calibrated_model_needs_no_update(site):
    load(site, drifting(8, shift(0, 0)))
    site.run()
    assert "No update is needed" in do(site, "propose")
