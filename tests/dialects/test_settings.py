"""Whole runs of each case in `cases.py`, on every engine."""

from functools import cache

import pytest

from prefect_calibration import Store
from tests.dialects.cases import CASES, assert_alike, choose, findings, tables
from tests.site import Site

LOADED = set()


def found_by(site, case):
    if (source := site.settings["source"]) not in LOADED:
        for name, frame in tables().items():
            site.write(name, frame)
        LOADED.add(source)
    day = choose(site, case)
    site.run(as_of=day)
    return findings(Store(site.monitor, as_of=day))


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")

    @cache
    def in_sqlite(case):
        site = Site(folder, f"sqlite:///{folder}/source.db", f"sqlite:///{folder}/{case}.db")
        found = found_by(site, case)
        assert found["incidents"]
        assert not {"bad_data", "no_data"} & {each["status"] for each in found["history"]}
        return found

    return in_sqlite


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_finds_what_sqlite_finds(db, engine, expected, case):
    if engine == "sqlite":
        pytest.skip("the others are compared with it")
    assert_alike(found_by(db, case), expected(case))
