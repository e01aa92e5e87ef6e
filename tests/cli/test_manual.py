"""The manual names what the code has."""

import argparse
import re
import shlex
from pathlib import Path

import pytest

import engine
from engine.cli.main import COMMANDS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def parser():
    root = argparse.ArgumentParser()
    commands = root.add_subparsers()
    for command in COMMANDS:
        command.register(commands)
    return root


def listed(heading):
    """The quoted names in the first column of a section of the reference."""
    section = (DOCS / "reference.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [name for cell in re.findall(r"^\|(.*?)\|", section, re.M) for name in re.findall("`(.*?)`", cell)]


def commands_of(parser, words=()):
    steps = [action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not steps:
        yield " ".join(words)
    for name, step in steps[0].items() if steps else ():
        yield from commands_of(step, (*words, name))


def test_the_reference_lists_every_public_name_once():
    assert sorted(listed("Python")) == sorted(engine.__all__)


def test_the_reference_lists_every_command_once(parser):
    assert sorted(listed("Commands")) == sorted(["evaluate", *commands_of(parser)])


def test_the_commands_shown_have_only_flags_that_exist(parser):
    blocks = [block for page in DOCS.glob("*.md") for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    lines = re.findall(r"^toolgrove (.*)", "".join(blocks).replace("\\\n", ""), re.M)
    unknown = {line: parser.parse_known_args(shlex.split(line, comments=True))[1] for line in lines}
    assert unknown and not {line: words for line, words in unknown.items() if set(words) - {"…", "...", "$ON", "&"}}
