"""`puna fit`: the memory plan for a model, from its header alone."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from puna.errors import OutOfMemoryError
from puna.units import format_size

if TYPE_CHECKING:
    from puna.tools.fit import MemoryFit


def command(
    model: str,
    /,
    *,
    context: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    json: Annotated[bool, Parameter(negative="")] = False,
    insecure: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Show how a model would fit in memory. No weight is read or downloaded. Exits 1 if it would not fit.

    Parameters
    ----------
    model
        A file, a directory, a stored model, or a model in a registry or on the Hub.
    context
        The context length to plan for, in tokens.
    json
        Print the plan as JSON, with sizes in bytes.
    insecure
        Allow a registry without HTTPS.
    """
    from puna.cli.progress import show_progress
    from puna.registry import open_model_headers
    from puna.tools.fit import compute_memory_fit

    with show_progress() as report, open_model_headers(model, report, insecure=insecure) as resolved_model:
        fit = compute_memory_fit(resolved_model, context)
    print_fit = _print_json if json else _print_text
    print_fit(fit)
    plan = fit.plan
    if not plan.fits:
        raise plan.build_oom_error(resolved_model.name)
    if context and context > plan.context_length:
        raise OutOfMemoryError(
            f"{resolved_model.name}: a context of {context} tokens does not fit. "
            f"Ask for {plan.context_length} or fewer."
        )


def _print_json(fit: MemoryFit) -> None:
    import msgspec

    print(msgspec.json.encode(fit.to_json()).decode())


def _print_text(fit: MemoryFit) -> None:
    from puna.runtime.memory.budget import describe_limit

    plan = fit.plan
    host_sizes = fit.host_sizes
    vision_sizes = fit.vision_sizes
    notes = {
        "scratch": f"for {plan.options.max_num_batched_tokens} tokens in a step",
        "process": "Python, kernels and tokenizer",
        "cache": f"for {fit.token_count} tokens, in {plan.options.cache_type}",
        "available": f"under {describe_limit(plan.memory_limit)}",
    }
    if plan.mapped_bytes:
        notes["weights"] = f"and {format_size(plan.mapped_bytes)} more, left on disk"
    elif plan.draft_options:
        notes["weights"] = "with the draft model"
    print(fit.model_name)
    _print_sizes(host_sizes, notes)
    for gpu in plan.gpus:
        print(f"{gpu.memory_limit.description}, {gpu.describe_layers()}")
        _print_sizes(fit.compute_gpu_sizes(gpu), {"total": "part of the above" if gpu.is_unified else ""})
    if vision_sizes:
        print("The vision tower, which the first image loads")
        has_room = host_sizes["total"] + vision_sizes["total"] <= host_sizes["available"]
        _print_sizes(vision_sizes, {"scratch": "for the largest image", "total": "" if has_room else "does not fit"})
    if plan.fits:
        comparison = f"of the {plan.trained_context_length} it was trained for"
        if plan.context_length == plan.trained_context_length:
            comparison = "its trained length"
        print(f"The longest context that fits is {plan.context_length} tokens, {comparison}.")


def _print_sizes(sizes: dict[str, int], notes: dict[str, str]) -> None:
    for name, size in sizes.items():
        print(f"  {name:<10}{format_size(size):>8}   {notes.get(name, '')}".rstrip())
