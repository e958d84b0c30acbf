"""Commands in an install that lacks packages, which is this one with their files left out."""

import importlib.metadata
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from stallscope.cli.main import COMMANDS

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
OPTIONAL = {re.match(r"[\w-]+", line)[0] for name in EXTRAS.keys() - {"dev"} for line in EXTRAS[name]} - {"stallscope"}
START = "import site, sys; site.addsitedir('site'); from stallscope.cli.main import main; main()"


def install_without(folder, names):
    left_out = {file.parts[0] for name in names for file in importlib.metadata.files(name)}
    (folder / "site").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in left_out:
            (folder / "site" / entry.name).symlink_to(entry)
    (folder / "job.toml").write_text('data = "job.toml"')
    return folder


def python(folder, script, line):
    return subprocess.run([sys.executable, "-Sc", script, *line.split()], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return install_without(tmp_path_factory.mktemp("base"), OPTIONAL)


def test_every_command_loads_in_the_base_install(base):
    done = python(
        base, START.replace("main()", "[__import__(f'stallscope.cli.{n}') for n in sys.argv[1:]]"), " ".join(COMMANDS)
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("demo", "lab"),
        ("explain .", "analysis"),
        ("watch", "analysis"),
        ("export .", "analysis"),
        ("policy show .", "analysis"),
        ("experiment job.toml", "analysis"),
        ("experiment --lab", "lab"),
        ("service install --root . --watch", "analysis"),
        ("train job.toml", "schedulers"),
        ("calibrate --arrivals job.toml", "schedulers"),
        ("gateway --replica http://127.0.0.1:1", "gateway"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(base, line, extra):
    done = python(base, START, line)
    assert done.returncode == 2, done.stderr
    assert done.stderr.endswith(f"-m pip install '.[{extra}]'\n")


def test_only_what_is_missing_is_named(tmp_path):
    done = python(install_without(tmp_path, ["tokenizers"]), START, "demo")
    assert done.stderr.startswith("stallscope: demo needs the extra [lab]; missing: tokenizers\n")
