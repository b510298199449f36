"""A two-node Ray cluster on loopback, with one core and one store per node, and an HTTP client for it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from puna.integrations.ray import get_ray_environment
from tests.support.processes import PUNA_COMMAND, find_free_port, run_process
from tests.support.stores import build_environment


@contextmanager
def start_two_nodes(store, second_store):
    """Yield the cluster's address, and the environment for a process on the first node."""
    env = build_environment(
        store, **get_ray_environment(is_local=True), RAY_AUTH_TOKEN=os.urandom(16).hex(), PUNA_THREADS="1"
    )
    command = [sys.executable, "-m", __name__, str(second_store.root)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], text=True, **pipes) as nodes:
        yield next(line.split()[1] for line in nodes.stdout if line.startswith("address ")), env


@contextmanager
def start_puna_server(env, *flags):
    """Run `puna serve`, and yield an HTTP client once /health responds."""
    host = f"127.0.0.1:{find_free_port()}"
    with (
        run_process([*PUNA_COMMAND, "serve", *flags], env | {"PUNA_HOST": host}, url=f"http://{host}") as process,
        httpx.Client(base_url=f"http://{host}", timeout=300, trust_env=False) as client,
    ):
        try:
            client.get("/health").raise_for_status()
            yield client
        finally:
            process.terminate()
            process.wait()


def stream_chat(client, model, *contents, **options):
    """Yield the response lines of /api/chat. `contents` alternate between user and assistant, user first."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    body = {"model": model, "messages": messages, "options": {"temperature": 0, **options}}
    with client.stream("POST", "/api/chat", json=body) as response:
        yield from map(json.loads, response.iter_lines())


def _run_nodes(second_store):
    from ray.cluster_utils import Cluster

    from puna.integrations.ray.head import disable_api_server

    cluster = Cluster()
    node_options = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
    try:
        with disable_api_server():
            cluster.add_node(**node_options)
        os.environ["PUNA_MODELS"] = second_store
        cluster.add_node(**node_options)
        print("address", cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _run_nodes(sys.argv[1])
