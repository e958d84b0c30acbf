"""Puts stallscope's units, settings and key in their places, and has systemd run them."""

import importlib.resources
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

from stallscope.agent.peers_addresses import parse_address
from stallscope.core.config import Config, load_config, read_keys
from stallscope.core.control.credentials import load_credentials
from stallscope.core.control.power_messages import allowed_operations
from stallscope.core.errors import InputError
from stallscope.core.toml_files import plain_spelling
from stallscope.tracer.channel import SYSTEM_STATE_DIR

from .extras import require_extra

AGENT_UNIT, WATCH_UNIT, POWER_UNIT = "stallscope.service", "stallscope-watch.service", "stallscope-power.service"
_USER = "stallscope"
_DEFAULT_LISTEN = ":7471"
_UNITS = Path("/etc/systemd/system")
_SYSUSERS = Path("/etc/sysusers.d/stallscope.conf")
_OWNERS = Path("/etc/tmpfiles.d/stallscope.conf")
_CONFIG = Path("/etc/stallscope/agent.toml")
_POWER_DIR = Path(f"{SYSTEM_STATE_DIR}-power")
_KEY = _CONFIG.with_name("cluster.key")
_HIDDEN_BY_SANDBOX = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_NEW_CONFIG = "# The flags of `stallscope agent`, as keys. After a change: systemctl restart stallscope\n"


class Installation:
    """Of this machine, or of the tree under `root`, where nothing is run."""

    def __init__(self, root: Path | None) -> None:
        self._root, self._live = root or Path("/"), root is None
        if self._live and not Path("/run/systemd/system").is_dir():
            raise InputError("this machine does not run systemd; have its own init system start `stallscope agent`")
        if self._live and os.geteuid() != 0:
            raise InputError(f"this needs root: sudo {sys.argv[0]} service ...")

    def install(self, flags: dict[str, Any], *, watch: bool) -> Iterator[str]:
        """Yields what to tell the user. Everything is checked before the first file is written."""
        if watch:
            require_extra("analysis", "service install --watch")
        key = _read_key(Path(flags["key_file"]).expanduser()) if "key_file" in flags else None
        settings, config = self._settings(flags | ({"key_file": str(_KEY)} if key else {}))
        units = [AGENT_UNIT, WATCH_UNIT] if watch or self._at(_UNITS / WATCH_UNIT).exists() else [AGENT_UNIT]
        if config.allow_power and config.power_folder != _POWER_DIR:
            raise InputError(f"the service's journal is in {_POWER_DIR}: take state_dir and power_dir out of {_CONFIG}")
        if allowed_operations(config.allow_power):
            units.insert(0, POWER_UNIT)
        elif self._remove([POWER_UNIT]):
            yield f"Removed {POWER_UNIT}: nothing on this node can be changed now."

        self._write(_SYSUSERS, _template("sysusers.conf"))
        self._write(_OWNERS, _template("tmpfiles.conf"))
        self._write(_CONFIG, settings, 0o600)  # an endpoint's URL may hold a password
        if key:
            self._write(_KEY, key, 0o600)
        for unit in units:
            self._write(_UNITS / unit, _render(unit))
        if not self._live:
            names = " ".join(units)
            yield f"Wrote the units under {self._root}. Enable them with: systemctl --root DIR enable {names}"
            return
        _run("systemd-sysusers", str(_SYSUSERS))
        _run("systemd-tmpfiles", "--create", str(_OWNERS))
        _run("systemctl", "daemon-reload")
        for unit in units:
            _start(unit)
            _run("systemctl", "enable", unit)
            yield f"{unit} is running, and starts at every boot."
        yield f"Its settings are in {_CONFIG}. Next: stallscope status"

    def uninstall(self) -> Iterator[str]:
        if not (units := self._remove([WATCH_UNIT, AGENT_UNIT, POWER_UNIT])):
            yield "No stallscope service is installed."
            return
        for path in (_SYSUSERS, _OWNERS):
            self._at(path).unlink(missing_ok=True)
        yield f"Removed {' and '.join(units)}."
        yield "Settings, key and recordings stay. To remove them too:"
        yield f"  rm -rf {_CONFIG.parent} {SYSTEM_STATE_DIR} {_POWER_DIR}; userdel {_USER}"

    def _remove(self, units: list[str]) -> list[str]:
        """Returns those that were there."""
        units = [unit for unit in units if self._at(_UNITS / unit).exists()]
        if units and self._live:
            _run("systemctl", "disable", "--now", *units)
        for unit in units:
            self._at(_UNITS / unit).unlink()
        if units and self._live:
            _run("systemctl", "daemon-reload")
        return units

    def _settings(self, flags: dict[str, Any]) -> tuple[str, Config]:
        """The config file with these flags in it, and its comments kept."""
        path = self._at(_CONFIG)
        saved = read_keys(path) if path.exists() else {}
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if path.exists() else _NEW_CONFIG)
        if "state_dir" not in saved:
            document["state_dir"] = SYSTEM_STATE_DIR
        if "key_file" in flags and "listen" not in saved:
            flags = {"listen": _DEFAULT_LISTEN} | flags
        for key, value in flags.items():
            spelling = next((each for each in document if plain_spelling(each) == plain_spelling(key)), key)
            document[spelling] = list(value) if isinstance(value, tuple) else value
        config = load_config(path if path.exists() else None, flags, {"state_dir": SYSTEM_STATE_DIR})
        port = parse_address(config.listen, "--listen")[1] if config.listen else None
        for peer in config.peer:
            parse_address(peer, "--peer", port)
        return tomlkit.dumps(document), config

    def _write(self, path: Path, text: str, mode: int = 0o644) -> None:
        target = self._at(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.parent == _CONFIG.parent:
                target.parent.chmod(0o755)  # whatever the umask is
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=target.parent, delete=False) as file:
                file.write(text)
            os.chmod(file.name, mode)
            os.replace(file.name, target)
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from error

    def _at(self, path: Path) -> Path:
        return self._root / path.relative_to("/")


def _read_key(path: Path) -> str:
    load_credentials(path)
    return path.read_text(errors="replace")


def _template(name: str) -> str:
    return (importlib.resources.files("stallscope.collector_config") / "systemd" / name).read_text()


def _render(unit: str) -> str:
    text = _template(unit).replace("@STALLSCOPE@", f"{_quote(sys.executable)} -m stallscope.cli")
    if unit != POWER_UNIT:
        text += _template("sandbox.conf")
    # The sandbox hides home folders. If stallscope or its Python is installed in one, that much is let back in.
    needed = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), str(Path(tomlkit.__file__).parents[1])}
    needed |= {str(Path(folder).resolve()) for folder in needed} | {str(Path(sys.executable).resolve().parents[1])}
    for folder in sorted(needed):
        hidden = any(Path(folder).is_relative_to(top) for top in _HIDDEN_BY_SANDBOX)
        if hidden and not any(str(above) in needed for above in Path(folder).parents):
            text += f"BindReadOnlyPaths={_quote(folder)}\n"
    return text


def _quote(path: str) -> str:
    if not path.isprintable() or set(path) & set("\"'\\$:"):
        raise InputError(f"systemd cannot run a program from {path!r}; install stallscope in /opt/stallscope")
    return '"' + path.replace("%", "%%") + '"'


def _run(*command: str) -> None:
    try:
        subprocess.run(command, capture_output=True, text=True, check=True)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise InputError(f"`{' '.join(command)}` failed: {error.stderr.strip()}") from error


def _start(unit: str) -> None:
    """For Type=notify, systemctl returns once the agent is ready."""
    since = f"--since=@{time.time():.6f}"
    try:
        _run("systemctl", "restart", unit)
    except InputError as error:
        _run("systemctl", "stop", unit)  # or it would fail again every few seconds
        journal = ["journalctl", f"--unit={unit}", since, "--lines=12", "--output=cat", "--no-pager"]
        said = subprocess.run(journal, capture_output=True, text=True, check=False).stdout.strip()
        raise InputError(f"{unit} did not start. Mend the cause, and install again. Its log:\n{said}") from error
