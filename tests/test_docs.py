"""The manual against the code."""

import re
import runpy

from support import REPOSITORY

from torchforge import cli
from torchforge.cli.json_fields import FIELDS

RELATIVE_LINK = re.compile(r"\]\((?!https?:)(?P<path>[^)#\s]*)#?(?P<anchor>[^)\s]*)\)")


def read_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_generated_pages_are_current():
    pages = runpy.run_path(str(REPOSITORY / "docs/generate.py"))["render_pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run `make docs`"


def test_every_argument_has_help_text():
    for name in cli.COMMANDS:
        assert [action.dest for action in cli.create_command_parser(name)._actions if not action.help] == [], name


def test_every_command_with_json_flag_documents_its_fields():
    json_commands = {
        name for name in cli.COMMANDS if "--json" in cli.create_command_parser(name)._option_string_actions
    }
    assert json_commands == FIELDS.keys()


def test_relative_links_have_existing_targets():
    broken_links = []
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for link in RELATIVE_LINK.finditer(page.read_text()):
            target = page.parent / (link["path"] or page.name)
            if not target.exists() or (link["anchor"] and link["anchor"] not in read_anchors(target)):
                broken_links.append(f"{page.name}: {link['path']}#{link['anchor']}")
    assert broken_links == []
