"""Each destination hears of its own segments, and a broken file is told of once."""

from contextlib import nullcontext

import pytest

from prefect_calibration.core.findings import MONITOR_TOPIC, Finding
from prefect_calibration.errors import InputError
from tests.alerts.samples import finding
from tests.alerts.test_outbox import deliver, queue, waiting
from tests.site import run, shift, stream


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_calibration.engine.job.prefect_home", lambda: tmp_path / "home")


def test_each_hospital_hears_of_its_own_with_a_link_to_the_report(site, receiver, caplog):
    link = "https://example.org/_models/mortality.html"
    site.load(stream(10, 1000, truth=shift(-1.2, 6)))
    asked = {"/north": ["site = North"], "/south": ["site=south", "all"], "/west": ["site=west"]}
    alerts = [{"webhook": receiver.url(path), "segments": names} for path, names in asked.items()]
    site.set(segments=["site"], alerts=alerts, report_url=link, recalibration={"propose": "manual"})
    site.run()
    (north,), (south,) = receiver.got("/north"), receiver.got("/south")
    assert north["title"] == "mortality: Calibration drift in site=north"
    assert "south" not in str(north)
    assert [each["segment"] for each in south["findings"]] == ["all", "site=south"]
    assert f"\n\nReport: {link}\n\n" in north["text"]
    assert north["report_url"] == link
    assert not receiver.tries("/west")
    (warning,) = [line for line in caplog.messages if line.startswith("alerts.")]
    assert warning.startswith("alerts.2.segments: there is no segment 'site=west' so far")


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([{"segments": ["site=a"]}], ["drift site=a", "no_data site=a"]),
        ([{"segments": ["site=a"], "when": ["drift", "failed"]}], ["drift site=a", MONITOR_TOPIC]),
        (
            [{"segments": ["site=a"], "when": ["no_data"]}, {"segments": ["site=ab"]}],
            ["drift site=ab", "no_data site=a"],
        ),
    ],
)
def test_segments_and_when_both_apply(site, receiver, entries, expected):
    site.set(segments=["site"], alerts=[{"webhook": receiver.url(), **each} for each in entries])
    queue(site, *(finding(segment=name) for name in ("all", "site=a", "site=ab")))
    queue(
        site,
        finding("opened", "no_data", "site=a"),
        Finding(MONITOR_TOPIC, "failed", {"text": "No."}),
    )
    assert deliver(site) == []
    assert [each["topic"] for each in receiver.got()[0]["findings"]] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alerts": [{"url": "x", "segments": ["sight=a"]}]}, "0.segments.*Did you mean 'site'"),
        ({"alerts": [{"url": "x", "segments": "north"}]}, "COLUMN=VALUE"),
        ({"report_url": "https://me:hunter2@example.org/"}, "report_url: .*no user or password"),
        ({"report_url": "report.html"}, "report_url: give a link"),
    ],
)
def test_a_mistake_is_named(site, change, message):
    site.set(segments=["site"], **change)
    with pytest.raises(InputError, match=message):
        _ = site.monitor


def run_broken(site, text, *options):
    path = site.config
    path.write_text(path.read_text() + text)
    result = site.command("run", path, *options)
    assert result.exit_code == 2
    return result


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("windw: day\n", "unknown key 'windw'"),
        ("features: [a, b\n", "not valid YAML"),
        ("timezone: ${NO_SUCH_VARIABLE}\n", "NO_SUCH_VARIABLE is not set"),
        ("notes: 2025-02-30\n", "does not exist"),
        ("name: mortality\n", "given twice"),
    ],
)
@pytest.mark.parametrize("has_run", [True, False])
def test_a_broken_file_is_told_once_and_so_is_its_repair(site, receiver, text, said, has_run):
    site.load(stream(5))
    site.set(alerts=[{"webhook": receiver.url()}])
    if has_run:
        site.run()
    run_broken(site, text, "--no-alerts")
    assert not receiver.requests
    run_broken(site, text)
    run_broken(site, text)
    assert said in receiver.got()[0]["text"]
    site.run()
    assert receiver.events() == [["failed"], ["recovered"]]


def test_the_store_remembers_a_broken_file_where_the_disk_is_thrown_away(any_site, receiver):
    any_site.load(stream(5))
    any_site.set(alerts=[{"webhook": receiver.url()}])
    any_site.run()
    before = any_site.stored("settings")
    run_broken(any_site, "windw: day\n")
    run_broken(any_site, "windw: day\n")
    assert receiver.events() == [["failed"]]
    assert not (any_site.folder / "home").exists()
    assert any_site.stored("settings").equals(before)


@pytest.mark.long
@pytest.mark.parametrize("is_hidden", [False, True])
def test_one_bad_destination_loses_nothing_and_the_others_hear(site, receiver, is_hidden):
    site.load(stream(5))
    good, bad = {"webhook": receiver.url()}, {"webhook": receiver.url("/other")}
    site.set(alerts=[good, bad])
    site.run()
    receiver.script["/other"] = [500]
    queue(site, finding())
    deliver(site)
    site.set(alerts=[good] if is_hidden else [good, bad | {"when": ["drft"]}])
    for _ in range(2):
        run_broken(site, f"alerts: [{bad}]" if is_hidden else "")
    assert receiver.events() == [["opened"], ["failed"]]
    site.set(alerts=[good, bad])
    assert [each.destination for each in waiting(site)] == ["alerts.1.webhook"]


@pytest.mark.parametrize("mistake", [{"windw": "day"}, {"source": "${NEVER_SET}"}])
def test_serve_tells_once_of_what_keeps_it_from_starting(site, receiver, monkeypatch, mistake):
    if "source" in mistake:
        monkeypatch.setattr("prefect_calibration.flows.serve.configured_url", lambda: "set")
        monkeypatch.setattr("prefect_calibration.flows.serve.checked_server", nullcontext)
    site.load(stream(5))
    site.set(alerts=[{"webhook": receiver.url()}])
    good = site.settings.copy()
    site.set(**mistake)
    assert [site.command("serve", "CONFIG").exit_code for _ in range(2)] == [2, 2]
    site.settings = good
    site.run()
    assert receiver.events() == [["failed"], ["recovered"]]


@pytest.mark.slow
def test_a_flow_tells_of_a_broken_file_once(site, receiver):
    site.load(stream(5))
    site.set(alerts=[{"webhook": receiver.url()}])
    for _ in range(2):
        run_broken(site, "windw: day\n", "--prefect")
    assert site.command("run", "CONFIG", "--prefect").exit_code == 0
    run(site.config)
    assert receiver.events() == [["failed"], ["recovered"]]
