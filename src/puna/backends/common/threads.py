"""The number of CPU threads that a runner uses."""

from puna import settings
from puna.backends.interface import RunnerOptions
from puna.system.topology import count_compute_threads


def get_thread_count(options: RunnerOptions) -> int:
    """Return the request's `num_thread`, else the configured thread count, else the default for this processor."""
    return options.thread_count or settings.get_thread_count() or count_compute_threads()
