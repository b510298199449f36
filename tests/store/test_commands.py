"""The store's CLI commands."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from puna.cli.main import app
from puna.cli.output import format_relative_time
from puna.errors import ModelNotFoundError, RequestError
from puna.protocol import Message, Options
from puna.tools.show import show_model
from tests.support import tiny
from tests.support.processes import PUNA_COMMAND, find_free_port, run_process
from tests.support.stores import build_environment, list_verified_blobs, make_random_bytes, put_model, run_ollama_server


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny.write_tiny_gguf(tmp_path_factory.mktemp("commands") / "my tiny.gguf")


@pytest.fixture
def run_command(capsys):
    def invoke(*arguments):
        app([*map(str, arguments)], result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    return invoke


@pytest.fixture
def model(store, gguf_path):
    return put_model(
        store,
        "tiny",
        gguf_path.read_bytes(),
        template="{{ .System }}\n{{ .Prompt }} ",
        system='Say "hi".\n',
        licenses=("MIT\n\nline two\nline three",),
        parameters=Options(top_k=7, stop=("<|im_end|>",)),
        messages=(Message("user", "Hi"),),
    )


def test_list_cp_and_rm(store, model, run_command):
    assert run_command("cp", "tiny", "team/copy:v2") == "copied 'tiny' to 'team/copy:v2'\n"
    os.utime(model.path, (0, model.modified - 3 * 86400 - 60))

    assert [re.split("  +", line) for line in run_command("ls").splitlines()][::2] == [
        ["NAME", "ID", "SIZE", "MODIFIED"],
        ["tiny:latest", model.digest[:12], f"{round(model.manifest.size / 1000)} KB", "3 days ago"],
    ]
    assert "tiny" not in run_command("list", "TEAM") and "team/copy:v2" in run_command("list", "TEAM")
    with pytest.raises(ModelNotFoundError, match="'absent' not found"):
        run_command("rm", "tiny", "absent", "team/copy:v2")
    assert not list_verified_blobs(store) and "deleted 0 unused files" in run_command("prune")


def test_list_does_not_import_slow_modules(store, model):
    command = [sys.executable, "-X", "importtime", "-m", "puna", "list"]
    result = subprocess.run(command, env=build_environment(store), capture_output=True, text=True, check=True)
    assert "puna.store" in result.stderr and not re.search(r"numpy|llvmlite|tokenizers|jinja2", result.stderr)


def test_show_and_its_flags(model, run_command):
    output = " ".join(run_command("show", "tiny").split())
    assert output == (
        "Model architecture llama parameters 115K context length 2048 embedding length 64 quantization F32 "
        'Capabilities completion Parameters top_k 7 stop "<|im_end|>" System Say "hi". License MIT line two ...'
    )
    assert run_command("show", "tiny", "--template") == "{{ .System }}\n{{ .Prompt }} "
    assert run_command("show", "tiny", "--system") == 'Say "hi".\n'
    assert run_command("show", "tiny", "--license").endswith("line three\n")
    assert run_command("show", "tiny", "--parameters") == f'{"top_k":30} 7\n{"stop":30} "<|im_end|>"\n'
    verbose = " ".join(run_command("show", "-v", "tiny").split())
    assert "token_embd.weight F32 [64 320]" in verbose and "layer_norm_rms_epsilon 1e-05" in verbose
    with pytest.raises(RequestError, match="only one of --system and --template"):
        run_command("show", "tiny", "--system", "--template")


def test_show_accepts_file_and_directory(gguf_path, run_command):
    assert run_command("show", gguf_path) == run_command("show", gguf_path.with_suffix(".source"))
    assert run_command("show", gguf_path, "--template") == tiny.CHAT_TEMPLATE
    with pytest.raises(RequestError):
        show_model(str(gguf_path))  # as the server calls it


def test_shown_modelfile_recreates_model(store, model, run_command, tmp_path):
    from puna.convert.create import create_model
    from puna.formats.modelfile import read_modelfile

    (tmp_path / "Modelfile").write_text(run_command("show", "tiny", "--modelfile"))
    create_model("again", read_modelfile(tmp_path / "Modelfile"))
    assert store.resolve_model(store.get_model("again")).to_modelfile() == store.resolve_model(model).to_modelfile()


def test_commands_use_remote_server_store(store, other_store, registry, gguf_path, run_command, monkeypatch):
    name = registry.publish(store, put_model(store, "local", gguf_path.read_bytes()))
    host = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("PUNA_HOST", host)
    with run_process([*PUNA_COMMAND, "serve"], build_environment(other_store, PUNA_HOST=host), url=f"http://{host}"):
        run_command("pull", "--insecure", "--limit-rate", "100M", name)
        run_command("cp", name, f"{registry.host}/team/copy")
        run_command("push", "--insecure", f"{registry.host}/team/copy")
        run_command("rm", name)
        assert [line.split()[0] for line in run_command("list").splitlines()] == [
            "NAME",
            f"{registry.host}/team/copy:latest",
        ]
        assert run_command("show", f"{registry.host}/team/copy", "--template") == "{{ .Prompt }}!"
        assert "llama" in run_command("show", gguf_path)
    assert (
        registry.manifests["team/copy", "latest"] == store.get_model("local").data
        and len(store.list_models().models) == 1
    )


def test_progress_bar_shows_rate_and_remaining_time(store, other_store, registry):
    name = registry.publish(other_store, put_model(other_store, "m", make_random_bytes(1_000_000)))
    leader, follower = os.openpty()
    command = [*PUNA_COMMAND, "pull", "--insecure", "--limit-rate", "1M", name]
    with subprocess.Popen(command, env=build_environment(store, TERM="xterm", COLUMNS="80"), stderr=follower):
        screen = b""
        while b"success" not in screen and b"Error" not in screen:
            screen += os.read(leader, 1 << 16)
    os.close(leader)
    os.close(follower)
    assert re.search(r"pulling \w{12} .*%.*━.* KB/1.0 MB +[\d.]+ [KM]B/s +0m0\ds left", screen.decode())


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(270, "4 minutes from now"), (-90, "About a minute ago"), (-40 * 3600, "40 hours ago"), (1e10, "Forever")],
)
def test_relative_times_match_ollama(seconds, text):
    assert format_relative_time(datetime.now(UTC) + timedelta(seconds=seconds)) == text


def test_ollama_and_puna_share_one_store(store, model, peers_directory, gguf_path, run_command, tmp_path):
    from puna.store import ModelConfig, ModelName, ResolvedModel, open_store_writer

    with open_store_writer(store) as writer:
        directory_model = ResolvedModel(name="directory", weights=str(gguf_path.with_suffix(".source")))
        writer.save_model(ModelName.parse("directory"), directory_model, ModelConfig())
    before = list_verified_blobs(store)
    for path in store.root.rglob("*"):
        os.utime(path, (1e9, 1e9))  # Ollama prunes old files as it starts
    (tmp_path / "Modelfile").write_text("FROM tiny\nPARAMETER seed 3\nSYSTEM Theirs.\n")
    Path.home().mkdir()

    with run_ollama_server(peers_directory, store, Path.home()) as ollama:
        assert list_verified_blobs(store) == before
        ollama("create", "theirs", "-f", tmp_path / "Modelfile")
        assert {tuple(line.split()[:2]) for line in ollama("list").splitlines()} == {
            tuple(line.split()[:2]) for line in run_command("list").splitlines()
        }
        for name in ("tiny", "theirs"):
            for flag in ("--template", "--system", "--parameters", "--license"):
                assert sorted(ollama("show", name, flag).split()) == sorted(run_command("show", name, flag).split())
    assert "llama" in run_command("show", "directory")
