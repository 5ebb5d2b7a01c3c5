"""Monitors that share settings with `extends`."""

import pytest
import yaml

from prefect_calibration import Monitor
from prefect_calibration.config.locations import find_monitors
from prefect_calibration.errors import InputError
from tests.alerts.conftest import receiver  # noqa: F401
from tests.site import history, run, shift, stream


def write(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(settings))
    return path


def test_mappings_merge_and_everything_else_replaces(site):
    site.set(segments=["a", "b"], owner="Risk", alerts={"url": "${A}", "when": "drift"})
    site.set(window="${NEVER_SET}", drift={"tolerance": {"citl": 0.3}})
    child = write(
        site.folder / "child.yml",
        extends=site.config.name,
        name="child",
        window="day",
        segments=["c"],
        owner=None,
        alerts={"webhook": "${B}"},
        predictions={"table": None, "query": "SELECT 1"},
        drift={"tolerance": {"slope": 0.4}},
    )
    monitor = Monitor.from_file(child)
    assert (monitor.segments, monitor.owner, monitor.predictions.value) == (("c",), None, "risk")
    assert (monitor.drift.tolerance.citl, monitor.drift.tolerance.slope) == (0.3, 0.4)
    assert [(each.url, each.when) for each in monitor.alerts] == [(None, ())]


def test_a_path_starts_at_the_file_that_wrote_it(site, monkeypatch, tmp_path_factory):
    site.load(stream(6))
    monkeypatch.setenv("STORE", "sqlite:///store.db")
    site.set(source="source.db", store="${STORE}", reference={"file": "set.csv"})
    stream(4, seed=1).to_csv(site.folder / "set.csv")
    write(site.folder / "teams/team.yml", extends=f"../{site.config.name}", report="reports/")
    child = write(site.folder / "teams/icu/own.yml", extends="../team.yml", name="own")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    run(child)
    site.run()
    assert history(child) == history(site.config) != []
    assert (site.folder / "teams/reports/own.html").exists()
    assert list(child.parent.iterdir()) == [child]


def test_moving_settings_into_a_shared_file_keeps_the_history(site):
    site.set(quality={"suite": "checks.json"})
    child = write(site.folder / "sub/own.yml", extends=f"../{site.config.name}", name="mortality")
    assert Monitor.from_file(child).fingerprint == site.monitor.fingerprint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "extends: gone.yml"}, r"a\.yml: extends: .*gone\.yml: No such file"),
        ({"a": "extends: b.yml", "b": "extends: ./a.yml"}, r"cycle: .*a\.yml extends .*b\.yml ext"),
        ({"a": "extends: b.yml", "b": "report: r.html"}, "would write the same file"),
        ({"a": "extends: a.yml"}, "cycle"),
        ({"a": "extends: [b.yml]"}, "extends: give the path of one file"),
        ({"a": "extends: b.yml", "b": "x: ["}, r"b\.yml: line 1: not valid YAML"),
        ({"a": "extends: b.yml", "b": "windw: day"}, r"which extends .*b\.yml\): unknown key"),
        ({"a": "extends: b.yml", "b": "name: b"}, "name: this key is required"),
        ({"a": "extends: 0.yml"} | {n: f"extends: {n + 1}.yml" for n in range(12)}, "at most 10"),
    ],
)
def test_a_broken_chain_is_explained(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / f"{name}.yml").write_text(text)
    with pytest.raises(InputError, match=message):
        Monitor.from_file(tmp_path / "a.yml")


def test_a_broken_monitor_alerts_the_destinations_that_it_inherits(site, receiver):  # noqa: F811
    site.set(alerts=[{"webhook": receiver.url()}], owner="Risk")
    child = write(site.folder / "own.yml", extends=site.config.name, name="own", windw="day")
    assert site.command("run", child).exit_code == 2
    (alert,) = receiver.got()
    assert (alert["monitor"], alert["owner"], alert["severity"]) == ("own", "Risk", "failure")


def test_commands_take_a_folder_and_skip_its_shared_file(site, receiver):  # noqa: F811
    site.load(stream(8, 1000, truth=shift(-1.2, 5)))
    site.set(alerts=[{"webhook": receiver.url()}], segments=["site"])
    folder = write(site.folder / "all/shared.yml", **site.settings | {"name": None}).parent
    good = write(folder / "good.yaml", extends="shared.yml", name="good")
    bad = write(folder / "bad.yml", extends="shared.yml", name="bad", kind="binry")
    assert find_monitors([folder]) == find_monitors(sorted(folder.iterdir())) == [bad, good]
    for command in (["validate"], ["alerts", "test"]):
        result = site.command(*command, folder)
        assert result.exit_code == 2
        assert result.stdout.endswith(f"1 of 2 monitors passed. Failed: {bad}.\n")
    assert [each["monitor"] for each in receiver.got()] == ["good"]
