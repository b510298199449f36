"""Built-in templates for the models in Ollama's library that specify a RENDERER and have no chat template."""

from puna.chat.conversation import Template
from puna.chat.renderers.gemma import FUNCTION_GEMMA, GemmaRenderer
from puna.chat.renderers.qwen import Qwen3Renderer, Qwen35Renderer, QwenCoderRenderer

RENDERERS: dict[str, Template] = {
    "qwen3-vl-instruct": Qwen3Renderer(supports_thinking=False),
    "qwen3-vl-thinking": Qwen3Renderer(supports_thinking=True),
    "qwen3-coder": QwenCoderRenderer(),
    "qwen3.5": Qwen35Renderer(),
    "qwen3.8": Qwen35Renderer(),
    "gemma4": GemmaRenderer(),
    "gemma4-small": GemmaRenderer(),
    "gemma4-large": GemmaRenderer(emits_empty_thinking=True),
    "functiongemma": FUNCTION_GEMMA,
}
