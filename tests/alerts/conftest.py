import pytest

from tests.alerts.receivers import http_receiver, smtp_receiver


@pytest.fixture
def receiver():
    with http_receiver() as server:
        yield server


@pytest.fixture
def mailbox():
    with smtp_receiver() as server:
        yield server


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr("prefect_calibration.engine.deliver.BACK_OFF_SECONDS", (0.01, 0.02))
