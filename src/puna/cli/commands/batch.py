"""`puna batch`."""

import sys
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from msgspec.structs import replace

from puna.cli import inputs
from puna.cli.arguments import ModelArgument
from puna.cli.commands.run import SamplingFlags
from puna.cli.output import print_warnings, sanitize_text
from puna.cli.progress import show_progress
from puna.errors import PunaError, RequestError
from puna.protocol import Json, Options, Progress

if TYPE_CHECKING:
    from puna.server.batch.input_file import InputLine
    from puna.server.batch.output_file import OutputFile
    from puna.server.batch.runner import BatchSettings


def command(
    model: ModelArgument,
    input_path: Annotated[Path, Parameter(name="INPUT")],
    output_path: Annotated[Path, Parameter(name="OUTPUT")],
    /,
    *,
    system: str | None = None,
    raw: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    format: Annotated[str | None, Parameter(alias="--schema")] = None,
    parallel: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 64,
    sampling: SamplingFlags | None = None,
) -> None:
    """Run a request for each line of a file. Repeat the command to resume, and to retry the lines that failed.

    Parameters
    ----------
    model
        A stored model, a GGUF, a directory, or hf.co/ORG/REPO.
    input_path
        A JSONL file of prompts or of requests in OpenAI's batch format, or a .txt file with a prompt on each line.
    output_path
        The JSONL file of results.
    system
        The system message of each line that has none.
    raw
        Send plain prompts without applying the chat template.
    format
        Constrain each reply to JSON: `json`, a JSON Schema, or a schema file.
    parallel
        The number of lines that run at once.
    """
    import asyncio

    from puna.registry import resolve_or_pull
    from puna.server.batch.input_file import read_input_lines
    from puna.server.batch.output_file import open_output_file
    from puna.server.batch.runner import BatchSettings

    if raw and system:
        raise RequestError("--system needs the chat template, which --raw bypasses. Give only one.")
    options = Options(**{name: value for name, value in asdict(sampling or SamplingFlags()).items() if value != ()})
    grammar = inputs.parse_format_flag(format) if format else None
    with show_progress() as report:
        resolved_model = resolve_or_pull(model, report)
    if system:
        resolved_model = replace(resolved_model, system=inputs.decode_argument(system))
    settings = BatchSettings(
        resolved_model=resolved_model, options=options, grammar=grammar, raw=raw, input_directory=input_path.parent
    )
    lines = read_input_lines(input_path, settings.compute_key())
    with open_output_file(output_path, lines) as output_file:
        pending_lines = output_file.list_pending_lines()
        if len(pending_lines) < len(lines):
            completed_count = len(lines) - len(pending_lines)
            print(f"Resuming: {output_path} has {completed_count} of {len(lines)} results.", file=sys.stderr)
        errors = {}
        if pending_lines:
            errors = asyncio.run(_run_lines(settings, pending_lines, len(lines), output_file, parallel))
        output_file.sort_records()
    if errors:
        raise PunaError(
            f"{len(errors)} of {len(lines)} lines failed, and have error records in {output_path}. Repeat this command "
            f"to retry only those. The first is {input_path}, {sanitize_text(errors[min(errors)])}"
        )


async def _run_lines(
    settings: BatchSettings, lines: Sequence[InputLine], total_count: int, output_file: OutputFile, parallel: int
) -> dict[int, str]:
    """Run `lines`, the unfinished ones of `total_count`. Return the error messages by line number."""
    from puna.server.batch.runner import BatchRunner, is_truncated_record

    errors = {}
    truncated_numbers = []
    progress = Progress("running", total=total_count, completed=total_count - len(lines))
    async with aclosing(BatchRunner(settings)) as runner:
        await runner.load_model()
        with show_progress(_format_line_count) as report:

            def save_record(line: InputLine, record: Json) -> None:
                nonlocal progress
                output_file.append_record(line, record)
                if record["error"]:
                    errors[line.number] = record["error"]["message"]
                if is_truncated_record(record):
                    truncated_numbers.append(line.number)
                progress = replace(progress, completed=progress.completed + 1)
                report(progress)

            report(progress)
            await runner.run_lines(lines, parallel, save_record)
    if truncated_numbers:
        warning = (
            f"{len(truncated_numbers)} of {len(lines)} replies were truncated at a token limit, first that of line "
            f"{min(truncated_numbers)}. To raise the limit, set --max-tokens and give a new output file."
        )
        print_warnings([warning])
    return errors


def _format_line_count(count: float) -> str:
    return f"{round(count, 2):,.10g} {'line' if count == 1 else 'lines'}"
