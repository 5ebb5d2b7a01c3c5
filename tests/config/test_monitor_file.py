from datetime import date, timedelta

import pytest

from prefect_calibration import Monitor
from prefect_calibration.config.secrets import resolve_secret
from prefect_calibration.errors import InputError

FIVE_LINES = """\
name: readmission
source: ${WAREHOUSE_URL}
predictions: {table: ml.predictions, id: encounter_id, time: scored_at, value: risk}
outcomes: {table: ml.outcomes, value: readmitted, delay: 30 days}
reference: {from: 2025-01-06, before: 2025-06-30}
"""


def edited(change):
    """The five lines with more added, or with the first text of a pair replaced by the second."""
    return FIVE_LINES + change if isinstance(change, str) else FIVE_LINES.replace(*change)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "monitor.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Monitor.from_file(path)

    return read


def test_five_lines_are_a_monitor(read, tmp_path):
    monitor = read(FIVE_LINES)
    assert monitor.outcomes.delay == timedelta(days=30)
    assert monitor.reference.start == date(2025, 1, 6)
    assert (monitor.window, monitor.predictions.id) == ("week", ("encounter_id",))
    assert monitor.folder == tmp_path


@pytest.mark.parametrize(
    "saved",
    [
        FIVE_LINES.replace("\n", "\r\n").encode(),
        FIVE_LINES.encode("utf-8-sig"),
        FIVE_LINES.encode("utf-16"),
        FIVE_LINES.replace(" ", "\u00a0"),
        (f"# {'long ' * 3000}\n" + FIVE_LINES.replace(" ", "\u202f")).encode("utf-16"),
        f"---\n{FIVE_LINES}\n\nalerts:\nsegments:\n",
        FIVE_LINES.replace("2025-01-06", "'2025-01-06'"),
    ],
)
def test_files_as_editors_save_them(read, saved):
    assert read(saved) == read(FIVE_LINES)


def test_variables_are_filled_in(read, monkeypatch):
    monkeypatch.setenv("MODEL", "a: b # c")
    monkeypatch.setenv("WAREHOUSE_URL", "postgresql://me:hunter2@db/ml")
    monitor = read(FIVE_LINES.replace("readmission", "${MODEL} $${MODEL}"))
    assert monitor.name == "a: b # c ${MODEL}"
    assert resolve_secret(monitor.source, "source") == "postgresql://me:hunter2@db/ml"


def test_an_unset_variable_is_named(read, monkeypatch):
    monkeypatch.delenv("WAREHOUSE_URL", raising=False)
    with pytest.raises(InputError, match="source: the environment variable WAREHOUSE_URL"):
        resolve_secret(read(FIVE_LINES).source, "source")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("windw: day", "unknown key 'windw'. Did you mean 'window'"),
        ("drift: {tolerance: {slop: 1}}", "drift.tolerance: .*Did you mean 'slope'"),
        ("name: again", "line 6: 'name' is given twice"),
        ("window: fortnight", "window: .*'year', not 'fortnight'"),
        ("window: month", "2025-01-06 is in the middle of a month. Use 2025-01-01 or 2025-02-01"),
        ("timezone: Europe/Londn", "Did you mean 'Europe/London'"),
        ("schedule: daily", "not a cron schedule"),
        ("drift: {limits: {auk: {min: 0.7}}}", "Did you mean 'auc'"),
        ("drift: {limits: {auc: {}}}", "at least one of min"),
        ("quality: {max_missing_outcomes: 10}", "from 0% to 100%, not 10"),
        ("segments: [encounter_id]", "ids are never stored"),
        ("recalibration: {approval: auto}", "approval: auto needs logged"),
        ("alerts: [{when: [drift]}]", "exactly one of url, webhook"),
        ("kind: regression\ndrift: {tolerance: {citl: 1}}", "does not apply to a regression"),
        ("until: 01/02/2025", "until: give a date .* such as 2025-01-31, not '01/02/2025'"),
        ("until: 20250106", "until: give a date .* not '20250106'"),
        ("until: 2025-01-06 10:00:00", "until: give a date"),
        (("2025-01-06", "6 Jan 2025"), "reference.from: give a date as year-month-day"),
        ("until: 2025-02-30", "does not exist"),
        ("segments: [a, b", "not valid YAML"),
        ((", delay: 30 days", ""), "outcomes.delay: this key is required"),
        (("30 days", "30"), "a number and a unit"),
        (("id: encounter_id, ", ""), "predictions.id is required"),
        (("2025-06-30", "2024-06-24"), "must be earlier"),
        (("delay: 30 days", "delay: 1 day, time: at, within: 2 days"), "shorter than within"),
    ],
)
def test_a_mistake_is_named(read, change, message):
    with pytest.raises(InputError, match=message):
        read(edited(change))


@pytest.mark.parametrize(
    "line",
    [
        "store: [postgresql://me:hunter2@db]",
        "store: {url: 'postgresql://me:hunter2@db'}",
        "alerts: ['slack://hunter2']",
        "alerts: [{slack://hunter2/a}]",
        "alerts: [{block: 'https://host/hunter2'}]",
        "store: 'postgresql://me:hunter2@db",
    ],
)
def test_no_message_quotes_a_secret(read, line):
    with pytest.raises(InputError) as raised:
        read(FIVE_LINES + line)
    assert "hunter2" not in str(raised.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# padding\n" * 1_000_000, "at most 100,000 bytes"),
        ("a: " + "[" * 40_000, "at most 10 levels"),
        (BOMB, "at most 10,000 values"),
        ("a: &a [*a]", "at most 10,000 values"),
    ],
    ids=["large", "deep", "aliases", "cycle"],
)
def test_absurd_files_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("change", "is_read_anew", "is_judged_anew"),
    [
        ("window: week\nschedule: 0 1 * * *\nreport: r.html", False, False),
        (("30 days", "31 days"), False, False),
        ("drift: {tolerance: {citl: 0.3}}", False, True),
        ("quality: {max_missing_outcomes: 33%}", False, True),
        (("2025-06-30", "2025-07-07"), False, True),
        (("value: risk", "value: newer"), True, True),
        (("value: readmitted", "value: died"), True, True),
        ("kind: regression", True, True),
        ("window: day", True, True),
        ("timezone: Asia/Tokyo", True, True),
        ("segments: [ward]", False, False),
        ("features: [age]", False, False),
        ("decision_thresholds: [0.5]", False, False),
    ],
)
def test_only_settings_that_shape_results_change_the_fingerprint(
    read, change, is_read_anew, is_judged_anew
):
    plain, other = read(FIVE_LINES), read(edited(change))
    assert (other.data_fingerprint != plain.data_fingerprint) == is_read_anew
    assert (other.fingerprint != plain.fingerprint) == is_judged_anew


def test_a_linked_file_keeps_the_links_folder(tmp_path):
    release = tmp_path / "release-2"
    release.mkdir()
    (release / "monitor.yml").write_text(FIVE_LINES)
    (tmp_path / "monitor.yml").symlink_to(release / "monitor.yml")
    assert Monitor.from_file(tmp_path / "monitor.yml").folder == tmp_path
