"""Data-parallel serving on Ray Serve: one HTTP endpoint in front of several replicas, each with a `Supervisor`.

The head node serves HTTP and owns the store. Ray routes each request to a replica and restarts failed replicas.
"""

import importlib.util
import os
import re

from puna.errors import RequestError, UnsupportedError
from puna.server.address import Address


def serve_cluster(address: Address, cluster: str, replicas: str) -> None:
    """Serve until SIGTERM or SIGINT. `replicas` is a fixed count `N`, or `MIN-MAX` for autoscaling."""
    match = re.fullmatch(r"([1-9]\d{0,3})(?:-([1-9]\d{0,3}))?", replicas.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise RequestError(f"--replicas is {replicas!r}. Write a count such as 4, or a range such as 2-8.")
    if importlib.util.find_spec("ray") is None:
        raise UnsupportedError("--ray needs Ray Serve. Run `pip install '.[ray]'` in a clone of puna.")
    os.environ.update(get_ray_environment(is_local=cluster == "local"))
    from puna.integrations.ray.head import run_head

    run_head(address, cluster, int(match[1]), int(match[2] or match[1]))


def get_ray_environment(*, is_local: bool) -> dict[str, str]:
    """Return the environment variables that must be set before Ray is imported."""
    # Despite its name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 binds the cluster to loopback on Linux too. Each replica
    # still opens one port on every interface, so token authentication is enabled.
    loopback_variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    return {"RAY_USAGE_STATS_ENABLED": "0"} | (loopback_variables if is_local else {})
