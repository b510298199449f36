"""/api/check: runs `puna check` on a stored model."""

from puna.protocol import Json
from puna.server.context import RequestContext
from puna.server.schemas.fields import ModelNameBody
from puna.server.subprocess_task import CheckTask, get_task_result


async def check_model(context: RequestContext) -> Json:
    body = context.parse_body(ModelNameBody)
    context.memory.release()  # the task would otherwise wait for this request's own reservation
    return await get_task_result(CheckTask(body.model_name), context.evict_idle_model)
