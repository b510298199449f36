"""`--template` of `puna run` and `puna create`."""

import os
import subprocess

import pytest

from puna.cli.commands import create
from puna.client.local import LocalClient, LocalModelHandle
from puna.errors import PunaError
from puna.protocol import Options
from puna.store import ignore_progress, resolve_local_model
from tests.support.processes import PUNA_COMMAND
from tests.support.tiny import write_tiny_directory

JINJA = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"
GO = "Q: {{ .Prompt }}\nA:"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_tiny_directory(tmp_path_factory.mktemp("template") / "tiny")


def run_model(model_directory, *arguments):
    command = [*PUNA_COMMAND, "run", model_directory, *arguments, "--temperature", "0", "--max-tokens", "12"]
    environment = os.environ | {"PUNA_THREADS": "1"}
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


def test_run_renders_the_prompt_with_the_template(model_directory, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(JINJA)

    assert run_model(model_directory, "Hi", "--template", path) == run_model(model_directory, "Q: Hi\nA:", "--raw")


@pytest.mark.parametrize("template", [JINJA, GO])
def test_create_stores_the_template(model_directory, tmp_path, monkeypatch, template):
    monkeypatch.setenv("PUNA_HOST", "127.0.0.1:0")
    path = tmp_path / "template"
    path.write_text(template)

    create.command("templated", source=str(model_directory), template=path, trial=False)

    assert LocalClient().show_model("templated", verbose=False)["template"] == template


def test_a_saved_session_keeps_the_template(model_directory):
    name = str(model_directory)
    handle = LocalModelHandle(name, resolve_local_model(name), Options(), JINJA)

    handle.save_as("saved", "", Options(), [], ignore_progress)

    assert handle.get_details()["template"] == resolve_local_model("saved").template == JINJA


@pytest.mark.parametrize(("text", "message"), [(" \n", "is empty"), ("{% for x in %}", "line 1")])
def test_an_invalid_template_names_its_file(tmp_path, text, message):
    path = tmp_path / "chat.jinja"
    path.write_text(text)

    with pytest.raises(PunaError, match=f"chat.jinja.*{message}"):
        create.command("templated", source="missing", template=path)
