"""Benchmark structured output and speculative decoding against llama-server. Run from the repository root:

python -m benchmarks.http_constraints PEERS [extract|edit|prose ...] [--model FILE]

All servers get the same thread count and requests, one at a time and interleaved. Each request is sent first with
max_tokens=1, which times and caches its prefill, and then in full. Results are output bytes per second over a part's
tasks, without and with prefill time. llama-server's indentation counts as output.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import jsonschema

from benchmarks.http_client import connect, post_json
from benchmarks.memory import ensure_stored, start_server
from puna.system import count_usable_cores
from tests.support.server import run_server

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
BOOLEAN = {"type": "boolean"}


def make_object_schema(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


RECORDS = [
    (
        "Marta Lindqvist, 41, is a structural engineer at Northbridge Steel in Gothenburg, Sweden. She works full "
        "time, and can be reached at marta.lindqvist@example.com.",
        make_object_schema(
            name=STRING,
            age=INTEGER,
            occupation=STRING,
            employer=STRING,
            city=STRING,
            country=STRING,
            email=STRING,
            full_time=BOOLEAN,
        ),
    ),
    (
        "Order 58213 for Daniel Okafor was shipped to 14 Harbour Road, Leeds. It holds 2 walnut desk lamps and 1 linen "
        "tablecloth, and has been paid.",
        make_object_schema(
            order_number=INTEGER,
            customer_name=STRING,
            shipping_address=make_object_schema(street=STRING, city=STRING),
            status={"enum": ["pending", "shipped", "delivered"]},
            items={"type": "array", "items": make_object_schema(product=STRING, quantity=INTEGER), "maxItems": 4},
            paid=BOOLEAN,
        ),
    ),
    (
        "Since version 3.2 the export button in the billing page crashes Firefox on Linux. Priya Raman reported it on "
        "Tuesday, and it happens every time. It is urgent.",
        make_object_schema(
            summary=STRING,
            component=STRING,
            version=STRING,
            browser=STRING,
            reporter=STRING,
            priority={"enum": ["low", "normal", "urgent"]},
            reproducible=BOOLEAN,
        ),
    ),
]
PASSAGE = (
    "The harbour was built in 1874 to shelter the herring fleet from the winter gales. For sixty years it was the "
    "busiest port on the coast, and on a good morning a child could cross it by stepping from deck to deck. When the "
    "shoals moved north, the boats followed them, and the warehouses stood empty until the ferry company came."
)
FUNCTION = """def moving_average(values, size):
    if size <= 0:
        raise ValueError("size must be positive")
    averages = []
    total = sum(values[:size])
    for index in range(size, len(values)):
        averages.append(total / size)
        total += values[index] - values[index - size]
    averages.append(total / size)
    return averages"""
EDITS = [
    f"Rename the variable `averages` to `result`. Reply with only the function.\n\n```python\n{FUNCTION}\n```",
    "Correct the spelling of this passage, and change nothing else.\n\n"
    + PASSAGE.replace("shelter", "sheltar").replace("busiest", "bussiest").replace("empty", "emty"),
    "The library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve books for three "
    "weeks, and may renew each of them twice unless another reader has asked for it. Maps, newspapers and anything "
    "printed before 1900 must stay in the reading room.\n\nRepeat the text above word for word.",
]
TOPICS = ["a whale", "a city", "a clock", "the moon", "a bridge", "a garden"]


class Timing(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    text: str


def time_request(url, prompt_text, **fields):
    body = {
        "model": "bench",
        "messages": [{"role": "user", "content": prompt_text}],
        "temperature": 0,
        "max_tokens": 160,
    }

    def send(**extra_fields):
        start = time.perf_counter()
        with closing(connect(url)) as connection:
            reply = json.load(post_json(connection, "/v1/chat/completions", body | extra_fields))
        return time.perf_counter() - start, reply["choices"][0]["message"]["content"]

    return Timing(send(max_tokens=1)[0], *send(**fields))


def time_extraction(url, text, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    timing = time_request(url, f"Extract this record as JSON.\n\n{text}", response_format=response_format)
    jsonschema.validate(json.loads(timing.text), schema)
    return timing


def compare_servers(title, urls, tasks, run):
    columns = zip(*([run(url, *task) for url in urls.values()] for task in tasks), strict=True)
    print(title)
    puna_rates = None
    for name, timings in zip(urls, columns, strict=True):
        sizes = [len(timing.text.encode()) for timing in timings]
        decode_seconds = sum(timing.decode_seconds for timing in timings)
        prefill_seconds = sum(timing.prefill_seconds for timing in timings)
        rates = sum(sizes) / decode_seconds, sum(sizes) / (decode_seconds + prefill_seconds)
        puna_rates = puna_rates or rates
        details = ", ".join(
            f"{size} B in {timing.decode_seconds:.1f} s" for size, timing in zip(sizes, timings, strict=True)
        )
        print(
            f"  {name:22}{rates[0]:7.1f} B/s ({puna_rates[0] / rates[0]:.2f}x), "
            f"with prefill {rates[1]:6.1f} ({puna_rates[1] / rates[1]:.2f}x)   {details}",
            flush=True,
        )


def measure_speculation_on_prose(url, tokens):
    """Time one server with and without speculative decoding, in alternating order. The outputs must be equal."""
    ratios = []
    for index, topic in enumerate(TOPICS):
        settings = {"temperature": 0.8, "seed": index, "max_tokens": tokens}
        orders = [{}, {"options": {"draft_num_predict": 0}}][:: -1 if index % 2 else 1]
        timings = {
            bool(extra_fields): time_request(url, f"Write a long story about {topic}.", **settings, **extra_fields)
            for extra_fields in orders
        }
        assert timings[True].text == timings[False].text
        ratios.append(timings[True].decode_seconds / timings[False].decode_seconds)
    details = ", ".join(f"{ratio:.3f}" for ratio in ratios)
    print(
        f"prose, speed with drafts over speed without: median {statistics.median(ratios):.3f} of {details}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp and its models")
    parser.add_argument("parts", nargs="*", default=["extract", "edit", "prose"])
    parser.add_argument("--model", default="smol-1.7b-q4_k_m.gguf", help="a GGUF, from PEERS/models")
    parser.add_argument("--tokens", type=int, default=48, help="output tokens per request in the prose part")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_args()
    model = options.peers / "models" / options.model
    llama_command = [options.peers / "build/bin/llama-server", "-m", model, "--port", "{port}", "-t", options.threads]
    with ExitStack() as stack:

        def start_peer(*flags):
            return stack.enter_context(start_server([*llama_command, "-c", 2048, *flags], "/health"))[1].base_url

        def warm_up(urls):
            for url in urls.values():
                time_extraction(url, "It is 3.", make_object_schema(number=INTEGER))
            return urls

        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensure_stored(directory, "bench", lambda: model)
        urls = warm_up({"puna": stack.enter_context(run_server(directory, PUNA_THREADS=options.threads)).url})
        if "prose" in options.parts:
            measure_speculation_on_prose(urls["puna"], options.tokens)
        if {"extract", "edit"} & set(options.parts):
            urls |= warm_up({"llama-server": start_peer()})
        if "extract" in options.parts:
            compare_servers("extracting a record", urls, RECORDS, time_extraction)
        if "edit" in options.parts:
            urls |= warm_up({"llama-server, n-grams": start_peer("--spec-type", "ngram-simple")})
            compare_servers("editing and quoting", urls, [(edit,) for edit in EDITS], time_request)


if __name__ == "__main__":
    main()
