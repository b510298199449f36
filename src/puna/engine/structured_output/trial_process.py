"""The main module of a trial process, which compiles untrusted grammars and schemas under resource limits.

It writes a pickled True to stdout when it is ready. It then reads pickled (operation, text, CPU seconds, heap bytes)
from stdin, and writes pickled (result, CPU seconds). Exceeding a limit kills it.
"""

import json
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from puna.system.resource_limits import limit_task, prepare_limited_process

STACK_BYTES = 128 << 20  # llguidance recurses over a grammar. Unused stack is not resident
# Dozens of tools, or a grammar of single-character lexemes, exceed llguidance's default limits.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=10_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=500_000,
    verbose_errors=False,
)


@cache
def _get_byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _run_operation(operation: str, text: str) -> str:
    """Return llguidance's error message for `validate_lark`. The other operations only measure their cost."""
    if operation == "compile_schema":
        from puna.engine.structured_output.validation import compile_validators

        with suppress(ValueError):
            compile_validators(json.loads(text))
        return ""
    grammar = LLMatcher.grammar_from_lark(text)
    if operation == "validate_lark":
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=PARSER_LIMITS)
        return messages[0] if failed else ""
    LLMatcher(_get_byte_tokenizer(), grammar, log_level=0, limits=PARSER_LIMITS).compute_bitmask()
    return ""


def _send_message(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _serve_trials() -> None:
    _send_message(True)
    while True:
        try:
            operation, text, max_seconds, max_heap_bytes = pickle.load(sys.stdin.buffer)
        except EOFError:  # the parent has exited
            return
        start = time.process_time()
        with limit_task(max_seconds, max_heap_bytes + STACK_BYTES):
            result = _run_operation(operation, text)
        _send_message((result, time.process_time() - start))


def main() -> None:
    prepare_limited_process()
    _run_operation("compile_schema", "{}")  # initializes the library while the parent indexes its vocabulary
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve_trials)
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    main()
