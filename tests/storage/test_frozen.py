"""A store of each released format opens, reads whole, and runs on."""

import json
import lzma
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from prefect_calibration import Store
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.windows import ALL_TIME
from prefect_calibration.storage.tables import FORMAT
from tests.alerts.conftest import receiver  # noqa: F401
from tests.site import run

FROZEN = Path(__file__).parent / "frozen"
FROZEN_AT = 15
"""Weeks that were judged. The source holds two more."""


def contents(config):
    store = Store(config)
    found = {
        "status": store.status().to_dict(),
        "history": [result.to_dict(tables=True) for result in store.history()],
        "incidents": [incident.to_dict() for incident in store.incidents()],
        "reference": {name: panel.to_dict() for name, panel in store.reference().items()},
        "versions": [version.to_dict() for version in store.recalibrations().records],
        "features": [vars(contrast) for contrast in store.features(ALL_TIME)],
        "audit": [to_plain(entry) for entry in store.audit()],
        "pooled_rows": store.pooled(ALL_TIME).rows,
    }
    return json.loads(json.dumps(found))


def assert_holds(found, frozen):
    """A later release may add keys, and lose nothing."""
    if isinstance(frozen, dict):
        for key, value in frozen.items():
            assert_holds(found[key], value)
    elif isinstance(frozen, list):
        for pair in zip(found, frozen, strict=True):
            assert_holds(*pair)
    else:
        assert found == frozen or found == pytest.approx(frozen, rel=1e-9)


def unpacked(frozen, target):
    shutil.copytree(frozen, target, dirs_exist_ok=True)
    for packed in target.glob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return target


@pytest.fixture
def folder(tmp_path):
    """Of format 0001, for the tests of its migration."""
    return unpacked(FROZEN / "0001", tmp_path)


@pytest.fixture(params=sorted(FROZEN.glob("*")), ids=lambda path: path.name)
def released(request, tmp_path):
    return unpacked(request.param, tmp_path)


def test_a_release_freezes_its_format():
    assert "dev" in version("prefect-calibration") or (FROZEN / FORMAT / "store.db.xz").exists()


def test_it_reads_whole(released):
    frozen = json.loads((released / "contents.json").read_text())
    assert frozen["mortality.yml"]["status"]["recalibration"]["active"]
    assert frozen["regression.yml"]["status"]["waiting_alerts"]
    assert_holds({name: contents(released / name) for name in frozen}, frozen)


def test_it_runs_on(released, receiver, monkeypatch):  # noqa: F811

    monkeypatch.setenv("FROZEN_STORE_HOOK", receiver.url())
    for config in released.glob("*.yml"):
        before = Store(config).history("all")
        status = run(config)
        after = Store(config).history("all")
        assert (after[:FROZEN_AT], len(after)) == (before, FROZEN_AT + 2)
        assert status.waiting == []
        assert not [each for each in Store(config).audit() if "privacy" in each.text]
    frozen = json.loads((released / "contents.json").read_text())
    (unsent,) = frozen["regression.yml"]["status"]["waiting_alerts"]
    assert receiver.got()[0]["id"] == unsent["alert_id"]
    assert Store(released / "mortality.yml").status().latest[0].verdict.status in ("ok", "watch")
