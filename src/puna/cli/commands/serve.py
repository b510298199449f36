"""`puna serve`."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from puna import settings
from puna.client.selection import is_ollama_server, probe_puna_server
from puna.errors import PunaError, RequestError
from puna.server.address import Address, get_configured_address


def command(
    *,
    host: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
    preload: Annotated[list[str] | None, Parameter(negative=())] = None,
    config: Path | None = None,
    ray: str | None = None,
    replicas: str | None = None,
) -> None:
    """Serve Ollama's, OpenAI's and Anthropic's APIs at PUNA_HOST, else OLLAMA_HOST, else 127.0.0.1:11434.

    Parameters
    ----------
    host
        The IP address or host name to listen on. 0.0.0.0 is every interface.
    port
        The port to listen on. 0 selects a free one.
    preload
        A stored model to load at startup and keep loaded. Repeat the flag for several.
    config
        The TOML configuration file, in place of PUNA_CONFIG.
    ray
        Run models on a Ray cluster: HOST:PORT, auto, or local to start one on this machine.
    replicas
        With --ray, the number of replicas, or MIN-MAX for autoscaling. The default is 1.
    """
    if config:
        os.environ["PUNA_CONFIG"] = str(config.absolute())
    if preload:
        os.environ["PUNA_PRELOAD"] = ",".join(preload)
    settings.export_config_file()

    from puna.runtime.gpu_advice import describe_unused_gpu
    from puna.server.lifecycle import AddressInUseError, serve
    from puna.server.request_log import configure_logging

    configure_logging()
    if not ray and (advice := describe_unused_gpu()):
        logging.getLogger("puna").warning("%s", advice)
    address = _resolve_address(host, port)
    try:
        if ray:
            from puna.integrations.ray import serve_cluster

            serve_cluster(address, ray, replicas or "1")
        elif replicas:
            raise RequestError("--replicas needs --ray. Add `--ray local` for a cluster on this machine.")
        else:
            serve(address)
    except AddressInUseError:
        raise PunaError(_describe_port_owner(address)) from None


def _resolve_address(host: str | None, port: int | None) -> Address:
    """Return the configured address, with the parts that `host` and `port` override."""
    if host is not None and not re.fullmatch(r"[\w.-]+|\[?[\w.%]*(:[\w.%]*){2,}]?", host, re.ASCII):
        raise RequestError(f"--host is {host!r}. Give only an IP address or a host name, and the port with --port.")
    # A configured scheme and path describe a reverse proxy, so they apply only to clients.
    configured = get_configured_address()
    return Address(host.strip("[]") if host else configured.host, configured.port if port is None else port)


def _describe_port_owner(address: Address) -> str:
    port_hint = f"set PUNA_HOST to another port, such as 127.0.0.1:{address.port % 65535 + 1}"
    if probe_puna_server(address.to_client_address()):
        return f"puna is already serving at {address}. Use that server, or {port_hint}."
    if is_ollama_server(address.to_client_address()):
        return (
            f"Ollama is already serving at {address}. Quit it (`sudo systemctl stop ollama` on Linux), or {port_hint}."
        )
    return f"another program is listening on {address}. Stop it, or {port_hint}."
