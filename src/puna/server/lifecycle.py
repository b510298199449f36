"""Server startup and graceful shutdown: the listening socket, uvicorn, and systemd notifications."""

import asyncio
import errno
import gc
import logging
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from puna import settings, system
from puna.errors import PunaError
from puna.runtime.workers.supervisor import Supervisor
from puna.server.access_control import AccessControlMiddleware
from puna.server.address import Address
from puna.server.app import build_app
from puna.server.connections import MAX_CONNECTIONS, LimitedHttpProtocol
from puna.server.metrics import Metrics
from puna.server.preload import preload_models
from puna.server.request_log import RequestLogMiddleware
from puna.store import Store
from puna.version import __version__

log = logging.getLogger("puna")

DRAIN_SECONDS = 30
# Exceeds the idle timeout of clients and proxies, so that they never reuse a connection that the server is closing.
_KEEP_ALIVE_TIMEOUT_SECONDS = 120
_TICKS_PER_SECOND = 10  # of uvicorn's main loop

_Hook = Callable[[], Awaitable[None]]


class AddressInUseError(PunaError):
    pass


def serve(address: Address) -> None:
    """Serve requests until SIGTERM or SIGINT."""
    system.limit_malloc_arenas(always=True)
    runtime = Supervisor()
    store = Store()
    with open_listener(address) as listener:
        log.info("puna %s, with the models in %s", __version__, store.root)
        metrics = Metrics(runtime)
        app = build_app(runtime, store, metrics)
        run_app(
            app,
            address,
            listener,
            lambda: runtime.close(timeout=0),
            lambda: preload_models(runtime, store),
            metrics=metrics,
        )


def open_listener(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AddressInUseError(f"{address} is in use") from None
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise PunaError(f"cannot listen on {address}: {cause}. Set PUNA_HOST to an address of this machine.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm would delay streamed tokens
    return listener


def run_app(
    app: ASGIApp,
    address: Address,
    listener: socket.socket,
    close: _Hook,
    prepare: _Hook | None = None,
    *,
    metrics: Metrics | None = None,
) -> None:
    """Serve `app` behind the request log and access control. Finished requests are counted in `metrics`.

    `prepare` runs before the first request. `close` runs once requests have drained, or after `DRAIN_SECONDS`.
    """
    api_keys = settings.get_api_keys()
    key_file = settings.get_api_keys_file()
    allowed_hosts = [address.host, *settings.get_allowed_hosts()]
    if not address.is_loopback and not api_keys and not key_file:
        log.warning("Anyone who can reach this address can run, create and delete models. PUNA_API_KEY limits that.")
    # Half of the file descriptors are left for workers' pipes, blobs and transfers.
    max_connections = system.raise_descriptor_limit(2 * MAX_CONNECTIONS) // 2
    origins = settings.get_allowed_origins()
    app = AccessControlMiddleware(
        app, allowed_hosts=allowed_hosts, origins=origins, api_keys=api_keys, key_file=key_file
    )
    config = uvicorn.Config(
        RequestLogMiddleware(app, metrics),
        http=cast(Any, partial(LimitedHttpProtocol, max_connections=max_connections, metrics=metrics)),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS + 2,
    )
    _Server(config, Address(address.host, listener.getsockname()[1]), close, prepare).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, address: Address, close: _Hook, prepare: _Hook | None) -> None:
        super().__init__(config)
        self._address = address
        self._close = close
        self._prepare = prepare

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._prepare:
            await self._run_until_signal(self._prepare)
        if self.should_exit:
            return await self._close()
        await super().startup(sockets)
        # The CLI defers garbage collection. A server needs it: a failed request leaves a cycle that holds its body.
        gc.freeze()
        gc.set_threshold(1000)
        sys.setswitchinterval(0.00025)  # a thread that parses a large body must not keep the GIL from the event loop
        log.info("Listening on %s", self._address)
        _notify_systemd(b"READY=1")

    async def _run_until_signal(self, hook: _Hook) -> None:
        """Run `hook`, and cancel it on SIGTERM or SIGINT. If it raises, close the runtime and re-raise."""
        task = asyncio.ensure_future(hook())
        while not (task.done() or self.should_exit):  # uvicorn's signal handler only sets `should_exit`
            await asyncio.wait([task], timeout=0.1)
        was_running = task.cancel()
        if not was_running and task.exception():
            await self._close()
            task.result()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            for connection in list(self.server_state.connections):
                cast(LimitedHttpProtocol, connection).enforce_timeout()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping. Running requests have %d seconds to finish; Ctrl-C aborts them now.", DRAIN_SECONDS)
        _notify_systemd(b"STOPPING=1")
        drain_task = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([drain_task], timeout=DRAIN_SECONDS)
        await self._close()  # requests that are still running end with an error frame
        await drain_task


def _notify_systemd(state: bytes) -> None:
    if name := settings.get_notify_socket():
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.sendto(state, "\0" + name[1:] if name.startswith("@") else name)
        except OSError as error:
            log.warning("cannot reach the service manager at %s: %s", name, error.strerror)
