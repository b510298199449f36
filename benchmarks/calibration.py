"""Compare puna's calibrated quantization with llama.cpp's, which uses an importance matrix from the same text.

    python benchmarks/calibration.py divergence PEERS MODEL_DIRECTORY [--presets Q4_K_M Q3_K_M] [--chunks 8]
    python benchmarks/calibration.py speed PEERS MODEL_DIRECTORY [--presets Q4_K_M]

`divergence` compares `--target-size` with llama.cpp's presets at their sizes, by `llama-perplexity` on a held-out text.
`speed` times both from the model directory to the quantized model. The default texts are alternate sections of the
Python language reference. PUNA_THREADS sets the thread count of both.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from measure import PUNA, time_commands

from puna import settings
from puna.system import count_usable_cores

CONTEXT_LENGTH = 512
THREAD_COUNT = settings.get_thread_count() or count_usable_cores()
WINDOW_FLAGS = ("-c", CONTEXT_LENGTH, "-b", CONTEXT_LENGTH, "-t", THREAD_COUNT)
CANDIDATES = ("llama.cpp", "puna-preset", "puna-size")


def write_default_texts(directory):
    """Write two texts that share no paragraph, and return their paths."""
    seen_paragraphs = set()
    sections = []
    for name in sorted(topics):
        paragraphs = [paragraph for paragraph in topics[name].split("\n\n") if paragraph not in seen_paragraphs]
        seen_paragraphs.update(paragraphs)
        if len(section := "\n\n".join(paragraphs)) > 1500:
            sections.append(section[:2500])
    paths = [directory / "calibration.txt", directory / "held-out.txt"]
    for index, path in enumerate(paths):
        path.write_text("\n\n".join(sections[index::2]))
    return paths


class Comparison:
    """Builds both programs' commands. Their files are in `directory`."""

    def __init__(self, arguments, directory):
        self.arguments = arguments
        self.directory = directory
        self.programs = arguments.peers / "build/bin"
        self.calibration_text, self.held_out_text = arguments.texts or write_default_texts(directory)
        self.f16_path = directory / "f16.gguf"
        self.imatrix_path = directory / "imatrix.gguf"
        self.logits_path = directory / "logits"
        self.convert_command = [
            *(arguments.peers / "venv/bin/python", arguments.peers / "llama.cpp/convert_hf_to_gguf.py"),
            *(arguments.model, "--outtype", "f16", "--outfile", self.f16_path),
        ]
        self.imatrix_command = [
            *(self.programs / "llama-imatrix", *WINDOW_FLAGS, "-m", self.f16_path, "-f", self.calibration_text),
            *("-o", self.imatrix_path, "--no-ppl", "--chunks", arguments.tokens // CONTEXT_LENGTH),
        ]
        self.perplexity_command = [
            *(self.programs / "llama-perplexity", *WINDOW_FLAGS, "-f", self.held_out_text),
            *("--chunks", arguments.chunks, "--kl-divergence-base", self.logits_path),
        ]
        self.calibration_flags = ("--calibrate", self.calibration_text, "--calibration-tokens", arguments.tokens)

    def build_quantize_command(self, path, preset, *flags):
        return [self.programs / "llama-quantize", *flags, self.f16_path, path, preset, THREAD_COUNT]

    def make_preset_file(self, preset):
        """Return the path of llama.cpp's quantization without an importance matrix."""
        path = self.directory / f"{preset}.gguf"
        run_unless_exists(self.f16_path, self.convert_command)
        run_unless_exists(path, self.build_quantize_command(path, preset))
        return path

    def list_puna_flags(self, preset):
        """Return the quantization flags of each selected puna candidate."""
        flags = {}
        if "puna-preset" in self.arguments.only:
            flags[f"puna -q {preset}"] = ("-q", preset, *self.calibration_flags)
        if "puna-size" in self.arguments.only:
            size = self.make_preset_file(preset).stat().st_size
            flags[f"puna --target-size {size}"] = ("--target-size", size, *self.calibration_flags)
        return flags

    def print_divergence(self, label, path):
        command = [*map(str, self.perplexity_command), "-m", path, "--kl-divergence"]
        # llama.cpp exits without flushing its log, so the summary is sometimes lost.
        for _ in range(3):
            log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            if match := re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log):
                print(f"{label}: {path.stat().st_size} bytes, KL divergence {match[1]} ± {match[2]}", flush=True)
                return
        sys.exit(f"llama-perplexity printed no mean KL divergence:\n{log[-2000:]}")

    def compare_divergence(self, preset):
        preset_path = self.make_preset_file(preset)
        run_unless_exists(self.logits_path, [*self.perplexity_command, "-m", self.f16_path])
        if "llama.cpp" in self.arguments.only:
            self.print_divergence(f"llama.cpp {preset}", preset_path)
            path = self.directory / f"{preset}-imatrix.gguf"
            run_unless_exists(self.imatrix_path, self.imatrix_command)
            run_unless_exists(path, self.build_quantize_command(path, preset, "--imatrix", self.imatrix_path))
            self.print_divergence(f"llama.cpp {preset} with an imatrix", path)
        for label, flags in self.list_puna_flags(preset).items():
            path = self.directory / f"{preset}-puna{flags[0]}.gguf"
            path.unlink(missing_ok=True)
            time_commands([PUNA, "convert", self.arguments.model, path, *flags])
            self.print_divergence(label, path)

    def compare_speed(self, preset):
        if "llama.cpp" in self.arguments.only:
            path = self.directory / f"{preset}-imatrix.gguf"
            commands = {
                "convert": self.convert_command,
                "imatrix": self.imatrix_command,
                "quantize": self.build_quantize_command(path, preset, "--imatrix", self.imatrix_path),
            }
            for step, command in commands.items():
                print(f"llama.cpp {preset} {step}: {time_commands(command)}", flush=True)
        for label, flags in self.list_puna_flags(preset).items():
            with tempfile.TemporaryDirectory(dir=self.directory) as store:
                environment = {"PUNA_MODELS": store, "PUNA_HOST": "", "OLLAMA_HOST": ""}
                command = [PUNA, "create", "made", "--from", self.arguments.model, "--no-trial", *flags]
                print(f"{label}: {time_commands(command, environment=environment)}", flush=True)


def run_unless_exists(output_path, command):
    if not output_path.exists():
        time_commands(command)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=("divergence", "speed"))
    parser.add_argument("peers", type=Path)
    parser.add_argument("model", type=lambda text: Path(text).absolute())
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M", "Q3_K_M"])
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=CANDIDATES)
    parser.add_argument("--texts", nargs=2, type=Path, metavar=("CALIBRATION", "HELD_OUT"))
    parser.add_argument("--tokens", type=int, default=8192, help="of calibration text")
    parser.add_argument("--chunks", type=int, default=8, help="of held-out text")
    parser.add_argument("--directory", type=Path, help="keeps llama.cpp's files for runs with the same model and texts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        comparison = Comparison(arguments, directory)
        compare = comparison.compare_speed if arguments.measurement == "speed" else comparison.compare_divergence
        for preset in arguments.presets:
            compare(preset)


if __name__ == "__main__":
    main()
