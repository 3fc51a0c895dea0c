"""The manual's pages, and the code blocks in them."""

import re
import textwrap
from dataclasses import dataclass

import kit

PAGES = {path.name: path for path in [kit.ROOT / "README.md", *sorted((kit.ROOT / "docs").glob("*.md"))]}
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    code: str

    @property
    def file_name(self):
        """A block that begins with a comment such as `# mine.yaml` is a part of that file."""
        match = re.match(r"# ([\w-]+\.\w+)\n", self.code)
        return match and match[1]

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def text(page):
    return PAGES[page].read_text()


def prose(page):
    return _FENCE.sub("", text(page))


def blocks(page):
    return [Block(language, textwrap.dedent(code)) for _, language, code in _FENCE.findall(text(page))]


def section(page, heading):
    """From a heading of the second level to the next one."""
    _, found, rest = text(page).partition(f"\n## {heading}\n")
    assert found, f"{page} has no section {heading}"
    return rest.partition("\n## ")[0]
