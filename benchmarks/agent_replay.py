"""Replay a ten-turn agent conversation against puna and llama-server. Run from the repository root:

python -m benchmarks.agent_replay PEERS [--model FILE] [--flash on|off]

The system prompt has 6,000 tokens. Each turn adds a tool's output, and generates a fixed number of tokens. The history
holds recorded replies, so both servers get the same prompts. They alternate by turn, and both use their prefix cache.
"""

import argparse
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.http_chat import time_chat
from benchmarks.http_client import sample_passage
from benchmarks.memory import ensure_stored, start_server
from puna.system import count_usable_cores
from tests.support.server import run_server

CONTEXT_LENGTH = 8192
SYSTEM_TOKENS = 6000
TOOL_OUTPUT_TOKENS = 120
REPLY_TOKENS = 40
TURN_COUNT = 10


def build_prompts(rng, puna):
    def sample_text(token_count):
        tokens = puna.post("/api/tokenize", model="bench", text=sample_passage(rng, token_count))["tokens"]
        return puna.post("/api/detokenize", model="bench", tokens=tokens[:token_count])["text"]

    messages = [{"role": "system", "content": sample_text(SYSTEM_TOKENS)}]
    prompts = []
    for _ in range(TURN_COUNT):
        messages.append({"role": "user", "content": sample_text(TOOL_OUTPUT_TOKENS)})
        prompts.append(list(messages))
        messages.append({"role": "assistant", "content": sample_text(REPLY_TOKENS)})
    return prompts


def replay_conversation(urls, prompts):
    """Return the seconds that each server took for each turn."""
    turn_seconds = {name: [] for name in urls}
    for number, messages in enumerate(prompts, 1):
        for name, url in urls.items():
            timing = time_chat(url, messages, REPLY_TOKENS, ignore_eos=True)
            assert timing.usage["completion_tokens"] == REPLY_TOKENS, timing.usage
            turn_seconds[name].append(timing.last_token_seconds)
            cached_count = timing.usage["prompt_tokens_details"]["cached_tokens"]
            print(
                f"turn {number}, {name}: {cached_count} of {timing.usage['prompt_tokens']} tokens cached, "
                f"first token {timing.first_token_seconds:.2f} s, last {timing.last_token_seconds:.2f} s",
                flush=True,
            )
    return turn_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp and its models")
    parser.add_argument("--model", default="smol-135m-q4_k_m.gguf", help="a GGUF, from PEERS/models")
    parser.add_argument("--flash", choices=("on", "off"), default="on", help="llama-server's flash attention")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_args()
    model = options.peers / "models" / options.model
    peer_command = [options.peers / "build/bin/llama-server", "-m", model, "--port", "{port}", "-t", options.threads]
    peer_command += ["-np", 1, "-c", CONTEXT_LENGTH, "-fa", options.flash]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensure_stored(directory, "bench", lambda: model)
        puna = stack.enter_context(run_server(directory, PUNA_THREADS=options.threads))
        _, peer = stack.enter_context(start_server(peer_command, "/health"))
        urls = {"puna": puna.url, "llama-server": peer.base_url}
        for url in urls.values():
            time_chat(url, [{"role": "user", "content": "Hi"}], 4)
        turn_seconds = replay_conversation(urls, build_prompts(random.Random(0), puna))
    for title, turns in {"turn 1": slice(1), "later turns": slice(1, None), "all turns": slice(None)}.items():
        puna_seconds, peer_seconds = (sum(seconds[turns]) for seconds in turn_seconds.values())
        ratio = peer_seconds / puna_seconds
        print(f"{title}: puna {puna_seconds:.1f} s, llama-server {peer_seconds:.1f} s ({ratio:.2f}x)")


if __name__ == "__main__":
    main()
