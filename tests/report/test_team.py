"""Many monitors at once: `status`, Prometheus and the site."""

import html
import json
import re
import shutil
import subprocess
from datetime import date

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from prefect_calibration import Store
from prefect_calibration.cli import main
from tests.report.fleet import fleet
from tests.report.pages import SCRIPT, Report
from tests.site import needs, stream, week

AWKWARD = 'a "b" \\ ../<i>'


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    files = fleet(folder, 9, weeks=7, rows=700)
    text = files[0].read_text()
    (folder / "typo.yml").write_text(text + "segmnts: x")
    (folder / "junk.db").write_text("notes " * 200)
    junk = text.replace("store.db", "junk.db").replace("readmission 1", json.dumps(AWKWARD))
    (folder / "junk.yml").write_text(junk)
    return [*files, folder / "typo.yml", folder / "junk.yml"]


@pytest.mark.long
def test_a_line_for_each_monitor_worst_first(configs):
    result = command("status", *configs, configs[0], "--json")
    rows = {row["monitor"]: row for row in json.loads(result.stdout)}
    assert result.exit_code == 2
    assert [row["state"] for row in rows.values()] == [
        *("unreadable", "unreadable", "failed", "stopped", "drift", "drift", "bad_data", "new"),
        *("ok", "ok", "ok"),
    ]
    assert "segmnts" in rows["typo.yml"]["cause"] and "junk.db" in rows[AWKWARD]["cause"]
    assert "no table 'results'" in rows["falls 9"]["cause"]
    assert rows["falls 9"]["since"] == rows["falls 9"]["last_run"]["started_at"][:10]
    assert rows["kidney injury 5"]["since"] == str(week(8))
    assert rows["readmission 1"]["since"] == str(week(4))
    one = json.loads(command("status", configs[1], "--json").stdout)
    assert one.items() < rows["sepsis 2"].items() and "state" not in one
    _, *lines = command("status", *configs).stdout.splitlines()
    for line, (name, row) in zip(lines, rows.items(), strict=True):
        assert line.removeprefix(name).split()[:2] == [row["state"], row["since"] or "-"]


@pytest.mark.parametrize(("schedule", "state"), [("0 6 * * *", "stopped"), ("0 6 29 2 *", "new")])
def test_a_missed_schedule_is_seen_before_any_window_is_due(site, schedule, state):
    site.load(stream(1, 50))
    site.set(schedule=schedule, until=None, outcomes={"delay": "36000 days"})
    site.run()
    with site.store.database.connector.engine.begin() as connection:
        began = date.fromordinal(date.today().toordinal() - 3)
        connection.exec_driver_sql(f"UPDATE calibration_runs SET started_at = '{began} 07:00:00'")
    rows = json.loads(command("status", site.config, "absent.yml", "--json").stdout)
    is_leap_day_near = date.today().strftime("%m-%d") in ("03-01", "03-02")
    assert rows[1]["state"] == state or is_leap_day_near


def test_monitors_share_a_store_on_any_database(any_site):
    any_site.load(stream(5, 700))
    any_site.run()
    first = any_site.config
    any_site.set(name="second", outcomes={"table": "absent"})
    any_site.command("run", "CONFIG")
    failed, calm = json.loads(command("status", first, any_site.config, "--json").stdout)
    assert (failed["state"], failed["since"]) == ("failed", failed["last_run"]["started_at"][:10])
    assert (calm["state"], calm["since"]) == (calm["status"], str(week(4)))


def test_prometheus_has_every_monitor_and_no_small_group(configs):
    result = command("status", *configs, "--prometheus")
    samples = {
        (sample.name.removeprefix("calibration_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(result.stdout)
        for sample in family.samples
    }
    latest = Store(configs[0]).status().latest
    assert result.exit_code == 0
    assert samples["state", AWKWARD, "unreadable"] == samples["state", "drift", "sepsis 2"] == 1
    assert samples["open_incidents", "drift", "sepsis 2"] == 1
    for name in ("auc", "ppv_at_0.2"):
        assert (
            samples["metric", "all", name, "readmission 1"] == latest[0].panel.metrics[name].value
        )
    (isle,) = [each for each in latest if each.segment == "site=isle"]
    assert 0 < isle.panel.rows < 10
    assert not [key for key in samples if {"site=isle", "readmission 1"} <= set(key)]


def test_promtool_accepts_it(configs):
    needs(shutil.which("promtool"), "promtool is not on the PATH")
    text = command("status", *configs, "--prometheus").stdout
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


@pytest.mark.long
def test_names_stay_text_and_get_pages_of_their_own(site, tmp_path):
    files = []
    for number, name in enumerate(["a b", "A/B", "a-b", "a-b", "index", "../東京", SCRIPT]):
        site.set(name="plain")
        files.append(tmp_path / f"{number}.yml")
        files[-1].write_text(site.config.read_text().replace("plain", json.dumps(name)))
    assert command("report", *files, "-o", tmp_path / "out").exit_code == 0
    index = Report((tmp_path / "out/index.html").read_text("utf-8"))
    links = [a["href"] for a in index.all("a") if not a["href"].startswith("#")]
    assert sorted([*links, "index.html"]) == sorted(p.name for p in (tmp_path / "out").iterdir())
    assert len(links) == 7 and SCRIPT in index.text and not index.all("script")
    assert "None of" not in index.text


@pytest.mark.long
def test_only_what_changed_is_drawn_again(site, configs, tmp_path):
    site.load(stream(2, 100))
    site.run(as_of=week(1))
    words = "report", site.config, configs[6], configs[-1], "-o", tmp_path / "out"

    def written():
        result = command(*words)
        assert result.exit_code == 2
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}

    first = written()
    assert written() == first
    site.run()
    assert {name for name, _ in written().items() - first.items()} == {
        "index.html",
        "mortality.html",
    }
    index = (tmp_path / "out/index.html").read_text("utf-8")
    assert "Cannot be read" in index and "junk.db" not in index


@pytest.mark.long
@pytest.mark.parametrize("number", [1, 2, 5], ids=["drift", "in a segment", "bad data"])
def test_the_index_and_status_quote_what_the_report_leads_with(configs, tmp_path, number):
    config = configs[number]
    _, row = json.loads(command("status", config, "absent.yml", "--json").stdout)
    command("report", config, "-o", tmp_path)
    index, page = sorted(tmp_path.iterdir(), key=lambda path: path.name != "index.html")
    assert row["cause"] in Report(index.read_text("utf-8")).text
    finding = re.search('class="finding">(.*)</p>', page.read_text("utf-8"))[1]
    assert html.unescape(finding).startswith(row["cause"])


def test_a_site_overwrites_nothing_that_is_not_a_report(configs, tmp_path):
    (tmp_path / "index.html").write_text("ours")
    for output, said in ((tmp_path, "is not a report"), (tmp_path / "a.html", "needs a folder")):
        result = command("report", *configs, "-o", output)
        assert result.exit_code == 2 and said in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["ours"]


def test_a_damaged_history_hides_no_other_monitor(site, configs, tmp_path):
    site.load(stream(2, 100))
    site.run()
    with site.store.database.connector.engine.begin() as connection:
        connection.exec_driver_sql(
            f"UPDATE calibration_tallies SET panel = x'00' WHERE window_start = '{week(0)}'"
        )
    assert command("report", site.config, configs[6], "-o", tmp_path / "out").exit_code == 1
    text = Report((tmp_path / "out/index.html").read_text("utf-8")).text
    assert "mortality Cannot be read" in text and "readmission 7 Not judged" in text
