"""`service install --root`, which writes the files and runs nothing. tests/vm runs the services."""

import shutil
import stat
import subprocess
import tomllib

import pytest

from support import stallscope


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    stallscope("init", "--key-file", path).check_returncode()
    return path


def files(root):
    return sorted(path.name for path in root.rglob("*") if path.is_file())


def test_install_again_keeps_settings_and_comments_and_uninstall_keeps_the_key(root, key):
    config, copy = root / "etc/stallscope/agent.toml", root / "etc/stallscope/cluster.key"
    stallscope(
        "service", "install", "--root", root, "--key-file", key, "--peer", "office", "--watch"
    ).check_returncode()
    assert copy.read_bytes() == key.read_bytes()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (config, copy)} == {0o600}
    config.write_text(
        config.read_text().replace("state_dir", "State-Dir") + "Spool-MiB = 64\n# mine\n[[attach]]\nport = 8080\n"
    )
    stallscope("service", "install", "--root", root, "--spool-mib", 128, "--node", 'at"tic').check_returncode()
    assert "# mine" in config.read_text()
    assert tomllib.loads(config.read_text()) == {
        "State-Dir": "/var/lib/stallscope",
        "listen": ":7471",
        "peer": ["office"],
        "key_file": "/etc/stallscope/cluster.key",
        "Spool-MiB": 128,
        "node": 'at"tic',
        "attach": [{"port": 8080}],
    }
    assert "stallscope-watch.service" in files(root)
    for said in ("Removed", "No stallscope service"):
        assert said in stallscope("service", "uninstall", "--root", root).stdout
    assert files(root) == ["agent.toml", "cluster.key"]


def test_the_privileged_part_is_installed_only_while_something_is_allowed(root):
    for flags, installed in (
        ([], False),
        (["--allow-power", "holds"], True),
        ([], True),
        (["--allow-power=none"], False),
    ):
        stallscope("service", "install", "--root", root, *flags).check_returncode()
        assert ("stallscope-power.service" in files(root)) == installed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--peer", "office:7471"], "--key-file"),
        (["--key-file", __file__], "not a whole key file"),
        (["--key-file", "KEY", "--peer", "office:1,attic:2"], "HOST:PORT"),
        (["--spool-mib", "0"], "spool_mib"),
        (["--allow-power", "everything"], "the words are holds, experiments"),
    ],
)
def test_a_bad_setting_changes_nothing(root, key, flags, message):
    done = stallscope("service", "install", "--root", root, *(key if flag == "KEY" else flag for flag in flags))
    assert (done.returncode, message in done.stderr, files(root)) == (2, True, [])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("name", ["stallscope.service", "stallscope-watch.service", "stallscope-power.service"])
def test_the_units_are_valid_and_hardened(root, name):
    stallscope("service", "install", "--root", root, "--watch", "--allow-power", "holds").check_returncode()
    unit = root / "etc/systemd/system" / name
    threshold = 35 if "power" in name else 25  # it is root
    for check in (["verify", "--recursive-errors=no"], ["security", "--offline=true", f"--threshold={threshold}"]):
        done = subprocess.run(["systemd-analyze", *check, unit], capture_output=True, text=True)
        assert (done.returncode, name in done.stderr) == (0, False), done.stdout + done.stderr
