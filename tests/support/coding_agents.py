"""A model that plays a script of tool calls, and an environment in which a real coding agent stays on loopback."""

import json
import os
import socket
import threading
from contextlib import contextmanager, suppress

import numpy as np
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.scripted import TOOLS_TEMPLATE, edit_json
from tests.support.tiny import make_llama_weights, write_tiny_directory

_END_TOKEN = 2
# The prompt ends with the number of tool results, if there are any, and that token selects the reply.
_SCRIPT_TEMPLATE = TOOLS_TEMPLATE + (
    "{% if add_generation_prompt %}{{ messages | selectattr('role', 'eq', 'tool') | list | length or '' }}{% endif %}"
)
_CODEX_CONFIG = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
plugins = false
remote_plugin = false
statsig_gates = false
"""
_OFFLINE_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_MODELS_FETCH",
)


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_agent_model(directory, replies, tokenizer_directory, context_length):
    """Write a model that answers a conversation that has N tool results with `replies[N]`, as one token.

    The tokenizer is a real one, since an agent's prompt is too long to prefill byte by byte.
    """
    tokenizer = json.loads((tokenizer_directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    reply_ids = [vocabulary.setdefault(byte_level.pre_tokenize_str(reply)[0][0], len(vocabulary)) for reply in replies]
    count_ids = [vocabulary[str(count)] for count in range(1, len(replies))]
    config = {
        "vocab_size": len(vocabulary),
        "max_position_embeddings": context_length,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    write_tiny_directory(directory, tokenizer=tokenizer_directory, **config)
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit_json(directory / "tokenizer_config.json", chat_template=_SCRIPT_TEMPLATE)

    _, weights = make_llama_weights(**config)
    for values in weights.values():
        values *= 1e-3 if values.ndim == 2 else 1
    # State N predicts reply N, and the last state predicts the end token. Any other token has state 0.
    states = np.eye(len(replies) + 1, weights["model.norm.weight"].size, dtype=np.float32)
    embeddings = weights["model.embed_tokens.weight"]
    embeddings += states[0]
    embeddings[count_ids] += states[1:-1] - states[0]
    embeddings[reply_ids] += states[-1] - states[0]
    weights["lm_head.weight"][[*reply_ids, _END_TOKEN]] += 8 * states
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


@contextmanager
def run_rejecting_proxy():
    """Yield the URL of an HTTP proxy that forwards nothing, and the list of the request lines that it receives."""
    request_lines = []

    def reject_requests():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    request_lines.append(connection.recv(4096).partition(b"\r\n")[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reject_requests, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", request_lines


def build_agent_environment(home, agents_directory, proxy_url):
    """Fill the empty directory `home`, and return an environment that has none of the user's keys or settings."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(_CODEX_CONFIG)
    # opencode downloads its plugin API unless a lock file lists it, and ripgrep unless it is on PATH.
    opencode_directory = home / ".config/opencode"
    (opencode_directory / "node_modules").mkdir(parents=True)
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    (opencode_directory / "package-lock.json").write_text(json.dumps(lock))
    ripgrep = next(agents_directory.glob("node_modules/@openai/**/rg"))
    search_path = [agents_directory / "node_modules/.bin", ripgrep.parent, os.environ["PATH"]]
    return {
        **{name: value for name, value in os.environ.items() if name.startswith(("PUNA_", "PYTHON"))},
        **dict.fromkeys(_OFFLINE_SWITCHES, "1"),
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), proxy_url),
        "HOME": str(home),
        "PATH": os.pathsep.join(map(str, search_path)),
    }
