import asyncio
import sys

from puna.runtime.workers.supervisor import Supervisor
from puna.store import resolve_local_model

VRAM_BYTES = 123_456_789
WORKER_PROGRAM = f"""
from puna.backends import registry
from puna.runtime.workers.worker import main

registry.get_vram_bytes = lambda: {VRAM_BYTES}
main()
"""


def test_a_loaded_model_reports_its_vram_before_any_step(tiny_directory):
    async def measure_vram():
        runtime = Supervisor((sys.executable, "-c", WORKER_PROGRAM))
        resolved_model = resolve_local_model(str(tiny_directory))
        try:
            await runtime.load_model(resolved_model)
            sizes = [runtime.list_loaded_models()[0].stats.video_bytes]
            await runtime.compute_logits(resolved_model, [1, 2, 3])
            sizes.append(runtime.get_stats().engine.video_bytes)
            await runtime.unload_model(resolved_model)
            return [*sizes, runtime.get_stats().engine.video_bytes]
        finally:
            await runtime.close(timeout=0)

    assert asyncio.run(measure_vram()) == [VRAM_BYTES, VRAM_BYTES, 0]
