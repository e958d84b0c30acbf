from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.core.config import AttachRule, Config, load_config
from stallscope.core.control.credentials import create_key_file, load_credentials
from stallscope.core.errors import InputError

PLAIN = 'node = "attic"\nkey_file = "/k"\npeer = ["office:7000"]\nspool_mib = 64\n'


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(content, **flags):
        load.path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(load.path, flags, {"state_dir": "/state"})

    load.path = tmp_path_factory.mktemp("config") / "agent.toml"
    return load


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("_", "-"),
        PLAIN.replace("node", "Node"),
        PLAIN.replace("[", "").replace("]", ""),
        PLAIN.replace("64", '"64"'),
    ],
)
def test_keys_as_people_type_them(load, text):
    expected = Config(state_dir=Path("/state"), node="attic", key_file=Path("/k"), peer=("office:7000",), spool_mib=64)
    assert load(text) == expected


def test_paths_start_at_home_or_beside_the_file_and_flags_win(load):
    config = load('node = "attic"\nkey_file = "cluster.key"\nstate_dir = "~/state"', node="office")
    assert (config.node, config.key_file) == ("office", load.path.with_name("cluster.key"))
    assert config.state_dir == Path.home() / "state"
    assert load('key_file = "a"', key_file="b").key_file == Path.cwd() / "b"


@pytest.mark.parametrize("heading", ["[attach]", "[[attach]]"])
def test_an_attach_rule(load, heading):
    assert load(f"{heading}\nport = 8080").attach == (AttachRule(port=8080),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('peers = ["a:1"]', "did you mean 'peer'"),
        ("[[attach]]\nunits = 'a'", r"\[attach\] unknown key 'units'; did you mean 'unit'"),
        ("allow_power = true", "allow_power is a list"),
        ('[agent]\nnode = "a"', "unknown section 'agent'"),
        ("node = attic", "line 1.* stops at 'attic'"),
        ('\nnode =\xa0"attic"', r"line 2.* stops at '\\xa0"),
        ('node = "attic', "not valid TOML"),
        ('node = "a"'.encode("utf-16"), "not UTF-8"),
        ('spool_mib = "2G"', "agent.toml: spool_mib: Expected `int`, got `str`$"),
        ("spool_mib = 0", "spool_mib: .* >= 1"),
        ("state_dir = 5", "state_dir must be a path"),
        ('state_dir = ""', "state_dir must be a path"),
        ('key-file = "a"\nkey_file = "b"', "twice"),
        ('node = ""', "node must be"),
        ('node = "a\\u001b[2J"', "node must be"),
        ('listen = "127.0.0.1:7000"', "need --key-file"),
        ('sysfs = "missing"', "not a folder"),
        ('otlp_protocol = "http"', "otlp_protocol.*grpc"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_bad_flag_does_not_blame_the_file(load):
    with pytest.raises(InputError, match=r"^spool_mib"):
        load(PLAIN, spool_mib=0)


VALUES = ["1", "-1", "1.5", "true", '""', '"x"', '"~nobody-here"', "[]", "[1]", '["x"]', "{}", "{a = 1}", "2020-01-01"]


@given(st.dictionaries(st.sampled_from(Config.__struct_fields__), st.sampled_from(VALUES), max_size=2) | st.binary())
def test_any_file_gives_a_config_or_one_line(load, keys):
    content = keys if isinstance(keys, bytes) else "".join(f"{key} = {value}\n" for key, value in keys.items())
    try:
        outcome = load(content)
    except InputError as error:
        outcome = str(error)
    assert outcome.state_dir.is_absolute() if isinstance(outcome, Config) else "\n" not in outcome


@pytest.mark.parametrize(
    "copied",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " "),
        lambda text: "\ufeff" + text.replace("\n", "  \n\n    "),
    ],
)
def test_a_key_file_is_the_same_key_however_it_was_copied(tmp_path, copied):
    made = create_key_file(path := tmp_path / "key")
    path.write_bytes(copied(path.read_text()).encode())
    assert load_credentials(path) == made
