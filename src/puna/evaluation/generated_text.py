"""Has a model write the text on which it is evaluated or calibrated, when the user gives none."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

from puna.chat import Prompt, TemplateError
from puna.evaluation.samples import Sample
from puna.evaluation.scoring_model import ScoringModel
from puna.protocol import Message, Progress
from puna.store import ProgressCallback

# The two sets are disjoint, so that a calibrated model is never evaluated on its calibration text.
EVALUATION_PROMPTS = (
    "Hi",
    "Why does the Moon have phases?",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "A train covers 210 km in 3 hours. How long does it need for 350 km?",
    "My order has not arrived. What can I do?",
    "Quelles sont les meilleures choses à voir à Lyon ?",
    "Summarize the causes of the French Revolution.",
    "Who are you, and what can you help me with?",
    "Give me a recipe for lentil soup.",
    "Explain the difference between TCP and UDP.",
    "Write an email that asks a colleague to postpone a meeting.",
    "Describe three cities as a JSON array of objects.",
    "How do vaccines work?",
    "请介绍一下长城的历史。",
    "What should I consider before I rent an apartment?",
)
CALIBRATION_PROMPTS = (
    "Good morning! How is your day going?",
    "Write an encyclopedia article about the Amazon River.",
    "Implement binary search in C, and explain each step.",
    "Solve 3x + 7 = 2x - 5, and check the solution.",
    "Write the opening of a detective novel.",
    "Explica cómo funciona la fotosíntesis.",
    "I cannot log in to my account. Please help.",
    "Compare stocks, bonds and real estate in a Markdown table.",
    "What happened in the Apollo 13 mission?",
    "Write a SQL query that finds each customer's largest order.",
    "Write a poem about the first snow.",
    "What are the symptoms and treatments of type 2 diabetes?",
    "Schreibe einen kurzen Reisebericht über Hamburg.",
    "Is free will compatible with determinism?",
    "Write a news report about a city council election.",
    "How do I find and delete large files in a Linux shell?",
    "Prove that there are infinitely many prime numbers.",
    "Draft a confidentiality clause for an employment contract.",
    "如何学习一门新的编程语言？",
    "Write a dialogue between a teacher and a nervous student.",
    "Plan a week of training for a first marathon.",
    "Write a JavaScript class for a shopping cart, with tests.",
    "Explain how a transistor amplifies a signal.",
    "Review a film that you consider overrated.",
    "Расскажи о жизни Льва Толстого.",
    "I feel overwhelmed at work. What do you suggest?",
    "Write a YAML configuration for a web service, with comments.",
    "A shop cuts a price of $80 by 15%, then by 10%. What is the final price?",
    "Write a short biography of Marie Curie.",
    "日本の四季について説明してください。",
    "List the rules of chess for a beginner.",
    "Write the abstract of a paper on coral reef decline.",
)
_MAX_ROUNDS = 4  # a model with short replies answers each prompt again, with another seed


def generate_text(
    model: ScoringModel, prompts: Sequence[str], token_count: int, max_reply_tokens: int, report: ProgressCallback
) -> list[Sample]:
    """Return replies to `prompts` of about `token_count` tokens in all. The result is deterministic."""
    status = "generating text"
    max_reply_tokens = min(max_reply_tokens, token_count)
    encoded_prompts = cycle([_encode_prompt(model, prompt) for prompt in prompts])
    samples: list[Sample] = []
    completed = 0
    report(Progress(status, total=token_count, unit="tokens"))
    for _ in range(_MAX_ROUNDS):
        batch = list(islice(encoded_prompts, (token_count - completed) // max_reply_tokens))
        if not batch:
            break
        for replies in model.generate_samples(batch, max_reply_tokens, seed=len(samples)):
            completed = sum(sample.scored_count for sample in (*samples, *replies))
            report(Progress(status, total=token_count, completed=completed, unit="tokens"))
        samples += replies
    report(Progress(status, total=completed, completed=completed, unit="tokens"))
    return samples


def _encode_prompt(model: ScoringModel, text: str) -> list[int]:
    chat = model.processor.chat
    system_messages = [Message("system", model.system_prompt)] if model.system_prompt else []
    if chat.template:
        with suppress(TemplateError):  # a template may require a particular conversation
            return chat.encode(chat.render([*system_messages, Message("user", text)]))
    return chat.encode(Prompt.from_raw_text(f"{text}\n"))
