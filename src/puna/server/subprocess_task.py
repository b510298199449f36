"""Runs create, check, fit and show in a subprocess, so that a crash or an OOM kill cannot take down the server.

The subprocess reads one task from stdin. It writes a JSON line to stdout for each status, result or error.
"""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from puna import system
from puna.errors import PunaError
from puna.formats.modelfile import Modelfile
from puna.protocol import Json
from puna.runtime.memory.admission import EvictionCallback, MemoryReservation
from puna.runtime.memory.budget import MemoryBudget
from puna.system import processes
from puna.units import format_size

_MAX_LINE_BYTES = 1 << 28  # a verbose ShowTask sends the full vocabulary in one line
_INITIAL_RESERVATION_BYTES = 100_000_000  # the interpreter, its libraries, a small vocabulary and a few tensor rows
_RESERVATION_STEP_BYTES = 50_000_000
_MIN_UNUSED_BYTES = 20_000_000  # of the reservation; about the most that a task allocates between two samples
_SAMPLE_INTERVAL_SECONDS = 0.02
_TRIAL_STATUS = "trying the model"  # from here on, `create` plans its own memory against the same limits


class CreateTask(Struct, frozen=True, tag=True, kw_only=True):
    name: str
    modelfile: Modelfile  # refers to models by name, never by path
    files: dict[str, str]  # the digests of uploaded blobs, by file name
    adapters: dict[str, str]
    quantize: str | None
    trial: bool

    def run(self, send: Callable[[object], None]) -> None:
        from puna.convert.create import create_model

        create_model(
            self.name,
            self.modelfile,
            send,
            quantize=self.quantize,
            files=self.files,
            adapters=self.adapters,
            trial=self.trial,
            allow_paths=False,
        )


class CheckTask(Struct, frozen=True, tag=True):
    name: str

    def run(self, send: Callable[[object], None]) -> None:
        from puna.tools.check import check_stored_model

        send(check_stored_model(self.name))


class FitTask(Struct, frozen=True, tag=True):
    name: str

    def run(self, send: Callable[[object], None]) -> None:
        from puna.store import Store, resolve_local_model
        from puna.tools.fit import compute_memory_fit

        send(compute_memory_fit(resolve_local_model(self.name, Store(), allow_paths=False)).to_json())


class ShowTask(Struct, frozen=True, tag=True):
    name: str
    verbose: bool

    def run(self, send: Callable[[object], None]) -> None:
        from puna.tools.show import show_model

        send(show_model(self.name, verbose=self.verbose))


TaskRequest = CreateTask | CheckTask | FitTask | ShowTask


async def get_task_result(
    task: CheckTask | FitTask | ShowTask, evict_idle_model: EvictionCallback | None = None
) -> Json:
    with MemoryReservation(evict_idle_model) as reservation:
        async with aclosing(run_in_subprocess(task, reservation)) as lines:
            return [line async for line in lines][-1]


async def run_in_subprocess(task: TaskRequest, reservation: MemoryReservation) -> AsyncGenerator[Json]:
    """Yield the lines that `task` sends, once its memory is free. Closing the generator terminates the subprocess."""
    await reservation.reserve_bytes(_INITIAL_RESERVATION_BYTES, f"The subprocess for {task.name}", in_subprocess=True)
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__]
    options = processes.get_child_options(command)  # a Ctrl-C should only drain the server
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=_MAX_LINE_BYTES, **options)
    processes.bind_to_parent(process.pid)
    assert process.stdin and process.stdout
    monitor_task = asyncio.create_task(_extend_reservation(process.pid, reservation, task.name))
    try:
        process.stdin.write(msgspec.json.encode(task))
        process.stdin.close()
        async for text in process.stdout:
            line = msgspec.json.decode(text, type=Json)
            if "error" in line:
                error = PunaError(line["error"])
                error.http_status = line["http_status"]
                await process.wait()
                raise error
            if line.get("status") == _TRIAL_STATUS:
                monitor_task.cancel()
            yield line
        exit_status = await process.wait()
        if monitor_task.done() and not monitor_task.cancelled() and (memory_error := monitor_task.result()):
            raise memory_error
        if exit_status:
            raise PunaError(f"The subprocess for {task.name} exited with status {exit_status}. See the server's log.")
    finally:
        monitor_task.cancel()
        with suppress(ProcessLookupError):
            process.terminate()


async def _extend_reservation(pid: int, reservation: MemoryReservation, name: str) -> PunaError | None:
    """Keep `reservation` ahead of the growth of process `pid`, which is suspended while it waits for memory.

    If there is none, kill the process and return the error.
    """
    import psutil

    granted_bytes = _INITIAL_RESERVATION_BYTES
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while True:
            await asyncio.sleep(_SAMPLE_INTERVAL_SECONDS)
            resident_bytes = system.get_resident_bytes(pid)
            if granted_bytes - resident_bytes >= _MIN_UNUSED_BYTES:
                continue
            process.suspend()
            try:
                reservation.mark_resident()
                purpose = f"Beyond its {format_size(resident_bytes)}, the subprocess for {name}"
                await reservation.reserve_bytes(_RESERVATION_STEP_BYTES, purpose, in_subprocess=True)
            except PunaError as error:
                process.kill()  # a signal handler would not run before a native call had finished allocating
                return error
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
            granted_bytes = resident_bytes + _RESERVATION_STEP_BYTES
    return None


def main() -> None:
    input_file, output_file = processes.take_standard_pipes()
    system.set_oom_score_adj()
    MemoryBudget.default_root_pid = os.getppid()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes partially written files

    def send(line: object) -> None:
        output_file.write(msgspec.json.encode(line) + b"\n")
        output_file.flush()

    try:
        msgspec.json.decode(input_file.read(), type=TaskRequest).run(send)
    except PunaError as error:
        send({"error": str(error), "http_status": error.http_status})
    except KeyboardInterrupt, BrokenPipeError:
        os._exit(1)


if __name__ == "__main__":
    main()
