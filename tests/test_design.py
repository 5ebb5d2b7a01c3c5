"""What the layout promises: a kind of model is one file, and a word has one meaning."""

import ast
from collections import Counter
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


def test_no_two_classes_share_a_name():
    nodes = (node for file in FILES for node in ast.parse(file.read_text("utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1 and name[0] != "_"] == []
