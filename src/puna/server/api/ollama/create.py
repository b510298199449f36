"""/api/create: converts the request to a Modelfile, and creates the model in a subprocess."""

import re

from msgspec import field

from puna.errors import RequestError
from puna.formats.modelfile import Modelfile
from puna.protocol import Options
from puna.server.api.ollama import progress
from puna.server.api.ollama.blobs import parse_digest
from puna.server.api.ollama.inference import InputMessage
from puna.server.context import RequestContext
from puna.server.endpoint import HandlerResult
from puna.server.schemas.fields import ModelNameBody
from puna.server.subprocess_task import CreateTask, run_in_subprocess
from puna.store import ModelName


class CreateBody(ModelNameBody, kw_only=True):
    source: str = field(default="", name="from")
    files: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    draft: str = ""
    template: str = ""
    system: str = ""
    license: str | tuple[str, ...] = ()
    parameters: Options = Options()
    messages: tuple[InputMessage, ...] = ()
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    quantize: str = ""
    quantization: str = ""  # deprecated alias of `quantize`
    stream: bool = True
    trial: bool = True

    def to_modelfile(self) -> Modelfile:
        for name in filter(None, (self.model_name, self.source, self.draft)):
            ModelName.parse(name)
        if not (self.source or self.files):
            raise RequestError("neither 'from' or 'files' was specified")
        return Modelfile(
            sources=(self.source,) if self.source else (),
            draft=self.draft,
            template=self.template,
            system=self.system,
            licenses=(self.license,) if isinstance(self.license, str) else self.license,
            parameters=self.parameters,
            messages=tuple(message.to_message(index) for index, message in enumerate(self.messages)),
            renderer=self.renderer,
            parser=self.parser,
            requires=self.requires,
        )


async def create_model(context: RequestContext) -> HandlerResult:
    body = context.parse_body(CreateBody)
    task = CreateTask(
        name=body.model_name,
        modelfile=body.to_modelfile(),
        files={} if body.source else _parse_uploads(body.files),
        adapters=_parse_uploads(body.adapters),
        quantize=body.quantize or body.quantization or None,
        trial=body.trial,
    )
    lines = run_in_subprocess(task, context.memory)
    return await progress.respond_with_progress(context, lines, stream=body.stream)


def _parse_uploads(digests: dict[str, str]) -> dict[str, str]:
    """Validate the digests and sanitize GGUF names such as `model (1).gguf`. No other file refers to a GGUF by name."""
    return {
        re.sub(r"[^\w./-]|^-", "_", name) if name.lower().endswith(".gguf") else name: parse_digest(digest)
        for name, digest in digests.items()
    }
