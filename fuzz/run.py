"""Fuzz one reader with atheris, under a memory limit: python -m fuzz.run READER

It stops and saves the input on an unexpected exception, over 5 s of CPU time, or an allocation above the limit.
"""

import argparse
import hashlib
import resource
import signal
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import psutil

with atheris.instrument_imports(include=["puna"]):
    from fuzz.readers import TARGETS
    from puna.errors import PunaError

MEMORY_HEADROOM_BYTES = 300 << 20


def fix_archive_checksums(data):
    """Recompute the tar header checksums and the manifest digest, which random mutations would always invalidate."""
    data = bytearray(data)
    declared_digest = bytes(data[2061:2125])  # in the name of the third entry
    digest = hashlib.sha256(data[2560:].partition(b"\0")[0]).hexdigest().encode()
    if len(declared_digest) == 64 and declared_digest.isalnum():
        data = data.replace(declared_digest, digest)
    for offset in range(0, len(data) - 511, 512):
        if data[offset + 257 : offset + 262] == b"ustar":
            data[offset + 148 : offset + 156] = b" " * 8
            data[offset + 148 : offset + 155] = b"%06o\0" % sum(data[offset : offset + 512])
    return bytes(data)


def raise_timeout(*_):
    raise RuntimeError("the reader exceeded its CPU time limit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--directory", type=Path, help="output directory for the corpus and any failing input")
    options = parser.parse_args()
    target = TARGETS[options.reader]
    directory = options.directory or Path(tempfile.mkdtemp(prefix="puna-fuzz-"))
    corpus = directory / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.make_seeds(directory)):
        target.read(seed, directory)
        (corpus / f"seed-{index}").write_bytes(seed)

    def run_input(data):
        signal.setitimer(signal.ITIMER_PROF, 5)  # CPU time; libFuzzer's wall-clock timeout fires on a busy machine
        with suppress(PunaError):
            target.read(fix_archive_checksums(data) if options.reader == "archive" else data, directory)

    signal.signal(signal.SIGPROF, raise_timeout)
    warnings.simplefilter("error", RuntimeWarning)
    memory_limit = psutil.Process().memory_info().vms + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    flags = [f"-max_total_time={options.seconds}", "-max_len=16384", f"-artifact_prefix={directory}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags, "-print_final_stats=1"], run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
