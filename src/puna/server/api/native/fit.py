"""/api/fit: runs `puna fit --json` on a stored model."""

from puna.protocol import Json
from puna.server.context import RequestContext
from puna.server.schemas.fields import ModelNameBody
from puna.server.subprocess_task import FitTask, get_task_result


async def fit_model(context: RequestContext) -> Json:
    resolved_model = context.resolve_model(context.parse_body(ModelNameBody).model_name)
    context.memory.release()  # the task would otherwise wait for this request's own reservation
    return await get_task_result(FitTask(resolved_model.name), context.evict_idle_model)
