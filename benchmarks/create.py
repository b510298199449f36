"""Time `puna create -q q4_k_m` against Ollama and llama.cpp, and compare the outputs by KL divergence.

python benchmarks/create.py MODEL_DIRECTORY --peers DIR [--only puna llama.cpp] [--kl-chunks 16]

DIR holds build/bin (llama.cpp's programs), llama.cpp (its source), venv (for its converter) and ollama/bin/ollama.
"""

import argparse
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from measure import PUNA, time_commands

from puna.system import count_usable_cores


def time_puna(source, peers, directory):
    environment = {
        "PUNA_MODELS": str(directory / "puna"),
        "PUNA_CACHE": str(directory / "kernels"),
        "PUNA_HOST": "",
        "OLLAMA_HOST": "",
    }
    cost = time_commands([PUNA, "create", "made", "--from", source, "-q", "q4_k_m"], environment=environment)
    convert_cost = time_commands(
        [PUNA, "convert", source, directory / "puna.gguf", "-q", "q4_k_m"], environment=environment
    )
    print(f"puna convert (no trial run): {convert_cost} (target under 1 GB)")
    return cost


def time_llama_cpp(source, peers, directory):
    convert = [peers / "venv/bin/python", peers / "llama.cpp/convert_hf_to_gguf.py", source, "--outtype", "f16"]
    quantize = [peers / "build/bin/llama-quantize", directory / "f16.gguf", directory / "llama.cpp.gguf", "Q4_K_M"]
    return time_commands([*convert, "--outfile", directory / "f16.gguf"], [*quantize, count_usable_cores()])


def time_ollama(source, peers, directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    overrides = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(directory / "ollama"), "HOME": str(directory)}
    environment = os.environ | overrides | {"OLLAMA_NO_CLOUD": "1"}
    ollama = peers / "ollama/bin/ollama"
    (directory / "Modelfile").write_text(f"FROM {source}\n")
    server = subprocess.Popen([ollama, "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while (
            server.poll() is None and subprocess.run([ollama, "list"], env=environment, capture_output=True).returncode
        ):
            time.sleep(0.2)
        return time_commands(
            [ollama, "create", "made", "-f", directory / "Modelfile", "-q", "q4_K_M"], environment=environment
        )
    finally:
        server.terminate()
        server.wait()


def compare_divergence(peers, directory, text, chunks):
    def run_perplexity(model, *options):
        command = [peers / "build/bin/llama-perplexity", "-m", directory / model, "-c", 512]
        command += ["--chunks", chunks, *options]
        command += ["-t", count_usable_cores(), "--kl-divergence-base", directory / "base.kld"]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return result.stdout + result.stderr

    if text is None:
        text = directory / "text.txt"
        text.write_text(re.sub(" +", " ", "\n".join(dict.fromkeys(topics.values()))))
    run_perplexity("f16.gguf", "-f", text)
    for name in ("puna", "llama.cpp"):
        mean = re.search(r"Mean +KLD: *(.*)", run_perplexity(f"{name}.gguf", "--kl-divergence"))[1]
        print(f"{name}: mean KL divergence from F16 {mean}, {(directory / f'{name}.gguf').stat().st_size:,} bytes")


IMPLEMENTATIONS = {"puna": time_puna, "llama.cpp": time_llama_cpp, "ollama": time_ollama}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=IMPLEMENTATIONS, default=list(IMPLEMENTATIONS))
    parser.add_argument("--kl-chunks", type=int, default=16, help="512-token chunks to compare; 0 skips the comparison")
    parser.add_argument("--text", type=Path, help="the evaluation text; by default, Python's language reference")
    options = parser.parse_args()
    source = options.source.absolute()
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        for name in options.only:
            time_commands(["cksum", *source.glob("*.safetensors")])  # each starts with the weights in the page cache
            seconds[name] = IMPLEMENTATIONS[name](source, options.peers, Path(directory)).seconds
            print(f"{name}: {seconds[name]:.1f} s", flush=True)
        if "puna" in seconds and len(seconds) > 1:
            puna_seconds = seconds.pop("puna")
            print(f"{min(seconds.values()) / puna_seconds:.1f}x the faster peer (target 5x)", flush=True)
        if options.kl_chunks and {"puna", "llama.cpp"} <= {*options.only}:
            compare_divergence(options.peers, Path(directory), options.text, options.kl_chunks)


if __name__ == "__main__":
    main()
