"""Measure how many JSONSchemaBench schemas puna accepts, and whether every finished reply is valid.

    python -m benchmarks.json_schemas DATA_DIRECTORY TOKENIZER_DIRECTORY --seed 1

DATA_DIRECTORY is `data/` of guidance-ai/jsonschemabench. No model runs: tokens are drawn at random from each mask, over
the vocabulary of a Hugging Face model. The `jsonschema` package, which puna does not use, is the oracle.
"""

import argparse
import json
import random
from collections import Counter
from decimal import Decimal
from pathlib import Path

import jsonschema
import referencing

from puna.errors import InferenceError, RequestError
from puna.tokenizer import Tokenizer
from tests.support.constraint_sampler import ConstraintSampler


def list_errors(schema, text):
    """Return the oracle's errors. Decimals make `multipleOf` exact, and an empty registry prevents retrieval."""
    schema = json.loads(json.dumps(schema), parse_float=Decimal)
    validator_class = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    if "$schema" not in schema or validator_class is jsonschema.Draft202012Validator:
        candidates = (validator_class, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
        conforming = (candidate for candidate in candidates if candidate(candidate.META_SCHEMA).is_valid(schema))
        validator_class = next(conforming, validator_class)
    format_checker = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    validator = validator_class(schema, format_checker=format_checker, registry=referencing.Registry())
    return [error.message[:200] for error in validator.iter_errors(json.loads(text, parse_float=Decimal))]


def measure_schema(walker, path, walk_count, token_limit):
    schema = json.loads(path.read_text(encoding="utf-8"))
    grammar = ("json_schema", json.dumps(schema))
    try:
        walker.build_constraint(grammar)
    except RequestError as error:
        print(f"refused {path.name}: {error}")
        return Counter(refused=1)
    counts = Counter(accepted=1)
    for seed in range(walk_count):
        try:
            walk = walker.sample_output(walker.build_constraint(grammar), seed, token_limit)
        except InferenceError as error:
            print(f"error {path.name}: {error}")
            counts["error"] += 1
            continue
        if not walk.stopped:
            counts["length"] += 1
        elif errors := list_errors(schema, walk.text):
            print(f"INVALID {path.name}: {errors[0]}")
            counts["invalid"] += 1
        else:
            counts["valid"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("tokenizer_directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--schemas-per-set", type=int, default=30)
    parser.add_argument("--walks", type=int, default=1)
    parser.add_argument("--token-limit", type=int, default=400)
    arguments = parser.parse_args()
    walker = ConstraintSampler(Tokenizer.from_directory(arguments.tokenizer_directory))
    generator = random.Random(arguments.seed)
    totals = Counter()
    for directory in sorted(path for path in arguments.data_directory.iterdir() if path.is_dir()):
        counts = Counter()
        for path in generator.sample(sorted(directory.glob("*.json")), arguments.schemas_per_set):
            counts += measure_schema(walker, path, arguments.walks, arguments.token_limit)
        print(directory.name, dict(counts), flush=True)
        totals += counts
    print("total", dict(totals))
    raise SystemExit(bool(totals["invalid"]))


if __name__ == "__main__":
    main()
