"""Prints a digest of a model's logits, after a prefill and after decode steps, for comparison between systems."""

import hashlib
import sys

import puna

if __name__ == "__main__":
    hasher = hashlib.sha256()
    with puna.load(sys.argv[1]) as model:
        tokens = model.tokenize("Why is the sky blue, and why is a sunset red? " * 4)
        for _ in range(4):
            logits, _ = model.logits(tokens)
            hasher.update(logits)
            tokens = [*tokens, int(logits.argmax())]
    print(hasher.hexdigest())
