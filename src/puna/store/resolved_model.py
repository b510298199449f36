"""The file paths and settings that are needed to run a model, independent of its source."""

from pathlib import Path

from msgspec import Struct, structs

from puna.formats.modelfile import Modelfile
from puna.protocol import Message, Options


class ResolvedModel(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Plain data that can be sent to a worker process. Paths are absolute, and an empty string means unset."""

    name: str  # the display name, or the path as the user wrote it
    weights: str  # a GGUF, a part of a split GGUF, or a model directory
    digest: str = ""  # hex without a prefix; it changes whenever the model changes
    adapters: tuple[str, ...] = ()
    projectors: tuple[str, ...] = ()
    draft: str = ""
    template: str = ""  # a Go template
    system: str = ""
    parameters: Options = Options()
    generation_defaults: Options = Options()  # from the config blob
    messages: tuple[Message, ...] = ()
    licenses: tuple[str, ...] = ()
    renderer: str = ""
    parser: str = ""
    requires: str = ""

    @property
    def projector_path(self) -> Path | None:
        return Path(self.projectors[0]) if self.projectors else None

    def apply_modelfile(self, modelfile: Modelfile) -> ResolvedModel:
        """Return this model with the settings of `modelfile` applied. The caller resolves the Modelfile's paths."""
        parameters = {key: value for key, value in structs.asdict(modelfile.parameters).items() if value is not None}
        replaced_fields = ("template", "system", "messages", "renderer", "parser", "requires")
        # An inherited renderer would take precedence over the user's TEMPLATE.
        overrides_renderer = modelfile.template and not modelfile.renderer
        base = structs.replace(self, renderer="", parser="") if overrides_renderer else self
        return structs.replace(
            base,
            parameters=structs.replace(self.parameters, **parameters),
            licenses=tuple(dict.fromkeys(self.licenses + modelfile.licenses)),
            **{key: getattr(modelfile, key) or getattr(base, key) for key in replaced_fields},
        )

    def to_modelfile(self) -> Modelfile:
        return Modelfile(
            sources=(self.weights, *self.projectors),
            **{key: getattr(self, key) for key in Modelfile.__struct_fields__ if key in self.__struct_fields__},
        )
