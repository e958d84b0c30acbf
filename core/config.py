"""The agent's settings. Each flag of `stallscope agent` is a key here, with underscores."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from .control.power_messages import allowed_operations
from .errors import InputError
from .toml_files import convert, read_toml, respelled


class AttachRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An engine to follow from outside, through its restarts."""

    unit: str | None = None
    port: int | None = None
    container: str | None = None


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    state_dir: Path
    node: str = msgspec.field(default_factory=socket.gethostname)
    listen: str | None = None
    peer: tuple[str, ...] = ()
    key_file: Path | None = None
    sysfs: Path = Path("/sys")
    host: str | None = None  # the node that is this VM's host
    spool_mib: Annotated[int, msgspec.Meta(ge=1)] = 2048
    otlp_endpoint: str | None = None
    otlp_protocol: Literal["grpc", "http/protobuf"] | None = None
    otlp_all_operations: bool = False
    otlp_listen: str | None = None  # on loopback, for an engine's own request spans
    attach: tuple[AttachRule, ...] = ()
    allow_power: tuple[str, ...] = ()  # what `stallscope power` may change
    power_dir: Path | None = None

    @property
    def power_folder(self) -> Path:
        """For the privileged part's socket and journal. It is not in the state folder, which the agent can write."""
        return self.power_dir or Path(f"{self.state_dir}-power")


_PATH_KEYS = ("state_dir", "key_file", "sysfs", "power_dir")
_MAX_NAME_BYTES = 64


def load_config(path: Path | None, flags: dict[str, Any], defaults: dict[str, Any]) -> Config:
    """Flags win over the file, and the file over `defaults`. A relative path in the file starts at its folder."""
    keys = _anchored(defaults, Path())
    if path:
        keys |= _anchored(read_keys(path), path.parent)
        convert(keys, Config, f"{path}: ")  # so that the message names the file only if the file is wrong
    config = convert(keys | _anchored(flags, Path()), Config, "")
    _check(config)
    return config


def read_keys(path: Path) -> dict[str, Any]:
    """The keys of a TOML file, spelled as Config's fields."""
    keys = respelled(read_toml(path, 'node = "attic"'), Config, f"{path}: ")
    if keys.get("allow_power") in ([True], [False]):
        raise InputError(f'{path}: allow_power is a list of what may change, such as ["holds"], or [] for nothing')
    return keys


def _anchored(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {}
    for key in _PATH_KEYS:
        if key in keys:
            text = str(keys[key]) if isinstance(keys[key], Path) else keys[key]
            if not isinstance(text, str) or not text or "\0" in text:
                raise InputError(f"{key} must be a path, and is {text!r}")
            paths[key] = (folder / os.path.expanduser(text)).absolute()
    return keys | paths


def _check(config: Config) -> None:
    for key, name in (("node", config.node), ("host", config.host)):
        if name is not None and not (
            name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        ):
            raise InputError(
                f"{key} must be 1 to {_MAX_NAME_BYTES} bytes of plain text with no space at an end: {name!r}"
            )
    if (config.listen or config.peer) and not config.key_file:
        raise InputError(
            "--listen and --peer need --key-file. `stallscope init --key-file F` makes one, to copy to every node"
        )
    if not os.path.isdir(config.sysfs):
        raise InputError(f"sysfs: {config.sysfs} is not a folder")
    allowed_operations(config.allow_power)
