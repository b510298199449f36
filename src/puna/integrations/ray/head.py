"""Joins or starts a cluster, deploys the replicas, and serves the APIs in front of them."""

import logging
import socket
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest.mock import patch

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from starlette.types import ASGIApp, Receive, Scope, Send

from puna import settings, system
from puna.errors import PunaError
from puna.integrations.ray.model_transfer import HeadNode, pin_to_head
from puna.integrations.ray.replica import Replica
from puna.integrations.ray.runtime import ClusterRuntime
from puna.integrations.ray.status_store import ReplicaStatusStore
from puna.server.address import Address
from puna.server.app import build_app
from puna.server.lifecycle import DRAIN_SECONDS, open_listener, run_app
from puna.server.metrics import Metrics
from puna.server.preload import preload_models
from puna.store import Store

log = logging.getLogger("puna")

_DEFAULT_PARALLEL_REQUESTS = 32  # per replica; further requests are routed to the next replica on the hash ring
_TARGET_ONGOING_REQUESTS = 8  # the autoscaling target per replica
_OBJECT_STORE_BYTES = 200 << 20  # it holds only messages, and Ray's default is a third of the memory
_STATUS_PATHS = ("/api/ps", "/api/stats", "/metrics", "/health")
_CONNECT_TIMEOUT_SECONDS = 10
_LOGGING_CONFIG = {"enable_access_log": False, "log_level": "WARNING"}


def run_head(address: Address, cluster: str, min_replicas: int, max_replicas: int) -> None:
    store = Store()
    thread_count = settings.get_thread_count()
    if cluster == "local":
        thread_count = thread_count or max(system.count_usable_cores() // max_replicas, 1)
    with open_listener(address) as listener, ExitStack() as stack:
        _connect_to_cluster(cluster, (thread_count or 1) * max_replicas)
        stack.callback(ray.shutdown)
        # The name is deterministic, so a restart replaces the deployment that a killed head left behind.
        app_name = f"puna-{socket.gethostname()}-{listener.getsockname()[1]}"
        head = HeadNode(ray.get_runtime_context().get_node_id(), str(store.root))
        status_store = pin_to_head(head, ReplicaStatusStore, max_restarts=-1, max_task_retries=-1).remote()
        overrides = settings.get_runtime_settings() | ({"PUNA_THREADS": str(thread_count)} if thread_count else {})
        deployment_options = _build_deployment_options(min_replicas, max_replicas, thread_count)
        replicas = serve.deployment(Replica, **deployment_options).bind(head, status_store, overrides)
        gcs_address = ray.get_runtime_context().gcs_address
        log.info(
            "Waiting for Ray at %s to start %d replicas, each on %d free cores",
            gcs_address,
            min_replicas,
            thread_count or 1,
        )
        serve.start(proxy_location="Disabled", logging_config=_LOGGING_CONFIG)
        stack.callback(serve.delete, app_name)
        try:
            runtime = ClusterRuntime(serve.run(replicas, name=app_name, route_prefix=None), status_store)
        except RuntimeError as error:
            raise PunaError(
                f"the replicas did not start. Check that every node has the same puna version. {error}"
            ) from error

        async def close() -> None:
            stack.close()  # the `with` block never exits, because uvicorn re-raises the signal that stopped it

        metrics = Metrics(runtime)
        app = _add_status_refresh(build_app(runtime, store, metrics), runtime)
        run_app(app, address, listener, close, lambda: preload_models(runtime, store), metrics=metrics)


def disable_api_server() -> AbstractContextManager[Any]:
    """Disable Ray's API server. It is unused, and queries cloud metadata services even with usage reporting off."""
    return patch("ray._private.node.Node.start_api_server")


def _start_local_cluster(core_count: int) -> None:
    with disable_api_server():
        ray.init(
            "local",
            num_cpus=core_count,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
        )


def _connect_to_cluster(cluster: str, core_count: int) -> None:
    try:
        if cluster == "local":
            _start_local_cluster(core_count)
        else:
            host, _, port = cluster.rpartition(":")
            if cluster != "auto":  # fail early: Ray retries an unreachable address for 20 minutes
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(cluster, logging_level=logging.WARNING)
    except (OSError, ValueError, OverflowError, RayError) as error:
        raise PunaError(
            f"cannot join Ray at {cluster}: {error}. Give the HOST:PORT of `ray start --head`, `auto` or `local`, "
            "on a machine that is a node of that cluster."
        ) from error


def _build_deployment_options(min_replicas: int, max_replicas: int, thread_count: int | None) -> dict[str, Any]:
    parallel_requests = settings.get_num_parallel() or _DEFAULT_PARALLEL_REQUESTS
    options: dict[str, Any] = {}
    if min_replicas == max_replicas:
        options["num_replicas"] = min_replicas
    else:
        options["autoscaling_config"] = {
            "min_replicas": min_replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": min(_TARGET_ONGOING_REQUESTS, parallel_requests),
        }
    if not thread_count:  # a replica then uses all the cores of its node
        options["max_replicas_per_node"] = 1
    return options | {
        "ray_actor_options": {"num_cpus": thread_count or 1},
        "max_ongoing_requests": parallel_requests,
        "max_queued_requests": settings.get_max_queue(),
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": _LOGGING_CONFIG,
        "request_router_config": RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
            request_router_kwargs={"num_virtual_nodes": 400, "num_fallback_replicas": max_replicas - 1},
        ),
    }


def _add_status_refresh(app: ASGIApp, runtime: ClusterRuntime) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _STATUS_PATHS:
            await runtime.refresh_statuses()
        await app(scope, receive, send)

    return handle_request
