"""`puna launch`."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import Parameter

from puna import settings
from puna.cli.arguments import ModelArgument
from puna.cli.launch.agents import AGENTS, AgentName, ModelEndpoint
from puna.cli.launch.private_server import run_private_server
from puna.cli.output import print_warnings
from puna.cli.progress import show_progress
from puna.cli.spinner import show_spinner
from puna.client.selection import probe_puna_server
from puna.errors import PunaError, RequestError
from puna.protocol import Options
from puna.server.address import Address, get_configured_address


def command(
    agent: AgentName,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    model: ModelArgument,
) -> None:
    """Start an installed coding agent on a model. If no server is running, one runs until the agent exits.

    Parameters
    ----------
    agent
        Codex CLI, Claude Code or opencode.
    arguments
        The agent's own arguments. Put them after `--`.
    model
        A stored model, or hf.co/ORG/REPO. A missing model is pulled first.
    """
    from puna.store.resolver import is_path

    executable = shutil.which(agent)
    if executable is None:
        raise PunaError(f"`{agent}` is not on PATH. Install it with `npm install -g {AGENTS[agent].npm_package}`.")
    if is_path(model):
        raise RequestError(f"{model} is a path, but a server runs only named models. Import it with `puna create`.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="puna-launch-", ignore_cleanup_errors=True)))
        address = get_configured_address().to_client_address()
        if address.is_loopback and not probe_puna_server(address):
            os.environ["PUNA_API_KEY"] = secrets.token_urlsafe()
            log_path = directory / "server.log"
            address = stack.enter_context(run_private_server(log_path))
            os.environ["PUNA_HOST"] = str(address)
            print(f"Serving at {address} until {agent} exits. The log is {log_path}", file=sys.stderr)
        endpoint = _load_model(address, model)
        _warn_about_context_length(agent, endpoint)
        invocation = AGENTS[agent].build_invocation(endpoint, arguments, directory)
        variables = invocation.variables | _build_proxy_exemption(address)
        exit_status = _run_agent([executable, *invocation.arguments], variables)
    sys.exit(exit_status)


def _load_model(address: Address, name: str) -> ModelEndpoint:
    """Pull and load the model. Its context length depends on the free memory, so only the loaded model has it."""
    from puna.client.http import HttpClient
    from puna.store.names import ModelName

    client = probe_puna_server(address) or HttpClient(address)
    with show_progress() as report:
        handle = client.open_model(name, Options(), report, keep_alive=None, insecure=False)
    if handle.kind != "completion" or not handle.has_template:
        raise RequestError(f"{name} has no chat template, so it cannot call tools. Give a chat model as --model.")
    with show_spinner():
        print_warnings(handle.load())
    parsed_name = ModelName.parse(name)
    lengths = {entry["name"].lower(): entry.get("context_length") for entry in client.list_running_models()}
    context_length = lengths.get(str(parsed_name).lower()) or lengths.get(str(parsed_name.hub_alias).lower())
    if not context_length:
        raise PunaError(
            f"{address} did not keep {name} loaded, so its context length is unknown. "
            "Use a puna server whose PUNA_KEEP_ALIVE is not 0."
        )
    details = handle.get_details()
    return ModelEndpoint(
        url=str(address),
        api_key=settings.get_client_api_key() or "unused",
        model=name,
        context_length=min(context_length, details.get("serving_context_length") or context_length),
        capabilities=details.get("capabilities", ()),
    )


def _warn_about_context_length(agent: AgentName, endpoint: ModelEndpoint) -> None:
    min_length = AGENTS[agent].min_context_length
    if endpoint.context_length < min_length:
        warning = (
            f"{endpoint.model} has a context length of {endpoint.context_length} tokens, and {agent} needs about "
            f"{min_length}. `puna fit {endpoint.model}` shows what limits it."
        )
        print_warnings([warning])


def _build_proxy_exemption(address: Address) -> dict[str, str]:
    """Return variables that keep requests to a loopback `address` away from HTTP_PROXY."""
    if not address.is_loopback:
        return {}
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt_hosts == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, (exempt_hosts, address.host))))


def _run_agent(command_line: Sequence[str], variables: dict[str, str]) -> int:
    """Return the agent's exit status, as a shell reports it."""
    try:
        process = subprocess.Popen(command_line, env=os.environ | variables)
    except OSError as error:
        raise PunaError(f"cannot run {command_line[0]}: {error.strerror}. Reinstall it.") from None
    with process:
        try:
            while process.returncode is None:
                with suppress(KeyboardInterrupt):  # the agent receives Ctrl-C too, and decides whether to exit
                    process.wait()
        finally:
            process.send_signal(signal.SIGTERM)  # no effect if it has exited
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
