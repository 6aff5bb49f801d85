"""The docs as a test reads them: their fenced blocks, commands, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("scripts/**/*.md")])

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_OPERATOR_CHARACTERS = "&|;<>\n"


@dataclass
class Block:
    language: str
    text: str

    @property
    def needs(self):
        """What a first line such as `# Needs vLLM and a GPU.` names."""
        mark = re.match(r"# Needs ([^,.]+)", self.text)
        return mark[1].split(" and ") if mark else []

    @property
    def file_name(self):
        """A block that is to be saved names its file in a first line of comment."""
        name = re.match(r"(?:#|//) (\S+\.\w+)\n", self.text)
        return name[1] if name else None

    def commands(self):
        """The words of each simple command, less its variables and redirections."""
        # The lexer takes a comment's line break with it, so each line gets a second.
        text = self.text.replace("\\\n", " ").replace("\n", "\n\n")
        lexer = shlex.shlex(re.sub(r" \d>", " >", text), posix=True, punctuation_chars=_OPERATOR_CHARACTERS)
        lexer.whitespace = " "
        lexer.whitespace_split = True
        tokens = list(lexer)
        while tokens:
            words = list(takewhile(lambda token: not token or token.strip(_OPERATOR_CHARACTERS), tokens))
            tokens = tokens[len(words) + 1 :]
            if command := list(dropwhile(lambda word: re.match(r"\w+=", word), words)):
                yield command


def blocks_of(page):
    return [Block(*fenced) for fenced in _FENCE.findall(page.read_text())]


def shell_blocks_of(page):
    return [block for block in blocks_of(page) if block.language == "sh"]


def links_of(page):
    """Each relative link's path and anchor."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", _prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def _prose_of(page):
    return _FENCE.sub("", page.read_text())
