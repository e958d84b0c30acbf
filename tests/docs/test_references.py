"""Whatever a page names exists, and the reference leaves nothing out."""

import re
import shlex
import subprocess

import click
import pytest

from stallscope.analysis.causes import CAUSES
from stallscope.cli.main import stallscope
from stallscope.core.config import Config, read_keys
from stallscope.core.records import LAYOUTS, NAME, Incident
from stallscope.lab.experiments.own_file import read_file
from stallscope.schedulers.training.config import load_config
from stallscope.tracer.events import Type
from support.manual import PAGES, ROOT, Page

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
PLACEHOLDER = re.compile(r"\b[A-Z][A-Z_]*\b|\.\.\.")
# Any other page's TOML is the agent's.
TOML_READERS = {"experiments.md": read_file} | dict.fromkeys(
    ("training.md", "loscar.md", "gradient-coding.md"), load_config
)


def parse(words, command=stallscope):
    """As the command would, without running it or looking at files. Raises click.UsageError."""
    context = click.Context(command)
    values, rest, _ = command.make_parser(context).parse_args(list(words))
    if isinstance(command, click.Group) and rest:
        return parse(rest[1:], command.resolve_command(context, rest)[1])
    if rest:
        raise click.UsageError(f"unexpected {rest}")
    for parameter in command.params:
        value = values.get(parameter.name)
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and not PLACEHOLDER.search(text) and not isinstance(parameter.type, click.Path):
                parameter.type(text, parameter, context)
    return command


@pytest.mark.parametrize("line", ["explian", "explain --htm x", "explain --since then", "status now", "policy shew"])
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(click.UsageError):
        parse(line.split())


@each_page
def test_stallscopes_commands_parse(page):
    for line in page.commands():
        for arguments in re.findall(r"(?:^|sudo |venv/bin/|IMAGE |-- |python |&& )stallscope (?=([^|&>]*))", line):
            words = shlex.split(re.sub(r"\[.*?\]", "", arguments), comments=True)
            if not {"COMMAND", "--FLAG"} & set(words[:3]):
                assert parse(words) is not stallscope or words[0].startswith("-"), line


@each_page
def test_shell_lines_are_valid_and_what_they_run_exists(page):
    subprocess.run(["bash", "-n"], input="\n".join(line.text for line in page.lines()), text=True, check=True)
    commands = "\n".join(page.commands())
    for target in re.findall(r"^make ([\w-]+)", commands, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for module in re.findall(r"-m (benchmarks[\w.]*)", commands):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@each_page
def test_links_and_paths_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.prose):
        path = page.path.parent / target if target else page.path
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    parts = "agent|analysis|benchmarks|cli|collector_config|core|docs|lab|schedulers|tests|tracer"
    paths = re.findall(rf"(?<![\w/.-])(?:{parts})/[\w/.-]*", " ".join(page.quoted() + page.commands()))
    assert [path for path in paths if not PLACEHOLDER.search(path) and not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks("toml")], ids=str)
def test_toml_examples_are_taken_by_their_command(page, tmp_path):
    for block in page.blocks("toml"):
        (tmp_path / "example.toml").write_text(block)
        assert TOML_READERS.get(page.name, read_keys)(tmp_path / "example.toml")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("verdicts.md", [cause.name for cause in CAUSES]),
        ("agent.md", Config.__struct_fields__),
        ("reference.md", [*Incident, *Type.__members__]),
    ],
    ids=["causes", "settings", "kinds"],
)
def test_a_page_lists_them_all(name, words):
    assert set(words) - set(re.findall(r"[\w.]+", " ".join(Page(name).quoted()))) == set()


def test_the_reference_has_every_row_as_it_is_stored():
    rows = re.findall(r"^\| (\d+), \w+ \|.*\| (\w `.*) \|$", Page("reference.md").text, re.MULTILINE)
    assert {
        int(kind): tuple(
            (field, NAME if code == "N" else code)
            for code, fields in re.findall(r"(\w) `(.*?)`", text)
            for field in fields.split()
        )
        for kind, text in rows
    } == {kind: layout.fields for kind, layout in LAYOUTS.items()}


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].text] == []


def test_the_reference_has_every_flag_of_every_command():
    def leaves(command, *names):
        if not isinstance(command, click.Group):
            yield (
                " ".join(names),
                {max(each.opts, key=len) for each in command.params if isinstance(each, click.Option)},
            )
            return
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from leaves(command.get_command(context, name), *names, name)

    rows = re.findall(r"^\| `([a-z ]+?)(?: [^a-z].*?)?` \|(.*?)\|", Page("reference.md").text, re.MULTILINE)
    listed = {name: set(re.findall(r"--[\w-]+", flags)) for name, flags in reversed(rows)}
    for name, flags in leaves(stallscope):
        assert listed.get(name) == flags - {"--state-dir"}, name
