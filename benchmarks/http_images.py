"""Benchmark the time to first token for an image, over HTTP, against llama-server. Run from the repository root:

python -m benchmarks.http_images PEERS DIRECTORY [smolvlm|qwen3.5 ...] [--size 2048x512] [--rounds 3]

Both servers run the same GGUF and mmproj, which are written to DIRECTORY once: SmolVLM-256M in F16, and random weights
in the shape of Qwen 3.5's tower (F16) on a text model of its smallest shape (Q4_0). Runs are interleaved, no image is
repeated, and results are medians. The follow-up is a second question about the same image.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.http_chat import time_chat
from benchmarks.memory import MB, ensure_stored, get_vocab_path, monitor_peak_memory, start_server
from benchmarks.random_models import write_random_gguf, write_random_mmproj
from puna.convert.convert import convert_model
from puna.files import atomic_write
from puna.formats import checksum
from puna.formats.gguf import keys, read_gguf, write_gguf
from puna.formats.views import make_float_tensor
from puna.quant.types import GgmlType
from puna.store.projector_files import get_projector_path
from puna.system import count_usable_cores
from tests.support.images import encode_image, to_data_url
from tests.support.server import run_server

IMAGE_SIZES = {"smolvlm": "2048x512", "qwen3.5": "512x512"}
QWEN35_TEXT = {
    **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "vocab_size": 0},
}
QWEN35_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 1024}


def write_smolvlm(path, peers):
    convert_model("hf.co/HuggingFaceTB/SmolVLM-256M-Instruct", path, quantize="f16")
    projector_path = get_projector_path(path)
    projector = read_gguf(projector_path)
    # llama.cpp is much slower with the source's BF16 on a processor without BF16 instructions.
    tensors = {name: convert_bf16_to_f16(tensor) for name, tensor in projector.tensors.items()}
    replace_gguf(projector_path, projector.metadata.without(checksum.METADATA_KEY), tensors)


def convert_bf16_to_f16(tensor):
    is_bf16 = tensor.type is GgmlType.BF16
    return make_float_tensor(tensor.shape, tensor.origin, tensor.read_floats, keep_f32=False) if is_bf16 else tensor


def replace_gguf(path, metadata, tensors):
    with atomic_write(path) as file:
        write_gguf(file, metadata, tensors)


def write_qwen35(path, peers):
    write_random_mmproj(get_projector_path(path), "qwen3_5", QWEN35_TOWER, QWEN35_TEXT["hidden_size"])
    model = read_gguf(write_random_gguf(path, "qwen3_5_text", QWEN35_TEXT, get_vocab_path(peers, "qwen35")))
    template = (peers / "llama.cpp/models/templates/Qwen3.5-4B.jinja").read_text()
    replace_gguf(path, model.metadata | {keys.CHAT_TEMPLATE: template}, model.tensors)


def make_conversation(rng, size):
    """Return a question about a new image of smooth noise, which compresses as a photograph does."""
    image = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    image_part = {"type": "image_url", "image_url": {"url": to_data_url(encode_image(image, "JPEG"))}}
    return [{"role": "user", "content": [image_part, {"type": "text", "text": "What is in this image?"}]}]


def time_conversation(url, messages):
    """Return the seconds to the first token of the question and of a follow-up, and the question's token count."""
    settings = {"chat_template_kwargs": {"enable_thinking": False}}
    first = time_chat(url, messages, 1, **settings)
    turns = [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Which colors does it have?"}]
    follow_up = time_chat(url, [*messages, *turns], 1, **settings)
    return first.first_token_seconds, follow_up.first_token_seconds, first.usage["prompt_tokens"]


def compare_servers(path, size, options):
    rng = np.random.default_rng()
    llama_command = [options.peers / "build/bin/llama-server", "-m", path, "--mmproj", get_projector_path(path)]
    llama_command += ["--port", "{port}", "-t", options.threads, "-c", 4096, "-np", 1, "--cache-ram", 0]
    with ExitStack() as stack:
        puna = stack.enter_context(run_server(path.parent, PUNA_THREADS=options.threads))
        llama_pid, llama_client = stack.enter_context(start_server(llama_command, "/health"))
        urls = {"puna": puna.url, "llama-server": llama_client.base_url}
        peaks = [stack.enter_context(monitor_peak_memory(pid)) for pid in (puna.process.pid, llama_pid)]
        time_conversation(puna.url, make_conversation(rng, size))  # llama-server loads and warms up at its start
        conversations = [make_conversation(rng, size) for _ in range(options.rounds)]
        rounds = [[time_conversation(url, messages) for url in urls.values()] for messages in conversations]
    medians = [[statistics.median(values) for values in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    for name, (first_seconds, follow_up_seconds, token_count), peak in zip(urls, medians, peaks, strict=True):
        ratio = first_seconds / medians[0][0]
        print(
            f"  {name:13}{token_count:5.0f} tokens, first {first_seconds:6.2f} s ({ratio:.2f}x),"
            f" follow-up {follow_up_seconds:5.2f} s, peak {peak[0] / MB:.0f} MB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp")
    parser.add_argument("directory", type=Path, help="where the models are kept between runs")
    parser.add_argument("models", nargs="*", choices=IMAGE_SIZES)
    parser.add_argument("--size", help="the image's WIDTHxHEIGHT")
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the models")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_args()
    for name in options.models or IMAGE_SIZES:
        path = options.directory / name / "model.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            {"smolvlm": write_smolvlm, "qwen3.5": write_qwen35}[name](path, options.peers)
        ensure_stored(path.parent, "bench", lambda path=path: path)
        size = options.size or IMAGE_SIZES[name]
        if options.rounds:
            print(f"{name}, {size}", flush=True)
            compare_servers(path, tuple(map(int, size.split("x"))), options)


if __name__ == "__main__":
    main()
