import re
from pathlib import Path

import pytest

from stallscope.core.errors import InputError
from stallscope.lab.experiments.own_file import Wanted, read_file

URL = 'url = "http://127.0.0.1:8080"\n'


def read(tmp_path, text, *overrides, encoding="utf-8"):
    (path := tmp_path / "experiment.toml").write_text(text, encoding)
    return read_file(path, *overrides)


def test_a_file_as_people_type_it(tmp_path):
    text = 'URL = " 127.0.0.1:8080 "\r\nNodes = "attic"\r\ntransitions = ["Link_Power_Save"]\r\nmax-tokens = "64"\r\n'
    wanted = Wanted(url="127.0.0.1:8080", nodes=("attic",), transitions=("link-power-save",), max_tokens=64)
    assert read(tmp_path, text, encoding="utf-8-sig") == wanted


def test_changes_imply_their_transitions_and_the_command_line_wins(tmp_path):
    text = URL + 'changes = ["Wi-Fi", "eee", "sleep"]\ntrials = 9'
    assert read(tmp_path, text).transitions == ("link-power-save", "suspend")
    wanted = read(tmp_path, text, ["suspend"], 2)
    assert (wanted.transitions, wanted.trials) == (("suspend",), 2)


def test_the_manual_s_file_is_read(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "experiments.md").read_text()
    assert read(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]).restart


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs the engine's address"),
        ('url = "ftp://x"', "not a server's address"),
        ("url = “x”", "straight quotes"),
        ("[experiment]\n" + URL, "needs no heading"),
        (URL + "trails = 3", "did you mean 'trials'"),
        (URL + 'transitions = ["reboot"]', "must be one of frequency, link-power-save"),
        (URL + 'restart = "ssh\xa0attic"', "only looks like a space"),
        (URL + "nodes = []", "nodes is empty"),
        (URL + "seconds = 9000", "seconds: Expected `float` <= 120"),
        (URL + "trials = 501", "trials: Expected `int` <= 500"),
        pytest.param(URL + "#" * 70_000, "over the limit of 64 KiB", id="too large"),
        (URL + "seconds = nan", "seconds: "),
        (URL + "trials = 2\nTrials = 3", "twice"),
        (URL + 'restart = "a\\u0000"', "restart: "),
        (URL + 'transitions = "suspend"\nchanges = "wifi"', "transitions lacks link-power-save"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, text)
