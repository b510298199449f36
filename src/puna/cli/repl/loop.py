"""The REPL of `puna run` and its slash commands."""

import shlex
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from puna.cli.commands import list as list_command
from puna.cli.commands.show import print_model
from puna.cli.image_paths import attach_images
from puna.cli.inputs import parse_format_flag
from puna.cli.output import print_table, sanitize_text
from puna.cli.progress import show_progress
from puna.cli.repl.editor import LineEditor
from puna.cli.repl.session import Session
from puna.cli.spinner import show_spinner
from puna.client.interface import ModelHandle
from puna.errors import PunaError, RequestError
from puna.formats.modelfile import iterate_parameters, parse_parameter
from puna.message_parts import build_message, decode_image_strings, insert_images
from puna.protocol import Delta, Json, Message, Options

_HELP = {
    "": {
        "/set": "Change a setting of this chat",
        "/show": "Show the model's details",
        "/load MODEL": "Load another model and clear the conversation",
        "/save MODEL": "Store this chat and its settings as a model",
        "/list": "List stored models",
        "/clear": "Clear the conversation",
        "/bye": "Exit",
        "/?, /help": "Show help, such as /help set",
        '"""': "Begin or end a multi-line message",
        "./photo.jpg": "Attach an image, by its path anywhere in a message",
        "Ctrl-C": "Stop the reply",
    },
    "set": {
        "/set parameter NAME VALUE": "Set a parameter, such as temperature 0.2",
        "/set system TEXT": "Set the system message",
        "/set format json": "Answer in JSON. A schema or a schema file may replace json",
        "/set noformat": "Answer in free text",
        "/set think [LEVEL]": "Think before answering, at a level such as low or high",
        "/set nothink": "Answer without thinking",
        "/set verbose": "Show timings",
        "/set quiet": "Hide timings",
        "/set history": "Save the input history",
        "/set nohistory": "Do not save the input history",
        "/set wordwrap": "Wrap lines between words",
        "/set nowordwrap": "Leave wrapping to the terminal",
    },
    "show": {
        "/show info": "A summary of the model",
        "/show license": "The license",
        "/show modelfile": "The Modelfile",
        "/show parameters": "The model's parameters, and those set in this chat",
        "/show system": "The system message",
        "/show template": "The chat template",
    },
}
_COMPLETIONS = [
    " ".join(word for word in usage.split() if word.islower())
    for topic in _HELP.values()
    for usage in topic
    if usage.startswith("/") and "," not in usage
]


class Repl:
    def __init__(self, session: Session, open_model: Callable[[str], ModelHandle]) -> None:
        self._session = session
        self._open_model = open_model
        self._editor = LineEditor(_COMPLETIONS)
        self._messages: list[Message] = []
        self._commands: dict[str, Callable[[str], None]] = {
            "/set": self._apply_setting,
            "/show": self._show_topic,
            "/load": self._load_model,
            "/save": self._save_model,
            "/list": list_command.command,
            "/clear": self._clear_messages,
            "/help": _print_help,
            "/?": _print_help,
        }

    def run(self) -> None:
        print("Send a message, or /? for help.")
        while True:
            try:
                line = self._editor.read_message()
                word, rest = _split_first_word(line)
                if word.lower() in ("/bye", "/exit"):
                    return
                if command := self._commands.get(word.lower()):
                    command(rest)
                elif word.startswith("/") and word.count("/") == 1 and "\n" not in line:  # not a path such as /a/b
                    print(f"Unknown command {sanitize_text(word)!r}. Type /? for help.")
                elif word:
                    self._send_message(line)
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print("\nUse Ctrl-D or /bye to exit.")
            except PunaError as error:
                print(f"Error: {sanitize_text(str(error))}", file=sys.stderr)

    def _send_message(self, text: str) -> None:
        base_request = self._session.base_request
        text, images = attach_images(text, self._session.model)
        user_message = Message("user", text, images=images)
        if base_request.raw:
            request = replace(base_request, prompt=text, images=images)
        else:
            system_messages = [Message("system", base_request.system)] if base_request.system else []
            request = replace(base_request, messages=(*system_messages, *self._messages, user_message), system=None)
        received_deltas: list[Delta] = []
        try:
            self._session.print_reply(request, received_deltas)
        except KeyboardInterrupt:
            pass
        finally:
            if content := "".join(delta.content for delta in received_deltas):
                thinking = "".join(delta.thinking for delta in received_deltas)
                self._messages += [user_message, Message("assistant", content, thinking)]
        print()

    def _clear_messages(self, _: str) -> None:
        self._messages.clear()
        print("Cleared session context")

    def _load_model(self, name: str) -> None:
        if not name:
            raise RequestError("name a model, as in /load MODEL.")
        print(f"Loading model '{name}'")
        previous_model = self._session.model
        previous_model.close()  # the two models may not fit in memory together
        try:
            self._session.model = self._open_chat_model(name)
        except BaseException:
            self._session.model = self._open_model(previous_model.name)
            raise
        self._messages.clear()

    def _open_chat_model(self, name: str) -> ModelHandle:
        model = self._open_model(name)
        if model.kind != "completion":
            model.close()
            raise RequestError(f"{name} is an encoder, so it cannot chat.")
        with show_spinner():
            model.send_empty_request()
        return model

    def _save_model(self, name: str) -> None:
        if not name:
            raise RequestError("give the new model a name, as in /save MODEL.")
        model = self._session.model
        base_request = self._session.base_request
        # A new model's messages replace those of its base, so the base's are repeated.
        stored_messages = model.get_details().get("messages", ())
        messages = [*map(_parse_stored_message, stored_messages), *self._messages]
        with show_progress() as report:
            model.save_as(name, base_request.system or "", base_request.options, messages, report)
        print(f"Created new model '{name}'")

    def _show_topic(self, topic: str) -> None:
        topic = topic.lower()
        if f"/show {topic}" not in _HELP["show"]:
            return _print_help("show")
        base_request = self._session.base_request
        details = self._session.model.get_details()
        if base_request.system:
            details["system"] = base_request.system
        if topic == "info":
            return print_model(details)
        print(sanitize_text(details.get(topic) or f"The model has no {topic}."))
        if topic == "parameters" and base_request.options != Options():
            print("Set in this chat:")
            print_table([(name, str(value)) for name, value in iterate_parameters(base_request.options)], indent=2)

    def _apply_setting(self, text: str) -> None:
        name, value = _split_first_word(text)
        name = name.lower()
        match name:
            case "parameter" if value:
                return self._set_parameter(*_split_first_word(value))
            case "system" if value:
                self._update_request(system=value)
                return print("Set system message.")
            case "format" if value:
                self._update_request(grammar=parse_format_flag(value))
            case "noformat":
                self._update_request(grammar=None)
            case "think":
                switches = {"": True, "true": True, "false": False}
                self._update_request(think=switches.get(value.lower(), value.lower()))
            case "nothink":
                self._update_request(think=False)
            case "verbose" | "quiet":
                self._session.verbose = name == "verbose"
            case "wordwrap" | "nowordwrap":
                self._session.wrap = name == "wordwrap"
            case "history" | "nohistory":
                self._editor.history.is_enabled = name == "history"
            case _:
                return _print_help("set")
        print(f"Set '{name}' mode.")

    def _set_parameter(self, name: str, text: str) -> None:
        name = name.lower()
        try:
            value = tuple(shlex.split(text)) if name == "stop" else parse_parameter(name, text, "/set parameter")
        except ValueError as error:
            raise RequestError(f"/set parameter stop: {error}. Put each string in quotes.") from None
        self._update_request(options=replace(self._session.base_request.options, **{name: value}))
        print(f"Set parameter '{name}' to '{text}'")

    def _update_request(self, **changes: Any) -> None:
        self._session.base_request = replace(self._session.base_request, **changes)


def _parse_stored_message(message: Json) -> Message:
    images = decode_image_strings(message.get("images") or (), "images")
    return build_message(message["role"], insert_images(message["content"], images))


def _print_help(topic: str) -> None:
    print_table(list(_HELP.get(topic.lower().lstrip("/"), _HELP[""]).items()), indent=2)
    print()


def _split_first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = (*text.split(maxsplit=1), "", "")
    return word, rest.rstrip()
