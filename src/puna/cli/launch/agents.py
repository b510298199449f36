"""The arguments and environment variables that point each coding agent at a server, with no edit to its files."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from puna.errors import RequestError
from puna.protocol import Json

AgentName = Literal["codex", "claude", "opencode"]

_PROVIDER = "puna"
_KEY_VARIABLE = "PUNA_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000  # the default of Claude Code and opencode
_REQUEST_TIMEOUT_MS = str(3600 * 1000)  # a prefill on a CPU can exceed the default timeouts
_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Each of these takes precedence over ANTHROPIC_BASE_URL or ANTHROPIC_AUTH_TOKEN, or sends another host's credentials.
_CLAUDE_CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)


@dataclass(frozen=True, kw_only=True)
class ModelEndpoint:
    url: str
    api_key: str
    model: str
    context_length: int
    capabilities: Sequence[str]

    @property
    def max_output_tokens(self) -> int:
        """Agents subtract this from the context length to get their compaction threshold."""
        return min(self.context_length // 4, _MAX_OUTPUT_TOKENS)


class Invocation(NamedTuple):
    """The API key is never in `arguments`, which other users can read."""

    arguments: list[str]
    variables: dict[str, str]


class Agent(NamedTuple):
    npm_package: str
    min_context_length: int  # below this, the agent's own prompt leaves it almost no tokens before compaction
    # Takes the user's arguments, and a private directory that exists until the agent exits.
    build_invocation: Callable[[ModelEndpoint, Sequence[str], Path], Invocation]


def _build_codex_invocation(endpoint: ModelEndpoint, arguments: Sequence[str], _: Path) -> Invocation:
    config: Json = {
        "model": endpoint.model,
        "review_model": endpoint.model,
        "model_context_window": endpoint.context_length,
        "model_provider": _PROVIDER,
        f"model_providers.{_PROVIDER}.name": _PROVIDER,
        f"model_providers.{_PROVIDER}.base_url": f"{endpoint.url}/v1",
        f"model_providers.{_PROVIDER}.wire_api": "responses",
        f"model_providers.{_PROVIDER}.env_key": _KEY_VARIABLE,
    }
    if "vision" not in endpoint.capabilities:
        config["features.view_image"] = False
    overrides = [f"--config={key}={json.dumps(value)}" for key, value in config.items()]
    return Invocation([*overrides, *arguments], {_KEY_VARIABLE: endpoint.api_key})


def _build_claude_invocation(endpoint: ModelEndpoint, arguments: Sequence[str], directory: Path) -> Invocation:
    variables = {
        **dict.fromkeys(_CLAUDE_CLEARED_VARIABLES, ""),
        **dict.fromkeys(_CLAUDE_MODEL_VARIABLES, endpoint.model),
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output_tokens),
        "API_TIMEOUT_MS": _REQUEST_TIMEOUT_MS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _REQUEST_TIMEOUT_MS,
    }
    # `env` in the user's settings.json overrides the environment, and `--settings` overrides that.
    settings_path = directory / "settings.json"
    settings_path.write_text(json.dumps({"env": variables}))
    return Invocation(["--settings", str(settings_path), "--model", endpoint.model, *arguments], variables)


def _build_opencode_invocation(endpoint: ModelEndpoint, arguments: Sequence[str], _: Path) -> Invocation:
    has_vision = "vision" in endpoint.capabilities
    model = {
        "limit": {"context": endpoint.context_length, "output": endpoint.max_output_tokens},
        "reasoning": "thinking" in endpoint.capabilities,
        "modalities": {"input": ["text", "image"] if has_vision else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"},
        "models": {endpoint.model: model},
    }
    config = _read_inline_opencode_config() | {
        "provider": {_PROVIDER: provider},
        "enabled_providers": [_PROVIDER],
        "model": f"{_PROVIDER}/{endpoint.model}",
        "small_model": f"{_PROVIDER}/{endpoint.model}",
    }
    return Invocation([*arguments], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), _KEY_VARIABLE: endpoint.api_key})


def _read_inline_opencode_config() -> Json:
    try:
        config = json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise RequestError("OPENCODE_CONFIG_CONTENT is not a JSON object, so it cannot be extended. Fix or unset it.")
    return config


AGENTS: dict[AgentName, Agent] = {
    "codex": Agent("@openai/codex", 16_384, _build_codex_invocation),
    "claude": Agent("@anthropic-ai/claude-code", 49_152, _build_claude_invocation),
    "opencode": Agent("opencode-ai", 16_384, _build_opencode_invocation),
}
