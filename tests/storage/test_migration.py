"""The frozen store of format 0001 on each database, also when its migration is cut short."""

import json
import signal
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from importlib import import_module
from itertools import count
from uuid import uuid4

import pytest
import sqlalchemy as sa
import yaml
from alembic import command
from alembic.config import Config

from prefect_calibration import Store
from prefect_calibration.errors import InputError
from prefect_calibration.storage.tables import history_keys, metadata
from tests.faults.processes import PROCESSES, kill_at
from tests.site import run
from tests.storage.test_frozen import assert_holds, contents, folder  # noqa: F401


@pytest.fixture
def old(any_site, folder):  # noqa: F811
    """The frozen monitors, on a copy of their store in the site's database."""
    frozen = sa.create_engine(f"sqlite:///{folder}/store.db", poolclass=sa.NullPool)
    if any_site.engine.name != "sqlite":
        config = Config()
        config.set_main_option("script_location", "prefect_calibration.storage:migrations")
        tables = sa.MetaData()
        tables.reflect(frozen, only=lambda name, _: name != "calibration_version")
        with any_site.engine.begin() as target, frozen.connect() as source:
            config.attributes["connection"] = target
            command.upgrade(config, "0001")
            for table in tables.sorted_tables:
                if rows := source.execute(table.select()).mappings().all():
                    target.execute(table.insert(), rows)
        for file in folder.glob("*.yml"):
            settings = yaml.safe_load(file.read_text()) | {"store": any_site.settings["store"]}
            file.write_text(yaml.safe_dump(settings))
    return folder


def assert_whole(folder):  # noqa: F811
    frozen = json.loads((folder / "contents.json").read_text())
    assert_holds({name: contents(folder / name) for name in frozen}, frozen)


def opened_with(config, before_each):
    numbers = count()

    def hook(statement, **_):
        before_each(next(numbers), statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", hook, named=True)
    try:
        return Store(config)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", hook)


def fail_at(chosen, number, statement):
    if number == chosen:
        raise InterruptedError


@pytest.mark.long
def test_it_is_whole_however_often_the_migration_is_cut_short(old):
    for tries, chosen in enumerate(count(3, 7)):  # noqa: B007
        with suppress(InterruptedError):
            opened_with(old / "mortality.yml", partial(fail_at, chosen))
            break
    assert tries > 10
    assert_whole(old)


@pytest.mark.slow
def test_it_is_whole_after_a_kill(old):
    for chosen in (15, 40, 80):
        kill = partial(kill_at, chosen, 0)
        process = PROCESSES.Process(target=opened_with, args=(old / "mortality.yml", kill))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert_whole(old)


def test_nothing_is_revised_or_announced_again(old):
    store = Store(old / "mortality.yml")
    before = store.history(), store.incidents(), store.recalibrations()
    with store.open() as stored:
        told = stored.outbox.latest_findings()
    run(store.monitor, as_of=before[0][-1].verdict.window.end)
    assert (store.history(), store.incidents(), store.recalibrations()) == before
    assert len({incident.id for incident in before[1]}) == len(before[1]) > 0
    with store.open() as stored:
        assert stored.outbox.latest_findings() == told
    store = Store(old / "regression.yml")
    with store.open() as stored:
        announced = {
            finding.details.get("id") for finding in stored.outbox.latest_findings().values()
        }
    assert {incident.id for incident in store.status().open_incidents} <= announced


@pytest.mark.parametrize(("reference_start", "carries_on"), [("01", "latest"), ("08", "own")])
def test_of_two_histories_the_latest_carries_on_unless_it_lost_the_reference(
    folder,  # noqa: F811
    reference_start,
    carries_on,
):
    store = Store(folder / "mortality.yml")
    settings = metadata.tables["calibration_settings"]
    with store.database.connector.engine.begin() as connection:
        own = connection.execute(settings.select().filter_by(monitor="mortality")).one()._asdict()
        latest = own | {
            "fingerprint": "latest",
            "settings": own["settings"] | {"segments": []},
            "reference_start": date.fromisoformat(f"2024-01-{reference_start}"),
            "last_run_at": own["last_run_at"] + timedelta(days=1),
        }
        connection.execute(settings.insert(), latest)
        found = history_keys(connection, store.monitor)["fingerprint"]
    assert found == {"own": own["fingerprint"], "latest": "latest"}[carries_on]


def test_the_views_hold_every_row_of_the_tables_that_they_replace(old, any_site):
    engine = sa.create_engine(f"sqlite:///{old}/store.db", poolclass=sa.NullPool)
    engine = engine if any_site.engine.name == "sqlite" else any_site.engine

    def rows(name):
        with engine.connect() as connection:
            found = connection.exec_driver_sql(f"SELECT * FROM calibration_{name}")
            return list(found.keys()), set(map(tuple, found))

    names = ("metrics", "reference_metrics", "corrected_metrics")
    before = list(map(rows, names))
    Store(old / "mortality.yml")
    for (columns, kept), (now_named, now) in zip(before, map(rows, names), strict=True):
        assert columns == now_named
        assert kept and kept == {row for row in now if "_at_" not in row[columns.index("metric")]}


@pytest.mark.parametrize("any_site", ["postgresql"], indirect=True)
def test_readers_keep_their_rights_and_a_users_own_view_is_named(old, any_site):
    any_site.sql("GRANT SELECT ON calibration_metrics TO PUBLIC")
    any_site.sql("CREATE VIEW slopes AS SELECT * FROM calibration_metrics")
    with pytest.raises(InputError, match=r"depend on it: slopes\. Nothing was changed"):
        Store(old / "mortality.yml")
    any_site.sql("DROP VIEW slopes")
    assert_whole(old)
    with any_site.engine.connect() as connection:
        may_read = sa.func.has_table_privilege("public", "calibration_metrics", "SELECT")
        assert connection.scalar(sa.select(may_read))


@pytest.fixture
def account(old, any_site):
    """An account with no rights yet, and a copy of a monitor's file that uses it."""
    name = f"account_{uuid4().hex[:8]}"
    is_postgresql = any_site.engine.name == "postgresql"
    role = name if is_postgresql else f"{name}@'127.0.0.1'"
    any_site.sql(f"CREATE USER {role} {'PASSWORD' if is_postgresql else 'IDENTIFIED BY'} 'secret'")
    url = any_site.engine.url.set(username=name, password="secret")
    settings = yaml.safe_load((old / "mortality.yml").read_text())
    file = old / "account.yaml"
    file.write_text(yaml.safe_dump(settings | {"store": url.render_as_string(False)}))
    yield role, file
    if is_postgresql:
        any_site.sql(f"DROP OWNED BY {role}")
    any_site.sql(f"DROP USER {role}")


@pytest.mark.parametrize("any_site", ["postgresql"], indirect=True)
def test_a_reader_of_the_whole_store_can_still_read_it(old, any_site, account):
    role, file = account
    any_site.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    any_site.sql("GRANT SELECT ON calibration_verdicts TO PUBLIC")
    with pytest.raises(InputError, match="must first create or upgrade the store's tables"):
        Store(file)
    owners = Store(old / "mortality.yml")
    assert Store(file).history() == owners.history()
    assert Store(file).audit() == owners.audit()
    with any_site.engine.connect() as connection:
        for who, table, right, expected in (
            (role, "calibration_results", "SELECT", True),
            (role, "calibration_decisions", "INSERT", False),
            ("public", "calibration_decisions", "SELECT", False),
        ):
            found = connection.scalar(sa.select(sa.func.has_table_privilege(who, table, right)))
            assert found is expected


@pytest.mark.parametrize("any_site", ["mariadb"], indirect=True)
@pytest.mark.parametrize("only", ["DROP", "CREATE VIEW"])
def test_an_account_that_lacks_a_right_changes_nothing(any_site, account, only):
    role, file = account
    rights = f"SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, {only}"
    any_site.sql(f"GRANT {rights} ON {any_site.engine.url.database}.* TO {role}")
    before = sa.inspect(any_site.engine).get_table_names()
    with pytest.raises(InputError, match=r"command denied.*may create, alter and drop"):
        Store(file)
    assert sa.inspect(any_site.engine).get_table_names() == before


@pytest.mark.parametrize("any_site", ["mariadb"], indirect=True)
def test_it_is_whole_if_the_old_release_ran_again_after_a_migration_was_cut_short(old, any_site):
    def before_dropping(_, statement):
        if "DROP TABLE calibration_reference_metrics" in statement:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        opened_with(old / "mortality.yml", before_dropping)
    # The old release gives the panels that it stores no number.
    any_site.sql("UPDATE calibration_tallies SET panel_number = NULL WHERE segment = 'all'")
    assert_whole(old)


def test_an_ending_has_the_id_under_which_its_opening_was_paged(folder):  # noqa: F811
    store, findings = Store(folder / "mortality.yml"), metadata.tables["calibration_findings"]
    with store.database.connector.connect() as connection:
        own = findings.select().filter_by(monitor="mortality").order_by(findings.c.sequence)
        told = [row for row in connection.execute(own) if row.topic == "drift all"]
    opening, ending = told[:2]
    assert (opening.event, ending.event) == ("opened", "closed")
    assert opening.details["id"] == ending.details["id"]
    assert ending.details["id"] in {each.id for each in store.incidents() if each.closed}


def test_a_stored_summary_is_split_into_sentences_but_not_within_a_name():
    migration = import_module(
        "prefect_calibration.storage.migrations.versions.0003_evidence_and_restored_windows"
    )
    reasons = [
        "For the class St. Louis: since May it overstates risk.",
        "It lies in town=Ft. Wayne.",
    ]
    details = {"class": "St. Louis", "confined_to": ["town=Ft. Wayne"]}
    assert (
        migration.with_reasons({"summary": " ".join(reasons), "details": details})["reasons"]
        == reasons
    )
