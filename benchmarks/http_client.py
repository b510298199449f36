"""A low-overhead HTTP client that all server benchmarks share, and prompt text."""

import http.client
import json
import re
from pydoc_data.topics import topics
from urllib.parse import urlsplit

# English text that ships with Python.
WORDS = re.findall(r"\b[A-Za-z]{1,12}\b[,.]?", " ".join(topics.values()))


def connect(url):
    return http.client.HTTPConnection(urlsplit(str(url)).netloc)


def post_json(connection, path, body):
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(f"{path}: {response.status} {response.read()[:500]}")
    return response


def sample_passage(rng, word_count):
    start = rng.randrange(len(WORDS) - word_count)
    return " ".join(WORDS[start : start + word_count])
