"""JSON mode through a real server, with a random model that rarely samples an end token."""

import json
import re

from tests.support.model_store import add_model
from tests.support.server import run_server
from tests.support.tiny import write_tiny_directory


def test_a_reply_stops_when_its_value_closes_or_reports_length(tmp_path):
    add_model(tmp_path / "store", "tiny", write_tiny_directory(tmp_path / "tiny"))
    with run_server(tmp_path) as server:
        logit_bias = {server.post("/api/tokenize", model="tiny", text=text)["tokens"][0]: 4 for text in '" \n]}'}

        def generate_text(seed, max_tokens):
            options = {"seed": seed, "temperature": 1, "num_predict": max_tokens}
            body = {"model": "tiny", "prompt": "Why?", "format": "json", "options": options, "logit_bias": logit_bias}
            lines = server.http.post("/api/generate", json=body | {"stream": seed % 2 == 0}).content.splitlines()
            chunks = list(map(json.loads, lines))
            assert [chunk["done"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
            return "".join(chunk["response"] for chunk in chunks), chunks[-1]["done_reason"]

        for seed in range(20):
            text, reason = generate_text(seed, 1500)
            value, end = json.JSONDecoder().raw_decode(text)
            assert (type(value), end, reason) == (dict, len(text), "stop")
            assert not re.search(r"\s\s", re.sub(r'"(\\.|[^"\\])*"', '""', text))
            assert generate_text(seed, 1) == ("{", "length")
