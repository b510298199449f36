"""`puna eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from puna.cli.arguments import ModelArgument
from puna.cli.output import print_json, print_table, sanitize_text
from puna.cli.progress import show_progress
from puna.units import format_size

if TYPE_CHECKING:
    from puna.tools.eval import Evaluation, ModelResult


def command(
    models: list[ModelArgument],
    /,
    *,
    reference: ModelArgument | None = None,
    text: Path | None = None,
    context: Annotated[int | None, Parameter(validator=validators.Number(gte=4))] = None,
    max_tokens: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    json: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Measure perplexity and, against a reference, KL divergence and top-1 agreement.

    Parameters
    ----------
    models
        Files, directories, stored models or Hub names.
    reference
        The model to compare with, such as the unquantized source.
    text
        Plain text, or chats in JSON Lines. By default the reference, or else the first model, generates text.
    context
        The tokens in a window of --text. The default is 512, and 2048 for a chat.
    max_tokens
        The most tokens to score. The default is 4096 of a file, or 2048 of generated text.
    json
        Print the results as JSON.
    """
    from puna.tools.eval import evaluate_models

    with show_progress() as report:
        evaluation = evaluate_models(models, reference, text, report, context_length=context, max_tokens=max_tokens)
    if json:
        print_json(evaluation)
    else:
        _print_evaluation(evaluation)


def _print_evaluation(evaluation: Evaluation) -> None:
    header = ["MODEL", "SIZE", "TOKENS", "TOKENS/S", "PERPLEXITY"]
    rows = [_format_row(result) for result in evaluation.models]
    if evaluation.reference:
        header += ["KL DIVERGENCE", "KL P99", "TOP-1 AGREEMENT"]
        rows.insert(0, [*_format_row(evaluation.reference), "reference", "", ""])
    print_table([header, *rows])
    for result in evaluation.models:
        if result.disagreements:
            print(f"\nLargest disagreements of {sanitize_text(result.model)}:")
            rows = [
                [
                    f"{entry.kl_divergence:.3f}",
                    repr(entry.context),
                    f"{entry.reference_token!r} {entry.reference_probability:.0%}",
                    f"{entry.token!r} {entry.probability:.0%}",
                    entry.location,
                ]
                for entry in result.disagreements
            ]
            print_table([["KL", "AFTER", "REFERENCE", "MODEL", "IN"], *rows], indent=2)


def _format_row(result: ModelResult) -> list[str]:
    row = [
        result.model,
        format_size(result.size),
        str(result.token_count),
        f"{result.tokens_per_second:.0f}",
        f"{result.perplexity:.3f} ± {result.perplexity_error:.3f}",
    ]
    if result.kl_divergence is not None:
        row += [
            f"{result.kl_divergence:.5f} ± {result.kl_divergence_error:.5f}",
            f"{result.kl_divergence_p99:.4f}",
            f"{result.top1_agreement:.1%} ± {result.top1_agreement_error:.1%}",
        ]
    return row
