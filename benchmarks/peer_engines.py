"""Runs the benchmark programs of llama.cpp and ik_llama.cpp. Their rates exclude sampling."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from puna.system import count_usable_cores

DECODE_TOKENS = 16  # per stream and round
_NO_WARMUP_TOKENS = 2048  # a test of at least this size needs no warm-up


class PeerSetting(NamedTuple):
    engine: str
    directory: Path
    flags: tuple[str, ...]

    @property
    def label(self):
        return " ".join((self.engine, *self.flags))

    def measure_rate(self, model, kind, size):
        """Return the tokens per second of a prefill ("p"), of decode at a depth ("d") or of several streams ("s")."""
        if kind == "s":
            output = self._run(
                "llama-batched-bench", model, "-c", 256 * size, "-npp", 4, "-ntg", DECODE_TOKENS, "-npl", size
            )
            row = re.search(r"(?m)^\| +4 \|.*", output)[0]
            return float(row.split("|")[8])
        if kind == "p":
            flags = ["-p", size, "-n", 0]
        elif self.engine == "llama.cpp":
            flags = ["-p", 0, "-n", DECODE_TOKENS, "-d", size]
        else:
            flags = ["-p", 0, "-n", 0, "-gp", f"{size},{DECODE_TOKENS}"] if size else ["-p", 0, "-n", DECODE_TOKENS]
        flags += ["--no-warmup"] * (size >= _NO_WARMUP_TOKENS)
        output = self._run("llama-bench", model, "-o", "json", "-r", 1, *flags)
        return json.loads(re.search(r'"samples_ts": (\[.*\])', output)[1])[0]

    def _run(self, program, model, *flags):
        command = [self.directory / program, "-m", model, "-t", count_usable_cores(), *flags, *self.flags]
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
        return process.stdout + process.stderr


def list_peer_settings(llama_cpp_directory, ik_directory, flash_values):
    """Return each peer with each of `flash_values`, and ik_llama.cpp with and without run-time repacking."""
    settings = [PeerSetting("llama.cpp", llama_cpp_directory, ("-fa", value)) for value in flash_values]
    if ik_directory:
        settings += [
            PeerSetting("ik_llama.cpp", ik_directory, ("-fa", value, *repack))
            for value in flash_values
            for repack in ((), ("-rtr",))
        ]
    return settings
