"""What the layout promises: a kind of model is one file."""

import ast
from pathlib import Path

import prefect_calibration
from prefect_calibration.families import FAMILIES

FILES = list(Path(prefect_calibration.__file__).parent.rglob("*.py"))


def test_only_the_families_ask_which_kind_a_model_is():
    asking = [
        f"{file.name}:{node.lineno}"
        for file in FILES
        if file.parent.name not in ("families", "versions")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Compare)
        and any(isinstance(n, ast.Constant) and n.value in FAMILIES for n in ast.walk(node))
    ]
    assert asking == []
