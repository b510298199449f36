"""Score one task with lm-evaluation-harness, through `puna serve` and through its own `hf` back end.

Run from the repository root, after `pip install 'lm-eval[api]'`:

python -m benchmarks.lm_eval_agreement DIRECTORY

DIRECTORY is a Hugging Face model. The task is local, and its questions are model-written. The exit status is 1 if the
metrics or a greedy flag differ, or a log-likelihood differs by more than the tolerance.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

from benchmarks.memory import ensure_stored
from puna.system import count_usable_cores
from tests.support.server import run_server

TOLERANCE = 0.02  # in nats. puna's KV cache is F16, and the reference is float32
METRICS = ("acc,none", "acc_norm,none")
# The first choice is the correct one.
QUESTIONS = {
    "What is the capital of Italy?": ["Rome", "Madrid", "a small fishing village"],
    "Which animal barks?": ["a dog", "a goldfish", "an owl"],
    "What is 7 times 8?": ["56", "54", "78"],
    "Which planet is closest to the Sun?": ["Mercury", "Earth", "Neptune"],
    "What do bees make?": ["honey", "silk", "paper"],
    "How do you say 'coffee' in French?": ["café", "thé", "crème brûlée"],
    "At what temperature does water freeze?": ["0 °C", "100 °C", "37 °C"],
    "Which keyword defines a function in Python?": ["def", "fn", "function"],
}


def evaluate_task(dataset_path, backend, **model_arguments):
    """Return the metrics, and the log-likelihood and greedy flag of each choice."""
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(dataset_path)}, "cache_dir": str(dataset_path.parent)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    task_manager = TaskManager(include_defaults=False)
    output = lm_eval.simple_evaluate(
        backend, model_arguments, [task], batch_size=8, device="cpu", bootstrap_iters=0, task_manager=task_manager
    )
    metrics = {name: output["results"]["questions"][name] for name in METRICS}
    return metrics, [score for sample in output["samples"]["questions"] for score in sample["filtered_resps"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    model = str(parser.parse_args().model.absolute())
    with tempfile.TemporaryDirectory() as directory:
        dataset_path = Path(directory, "questions.json")
        rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
        dataset_path.write_text(json.dumps(rows))
        ensure_stored(Path(directory), "bench", lambda: model)
        with run_server(Path(directory), PUNA_THREADS=count_usable_cores()) as server:
            url = f"{server.url}/v1/completions"
            metrics, scores = evaluate_task(
                dataset_path, "local-completions", model="bench", base_url=url, tokenizer=model
            )
        expected_metrics, expected_scores = evaluate_task(dataset_path, "hf", pretrained=model, dtype="float32")

    pairs = list(zip(scores, expected_scores, strict=True))
    max_difference = max(abs(score[0] - expected[0]) for score, expected in pairs)
    equal_flag_count = sum(score[1] == expected[1] for score, expected in pairs)
    print(f"puna: {metrics}\nhf: {expected_metrics}")
    print(f"{len(pairs)} choices: largest difference {max_difference:.4f}, {equal_flag_count} equal greedy flags")
    sys.exit(metrics != expected_metrics or max_difference > TOLERANCE or equal_flag_count < len(pairs))


if __name__ == "__main__":
    main()
