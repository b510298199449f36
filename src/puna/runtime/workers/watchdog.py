"""Distinguishes a hung worker from a slow one.

The duration of a call is no evidence: a load or a prefill may take minutes on a loaded machine. A worker is hung if

- it uses no CPU time, and either is stopped by a signal or has unanswered calls while all its threads sleep;
- or one step exceeds a timeout that grows with its work, which covers a busy loop. Time in which the worker waits for
  a core or for the disk does not count.
"""

from puna.system import ProcessActivity

SAMPLE_INTERVAL_SECONDS = 1.0
MIN_STEP_TIMEOUT_SECONDS = 300.0
_MIN_BYTE_TOKENS_PER_SECOND = 5e8  # a prefill of one token per second for 500 MB of weights
_LONGEST_STEP_FACTOR = 10  # attention makes steps slower as a context grows
# These count samples rather than elapsed time, so that suspending the whole machine does not reach them.
_UNRESPONSIVE_SAMPLE_COUNT = 2
_MAX_STOPPED_SAMPLE_COUNT = 5
_MAX_SLEEPING_SAMPLE_COUNT = 30


def estimate_max_step_seconds(token_count: int, weight_bytes: int) -> float:
    """Return the duration of a forward pass on a very slow machine."""
    return token_count * weight_bytes / _MIN_BYTE_TOKENS_PER_SECOND


class Watchdog:
    def __init__(self) -> None:
        self._cpu_seconds = 0.0
        self._stalled_sample_count = 0
        self._silent_seconds = 0.0  # of running, since any output
        self._step_seconds = 0.0  # since the engine thread's last output
        self._longest_step_seconds = 0.0
        self._step_extension_seconds = 0.0

    @property
    def is_unresponsive(self) -> bool:
        return self._stalled_sample_count >= _UNRESPONSIVE_SAMPLE_COUNT or self._busy_seconds > self._step_timeout / 2

    @property
    def _busy_seconds(self) -> float:
        return max(self._silent_seconds, self._step_seconds)

    @property
    def _step_timeout(self) -> float:
        work_timeout = MIN_STEP_TIMEOUT_SECONDS + self._step_extension_seconds
        return max(work_timeout, _LONGEST_STEP_FACTOR * self._longest_step_seconds)

    def record_output(self) -> None:
        self._stalled_sample_count = 0
        self._silent_seconds = 0.0

    def record_step(self) -> None:
        """Record output of the engine thread. Other threads still answer calls while that one hangs."""
        self._longest_step_seconds = max(self._longest_step_seconds, self._step_seconds)
        self._step_seconds = 0.0
        self._step_extension_seconds = 0.0

    def extend_step_timeout(self, seconds: float) -> None:
        self._step_extension_seconds = seconds

    def record_sample(
        self, activity: ProcessActivity, *, expects_output: bool, expects_step: bool = False
    ) -> str | None:
        """Return the cause, as a predicate, if `activity` shows that the worker is hung."""
        running_seconds = min(max(activity.cpu_seconds - self._cpu_seconds, 0), SAMPLE_INTERVAL_SECONDS)
        is_blocked = activity.is_stopped or (activity.is_sleeping and expects_output)
        is_stalled = is_blocked and activity.cpu_seconds == self._cpu_seconds
        self._cpu_seconds = activity.cpu_seconds
        self._stalled_sample_count = self._stalled_sample_count + 1 if is_stalled else 0
        max_sample_count = _MAX_STOPPED_SAMPLE_COUNT if activity.is_stopped else _MAX_SLEEPING_SAMPLE_COUNT
        if self._stalled_sample_count >= max_sample_count:
            state = "stopped by a signal" if activity.is_stopped else "no output and no CPU time"
            return f"hung ({state} for {self._stalled_sample_count * SAMPLE_INTERVAL_SECONDS:g} s) and was killed"
        self._silent_seconds = self._silent_seconds + running_seconds if expects_output else 0.0
        step_increment = SAMPLE_INTERVAL_SECONDS if activity.is_sleeping else running_seconds
        self._step_seconds = self._step_seconds + step_increment if expects_step else 0.0
        if self._busy_seconds > self._step_timeout:
            return f"hung (no progress for {self._step_timeout:.0f} s) and was killed"
        return None
