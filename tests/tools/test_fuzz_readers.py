"""A short run of each fuzz target."""

import random
from contextlib import suppress

import pytest

from fuzz.readers import TARGETS
from puna.errors import PunaError


@pytest.mark.parametrize("name", TARGETS)
def test_reader_accepts_seeds_and_raises_only_puna_errors(name, tmp_path):
    reader = TARGETS[name]
    rng = random.Random(0)
    accepted_count = 0
    seeds = reader.make_seeds(tmp_path)
    for seed in seeds:
        reader.read(seed, tmp_path)
    for _ in range(100):
        data = bytearray(rng.choice(seeds))
        offset = rng.randrange(len(data))
        data[offset : offset + rng.choice((1, 8))] = rng.choice((b"", b"\xff" * 8, b"\0", rng.randbytes(1)))
        with suppress(PunaError):
            reader.read(bytes(data), tmp_path)
            accepted_count += 1
    assert (accepted_count == 100) == reader.accepts_any_input
