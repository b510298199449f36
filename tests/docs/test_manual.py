"""Checks the manual against the code: its commands, settings, routes and messages exist, and its links resolve."""

import re
from pathlib import Path

from puna import settings
from puna.cli.main import app
from puna.server.app import ROUTES
from tests.docs.cli_reference import REFERENCE_PAGE, generate_reference
from tests.docs.output_matching import WILDCARD
from tests.docs.pages import PAGES, ROOT, find_unrun_commands, read_prose
from tests.docs.unrun_commands import REASONS_BY_PATTERN

_MESSAGE_CELL = re.compile(r"^\| `.*?` \|", re.MULTILINE)


def test_cli_reference_is_up_to_date():
    assert REFERENCE_PAGE.read_text() == generate_reference(), "run: python -m tests.docs.cli_reference"


def test_each_command_that_is_not_run_has_a_reason():
    commands = [command for page in PAGES for command in find_unrun_commands(page)]

    assert [command for command in commands if not re.match("|".join(REASONS_BY_PATTERN), command)] == []


def test_every_route_has_an_example():
    sections = re.findall(
        r"^### (\w+) (\S+)\n(.*?)(?=^##|\Z)", PAGES["routes.md"].read_text(), re.MULTILINE | re.DOTALL
    )
    documented_routes = set()
    for method, path, text in sections:
        assert f"11434{path.partition('{')[0]}" in text, path
        aliases = re.findall(r"`(/[\w/]*)`", text) if "Also at" in text else []
        documented_routes |= {(method, name) for name in (path, *aliases)}

    assert documented_routes == {(method, path.replace(":path", "")) for method, path, _ in ROUTES}


def test_every_troubleshooting_message_is_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)  # joins the string literals of a message that spans lines
    messages = re.findall(r"`([^`]+)`", "".join(_MESSAGE_CELL.findall(read_prose("troubleshooting.md"))))
    patterns = {message: ".*".join(map(re.escape, message.split(WILDCARD))) for message in messages}

    assert messages
    assert [message for message, pattern in patterns.items() if not re.search(pattern, source)] == []


def test_every_command_and_flag_that_is_mentioned_exists():
    sections = dict(re.findall(r"^## puna (\w+)\n(.*?)(?=^## |\Z)", generate_reference(), re.MULTILINE | re.DOTALL))
    for page in PAGES:
        prose = _MESSAGE_CELL.sub("", read_prose(page)) if page == "troubleshooting.md" else read_prose(page)
        for text in (*find_unrun_commands(page), *re.findall(r"`([^`]+)`", prose)):
            for command, rest in re.findall(r"(?:^|(?<!-v)(?<!-u) |\()puna ([a-z]+)(?<!puna)\b([^|#;&]*)", text):
                assert command in app, f"{page}: {text}"
                known = {"--help", *re.findall(r"[` ](--?[a-z][\w-]*)", sections.get(command, ""))}
                own_arguments = rest.partition(" -- ")[0]
                assert set(re.findall(r"[ \[](--?[a-z][\w-]*)", own_arguments)) <= known, f"{page}: {text}"


def test_every_link_resolves():
    for page, path in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = path.parent / name if name else path
            assert target.exists(), f"{page} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], f"{page}: #{anchor}"


def test_the_readme_links_to_every_page():
    readme = PAGES["README.md"].read_text()

    assert [page for page, path in PAGES.items() if f"({path.relative_to(ROOT)}" not in readme] == ["README.md"]


def test_the_settings_page_lists_the_variables_that_are_read():
    source = Path(settings.__file__).read_text()
    prefixed_names = re.findall(r'_get_(?:prefixed_env|duration)\("(\w+)"', source)
    variables = {*re.findall(r'"PUNA_(\w+)"', source), *prefixed_names}

    assert set(re.findall(r"PUNA_(?!TEST)(\w+)", " ".join(path.read_text() for path in PAGES.values()))) == variables
    assert set(re.findall(r"PUNA_(\w+)", PAGES["settings.md"].read_text())) == variables
