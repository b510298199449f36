"""Codex CLI, Claude Code and opencode, started by `puna launch`, edit a file as a scripted model directs."""

import json
import subprocess
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.coding_agents import build_agent_environment, format_call, run_rejecting_proxy, write_agent_model
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server

API_KEY = "placeholder"
CONTEXT_LENGTH = 65_536
THOUGHT = "<think>\nThe file needs an edit.\n</think>\n\n"
ANSWER = "The file is edited."
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-old\n+new\n*** End Patch"


class Scenario(NamedTuple):
    replies: list[str]
    first_arguments: list[str]
    resume_arguments: list[str]
    context_length_text: str = ""  # in the output of the first turn


SCENARIOS = {
    "codex": Scenario(
        [THOUGHT + format_call("exec_command", cmd=f"apply_patch <<'EOF'\n{PATCH}\nEOF"), ANSWER],
        # Codex's sandbox needs user namespaces, which a container may lack.
        ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"],
        ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "resume", "--last"],
    ),
    "claude": Scenario(
        [
            THOUGHT + format_call("Read", file_path="notes.txt"),
            format_call("Edit", file_path="notes.txt", old_string="old", new_string="new"),
            ANSWER,
        ],
        ["--permission-mode", "acceptEdits", "--output-format", "json", "--print"],
        ["--permission-mode", "acceptEdits", "--continue", "--print"],
        f'"contextWindow":{CONTEXT_LENGTH}',
    ),
    "opencode": Scenario(
        [
            THOUGHT + format_call("read", filePath="notes.txt"),
            format_call("edit", filePath="notes.txt", oldString="old", newString="new"),
            ANSWER,
        ],
        ["run", "--title", "Edit"],
        ["run", "--continue"],
    ),
}


@pytest.fixture(scope="module")
def server(peers_directory, tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server"), PUNA_API_KEY=API_KEY, PUNA_LOG_FORMAT="json") as server:
        yield server


def write_conflicting_settings(home, other_url):
    """Select another model and server in the agents' own files. Return the content of each file."""
    contents = {
        home / ".claude/settings.json": json.dumps({"model": "other", "env": {"ANTHROPIC_BASE_URL": other_url}}),
        home / ".config/opencode/opencode.json": json.dumps({"$schema": "none", "model": "other/other"}),
    }
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
    return contents


@pytest.fixture
def launch_agent(server, peers_directory, tmp_path):
    """Return a function that runs `puna launch` in `tmp_path / "project"`, and returns its standard output."""
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    with run_rejecting_proxy() as (proxy_url, proxied_requests):
        environment = build_agent_environment(tmp_path / "home", peers_directory / "agents", proxy_url)
        environment |= {"PUNA_HOST": server.url, "PUNA_API_KEY": API_KEY}
        user_files = write_conflicting_settings(tmp_path / "home", proxy_url)

        def launch_agent(agent, *arguments):
            result = subprocess.run(
                [*PUNA_COMMAND, "launch", agent, "--model", agent, "--", *arguments],
                cwd=tmp_path / "project",
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, f"{result.stdout}\n{result.stderr}\n{server.log}"
            return result.stdout

        yield launch_agent
    assert proxied_requests == []
    assert {path: path.read_text() for path in user_files} == user_files


def list_generation_records(server, model):
    records = [json.loads(line) for line in server.log.splitlines()]
    return [
        record for record in records if record.get("model") == f"{model}:latest" and record["route"].startswith("/v1/")
    ]


@pytest.mark.parametrize("agent", SCENARIOS)
def test_an_agent_edits_a_file_and_reuses_its_prompt(agent, launch_agent, server, smollm_directory, tmp_path):
    scenario = SCENARIOS[agent]
    model_directory = write_agent_model(tmp_path / "model", scenario.replies, smollm_directory, CONTEXT_LENGTH)
    add_model(Path(server.environment["PUNA_MODELS"]), agent, model_directory)
    notes = tmp_path / "project/notes.txt"
    notes.write_text("old\n")

    first_output = launch_agent(agent, *scenario.first_arguments, "Replace old with new in notes.txt.")
    assert ANSWER in first_output
    assert scenario.context_length_text in first_output
    assert notes.read_text() == "new\n"

    assert ANSWER in launch_agent(agent, *scenario.resume_arguments, "Is it done?")
    records = list_generation_records(server, agent)
    assert [record["status"] for record in records] == [200] * (len(scenario.replies) + 1)
    for previous, record in pairwise(records):
        assert record["input_tokens"] > previous["input_tokens"]
        assert record["cached_tokens"] >= 0.95 * previous["input_tokens"]
