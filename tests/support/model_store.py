"""A store of tiny models for the tests of the server and of `puna run`."""

from puna.convert.create import create_model
from puna.formats.modelfile import Modelfile
from puna.store import Store
from tests.support.scripted import TOOLS_TEMPLATE, write_scripted_directory
from tests.support.tiny import write_tiny_directory

HELLO = "Hello there, world!"
THINKING_TEXT = "Paris needs a look."
WEATHER_ARGUMENTS = {"city": "Paris {left bank}\nFrance"}
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": [WEATHER_ARGUMENTS["city"]]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
UNICODE_TEXT = "👩‍👩‍👧 𠮷野家 한국어!"
# A `logit_bias` that suppresses every end token, so that generation runs to the token limit.
SUPPRESS_EOS_BIAS = {"0": -100, "1": -100, "2": -100}

_BYTES = UNICODE_TEXT.encode()
_SCRIPTS = {
    "hello": (["Hello", " there,", " world!"], None),
    "unicode": ([_BYTES[start : start + 5] for start in range(0, len(_BYTES), 5)], None),
    "thinker": (
        ["<think>", "\nParis needs", " a look.\n", "</think>", "\n\nHello", " there,", " world!"],
        TOOLS_TEMPLATE,
    ),
    # The tool-call grammar forces the text between the last two tokens.
    "caller": (["<think>", f"\n{THINKING_TEXT}\n", "</think>", "\n\n", "<tool_call>", "</tool_call>"], TOOLS_TEMPLATE),
}


def add_model(root, name, source, **settings):
    create_model(name, Modelfile(sources=(str(source),), **settings), store=Store(root), trial=False)


def populate_store(directory):
    """Create the random model `tiny` and the scripted models. Return the store's root, inside `directory`."""
    root = directory / "store"
    add_model(root, "tiny", write_tiny_directory(directory / "tiny"))
    for name, (pieces, template) in _SCRIPTS.items():
        add_model(root, name, write_scripted_directory(directory / name, pieces, template=template))
    return root
