"""The state of `puna run`: the model and the settings with which each reply is generated and printed."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from puna.cli.output import print_warnings
from puna.cli.repl.printer import ReplyPrinter
from puna.cli.spinner import show_spinner
from puna.client.interface import ModelHandle
from puna.protocol import Delta, Done, Request


@dataclass
class Session:
    model: ModelHandle
    base_request: Request  # every field except the prompt and the messages
    verbose: bool
    wrap: bool
    hide_thinking: bool

    def print_reply(self, request: Request, received_deltas: list[Delta]) -> None:
        """Generate and print a reply. Deltas are appended to `received_deltas`, so they survive a Ctrl-C."""
        printer = ReplyPrinter(wrap=self.wrap, hide_thinking=self.hide_thinking)
        start = time.perf_counter()
        with closing(self.model.generate(request)) as events:
            try:
                with show_spinner():
                    event = next(events)
                while isinstance(event, Delta):
                    received_deltas.append(event)
                    printer.print_delta(event)
                    event = next(events)
            finally:
                printer.finish()
        print_warnings(_iterate_warnings(event, request))
        if self.verbose:
            _print_timings(event, time.perf_counter() - start)


def _iterate_warnings(done: Done, request: Request) -> Iterator[str]:
    yield from done.list_warnings()
    is_at_limit = done.reason == "length" and not done.out_of_memory
    if is_at_limit and (request.grammar or done.reply_tokens != request.options.num_predict):
        yield f"the reply was cut off at its limit of {done.reply_tokens} tokens."


def _print_timings(done: Done, seconds: float) -> None:
    """The labels are Ollama's, because scripts parse them."""
    prefill_token_count = done.prompt_tokens - done.cached_tokens
    timings = {
        "total duration": f"{max(seconds, done.load_duration + done.prompt_duration + done.reply_duration):.3f}s",
        "load duration": f"{done.load_duration:.3f}s",
        "prompt eval count": f"{done.prompt_tokens} token(s)",
        "prompt cached count": f"{done.cached_tokens} token(s)",
        "prompt eval duration": f"{done.prompt_duration:.3f}s",
        "prompt eval rate": _format_rate(prefill_token_count, done.prompt_duration),
        "eval count": f"{done.reply_tokens} token(s)",
        "eval duration": f"{done.reply_duration:.3f}s",
        "eval rate": _format_rate(done.reply_tokens, done.reply_duration),
    }
    for name, value in timings.items():
        print(f"{name + ':':<22}{value}", file=sys.stderr)


def _format_rate(token_count: int, seconds: float) -> str:
    return f"{token_count / seconds if seconds else 0:.2f} tokens/s"
