"""A command imports Prefect only where a file could name a server, and then finds it."""

import os
import subprocess
import sys

import pytest

URL = "http://127.0.0.1:1/api"
ASK = """
import sys
from prefect_calibration.server.client import configured_url
print(configured_url(), "prefect" in sys.modules)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["prefect"]\n[tool.ruff]', "None False"),
        ("pyproject.toml", f'[tool]\nruff = {{}}\nprefect.api.url = "{URL}"', f"{URL} True"),
        (".env", "WAREHOUSE_URL=sqlite:///a.db", "None False"),
        (".env", f"PREFECT_API_URL={URL}", f"{URL} True"),
        ("prefect.toml", f'api.url = "{URL}"', f"{URL} True"),
    ],
)
def test_a_projects_own_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    env = {key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")}
    env["PREFECT_HOME"] = str(tmp_path / "home")
    said = subprocess.check_output([sys.executable, "-c", ASK], cwd=tmp_path, env=env, text=True)
    assert said.strip() == expected
