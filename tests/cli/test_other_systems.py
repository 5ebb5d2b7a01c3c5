"""What differs on Windows and macOS, with the system's answers put in by hand."""

import os
import urllib.request

import pytest

from prefect_calibration.cli.terminal import shell_quote
from prefect_calibration.server.temporary import bypass_proxy_for


@pytest.mark.parametrize(
    ("platform", "path", "quoted"),
    [
        ("win32", r"C:\models\m.yml", r"C:\models\m.yml"),
        ("win32", r"C:\R&D models\m.yml", r'"C:\R&D models\m.yml"'),
        ("linux", "R&D models/m.yml", "'R&D models/m.yml'"),
    ],
)
def test_a_suggested_command_is_quoted_for_the_shell(monkeypatch, platform, path, quoted):
    monkeypatch.setattr("prefect_calibration.cli.terminal.sys.platform", platform)
    assert shell_quote(path) == quoted


@pytest.mark.parametrize("system", [{}, {"https": "http://127.0.0.1:3128"}])
def test_the_temporary_server_leaves_alerts_the_systems_proxy(monkeypatch, system):
    monkeypatch.setattr(os, "environ", {})
    from_environment = urllib.request.getproxies_environment
    monkeypatch.setattr(urllib.request, "getproxies", lambda: from_environment() or dict(system))
    bypass_proxy_for("127.0.0.1:4200")
    assert urllib.request.getproxies() == (system and {**system, "no": "127.0.0.1:4200"})
