"""Reads the examples out of the README and the pages in docs/."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")
_PROMPT = re.compile(r"(\w*)\$ +(.*)")
_PROGRAM = re.compile(r"(?:sudo |\.venv/bin/)?(?:stallscope|make|python3?|pytest|torchrun) ")


class Line(NamedTuple):
    host: str  # the name before the prompt, if any
    text: str


class Page:
    def __init__(self, name):
        self.name, self.path = name, ROOT / name if name == "README.md" else ROOT / "docs" / name
        self.text = self.path.read_text()
        self.prose = _FENCED.sub("", self.text)

    def __str__(self):
        return self.name

    def blocks(self, language):
        return [body for kind, body in _FENCED.findall(self.text) if kind == language]

    def lines(self, containing=""):
        """The command lines that are set apart from the prose."""
        lines = [Line("", line) for block in self.blocks("sh") for line in _joined(block)]
        prompts = (_PROMPT.match(line) for block in self.blocks("console") for line in _joined(block))
        lines += [Line(*prompt.groups()) for prompt in prompts if prompt]
        indented = (line for block in _INDENTED.findall(self.prose) for line in _joined(textwrap.dedent(block)))
        lines += [Line("", line) for line in indented if _PROGRAM.match(line)]
        return [line for line in lines if containing in line.text]

    def quoted(self):
        """What stands between backticks in the prose."""
        return [" ".join(text.split()) for text in re.findall(r"`([^`]+)`", self.prose)]

    def commands(self):
        """Also those in the prose."""
        return [line.text for line in self.lines()] + list(filter(_PROGRAM.match, self.quoted()))


def _joined(block):
    return filter(None, block.replace("\\\n", "").splitlines())


PAGES = [Page("README.md"), *(Page(path.name) for path in sorted((ROOT / "docs").glob("*.md")))]
