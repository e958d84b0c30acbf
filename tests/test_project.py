"""What holds the parts and the wheel together."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import pytest

ROOT = Path(__file__).parents[1]
MAY_USE = {
    "tracer": set(),
    "core": {"tracer"},
    **{part: {"core", "tracer"} for part in ("agent", "analysis", "schedulers")},
}


def imported(part):
    for path in (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", MAY_USE)
def test_a_part_uses_only_those_below_it(part):
    assert {name[1] for name in imported(part) if name[0] == "stallscope"} - {part} <= MAY_USE[part]


def test_the_wheel_holds_every_file_of_every_part(tmp_path):
    parts = [*MAY_USE, "cli", "lab", "collector_config"]
    for part in parts:
        copytree(ROOT / part, tmp_path / part, ignore=ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        copy(ROOT / name, tmp_path)
    files = {f"stallscope/{p.relative_to(tmp_path)}" for part in parts for p in (tmp_path / part).rglob("*.*")}
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path], check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("stallscope/")} == files
