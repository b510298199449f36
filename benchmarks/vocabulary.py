"""Measures tokenizer load time and structured output mask time for a large vocabulary.

python -m benchmarks.vocabulary PEERS [--step-ms 50]

The vocabulary is Llama 3's, of 128,256 tokens. Each load is in a new process. The first grammar also builds
the table of tokens that all grammars share.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.http_constraints import FUNCTION, PASSAGE, RECORDS, STRING, make_object_schema
from puna.chat import Prompt
from puna.chat.formats import HERMES, QWEN_XML, OutputFormat
from puna.checkpoint import open_checkpoint
from puna.engine.structured_output.factory import ConstraintFactory
from puna.protocol import Grammar, Request

LOAD_SCRIPT = """
import sys, time
from pathlib import Path
from puna.checkpoint import open_checkpoint
start = time.perf_counter()
open_checkpoint(Path(sys.argv[1])).tokenizer.encode("Hello, world!", special=True)
print(time.perf_counter() - start)
"""
ORDER = {
    "order_number": 58213,
    "customer_name": "Daniel Okafor",
    "shipping_address": {"street": "14 Harbour Road", "city": "Leeds"},
    "status": "shipped",
    "items": [{"product": "walnut desk lamp", "quantity": 2}, {"product": "linen tablecloth", "quantity": 1}],
    "paid": True,
}


def generate_cases():
    """Yield (title, request, prompt, output text) for each case."""
    bounded = make_object_schema(text={"type": "string", "maxLength": 2000})
    for title, schema, value in [("a record", RECORDS[1][1], ORDER), ("a bounded string", bounded, {"text": PASSAGE})]:
        yield title, Request(grammar=Grammar("json_schema", json.dumps(schema))), Prompt([]), json.dumps(value)
    yield "a regex", Request(grammar=Grammar("regex", r"[A-Za-z0-9,. ]+")), Prompt([]), PASSAGE
    schemas = {f"tool{n}": make_object_schema(**{f"key{n}": STRING}) for n in range(29)} | {
        "write": make_object_schema(code=STRING)
    }
    tools = tuple({"function": {"name": name, "parameters": schema}} for name, schema in schemas.items())
    call = json.dumps({"name": "write", "arguments": {"code": FUNCTION}})
    tagged = f"<function=write>\n<parameter=code>\n{FUNCTION}\n</parameter>\n</function>"
    for title, call_format, text in [("30 tools, JSON", HERMES, call), ("30 tools, tagged", QWEN_XML, tagged)]:
        yield (
            title,
            Request(tools=tools),
            Prompt([], OutputFormat(tool_calls=call_format), tools),
            f"<tool_call>\n{text}\n</tool_call>",
        )


def time_constraint(factory, request, prompt, ids):
    """Return the milliseconds to build the constraint, and the mean milliseconds per token of `ids`."""
    start = time.perf_counter()
    constraint = factory.build_constraint(request, prompt)
    build_end = time.perf_counter()
    for token in ids:
        constraint.compute_forced_tokens()
        constraint.compute_masks()
        constraint.accept_token(token)
    return (build_end - start) * 1000, (time.perf_counter() - build_end) / len(ids) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory that contains llama.cpp")
    parser.add_argument("--step-ms", type=float, help="the time of one step of a model, to compare a mask with")
    options = parser.parse_args()
    path = options.peers / "llama.cpp/models/ggml-vocab-llama-bpe.gguf"
    load_times = [float(subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, path])) for _ in range(5)]
    median_load_time = statistics.median(load_times)
    print(f"from opening the GGUF to the first ids: median {median_load_time:.3f} s, worst {max(load_times):.3f}")

    tokenizer = open_checkpoint(path).tokenizer
    factory = ConstraintFactory(tokenizer, [tokenizer.eos_id])
    for title, request, prompt, reply in generate_cases():
        ids = tokenizer.encode(reply)
        (compile_ms, cold_ms), (_, warm_ms) = (time_constraint(factory, request, prompt, ids) for _ in range(2))
        step_fraction = f" ({warm_ms / options.step_ms:.1%} of a step)" if options.step_ms else ""
        print(
            f"{title:18} compiled in {compile_ms:6.1f} ms; "
            f"a token {cold_ms:.3f} ms at first, then {warm_ms:.3f}{step_fraction}"
        )


if __name__ == "__main__":
    main()
