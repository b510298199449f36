"""`puna run`."""

import io
import json
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import replace

from puna.cli import inputs
from puna.cli.arguments import ModelArgument
from puna.cli.image_paths import attach_images
from puna.cli.output import print_warnings
from puna.cli.progress import show_progress
from puna.cli.repl.session import Session
from puna.cli.spinner import show_spinner
from puna.client.interface import ModelHandle
from puna.client.local import LocalModelHandle
from puna.client.selection import select_client
from puna.errors import RequestError
from puna.protocol import EmbedRequest, Options, Request, RerankRequest, list_input_warnings
from puna.units import parse_duration

_Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
_Strings = Annotated[tuple[str, ...], Parameter(negative=(), allow_leading_hyphen=True, show_default=False)]


@Parameter(name="*", group="Sampling")
@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """A flag that is not given defaults to the model's parameter.

    Parameters
    ----------
    temperature
        The sampling temperature. 0 is greedy decoding.
    seed
        The random seed. The same seed gives the same reply.
    top_k
        Sample from this many of the most probable tokens.
    top_p
        Sample from the most probable tokens whose cumulative probability reaches this value.
    min_p
        Exclude tokens whose probability is below this fraction of the highest one.
    typical_p
        Sample from the most typical tokens whose cumulative probability reaches this value.
    repeat_penalty
        Values above 1 make recent tokens less probable.
    repeat_last_n
        The number of recent tokens to which the penalties apply.
    presence_penalty
        Subtract this from the logit of each recent token.
    frequency_penalty
        Subtract this from a token's logit for each recent occurrence.
    stop
        A stop string. May be repeated.
    num_predict
        The maximum number of tokens to generate.
    num_ctx
        The maximum context length in tokens.
    num_thread
        The number of threads.
    """

    temperature: float | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: _Strings = ()
    num_predict: Annotated[int | None, Parameter(alias="--max-tokens")] = None
    num_ctx: int | None = None
    num_thread: Annotated[int | None, Parameter(alias="--threads")] = None


def command(
    model: ModelArgument,
    /,
    *prompt: str,
    system: str | None = None,
    template: Path | None = None,
    raw: _Flag = False,
    format: str | None = None,
    regex: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    choice: _Strings = (),
    grammar: Path | None = None,
    think: Annotated[bool | str | None, Parameter(negative=(), requires_equals=True)] = None,
    draft: str | None = None,
    hidethinking: _Flag = False,
    verbose: Annotated[_Flag, Parameter(alias="-v")] = False,
    nowordwrap: _Flag = False,
    keepalive: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    insecure: _Flag = False,
    truncate: bool | None = None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    sampling: SamplingFlags | None = None,
) -> None:
    """Reply to a prompt, or start a chat if there is none. A missing model is pulled first.

    Parameters
    ----------
    model
        A stored model, a GGUF, a directory, or hf.co/ORG/REPO.
    prompt
        The prompt, appended to any piped input. A vision model receives the images whose paths it contains. An
        embedding model prints its vector. A reranker takes it as the query, and each piped line as a document.
    system
        The system message.
    template
        A file with a Jinja or Go chat template, in place of the model's. The model then runs in this process.
    raw
        Send the prompt without applying the chat template.
    format
        Constrain the reply to JSON: `json`, a JSON Schema, or a schema file.
    regex
        Constrain the reply to match this regular expression.
    choice
        Constrain the reply to one of these strings. Repeat the flag for each.
    grammar
        Constrain the reply to the Lark or GBNF grammar in this file.
    think
        Think before answering: true, false or a level, such as low, medium or high.
    draft
        A small model or a draft head for speculative decoding. The model then runs in this process, not in a server.
    hidethinking
        Print only the answer.
    verbose
        Print timings.
    nowordwrap
        Leave wrapping to the terminal.
    keepalive
        How long a server keeps the model loaded, such as 10m.
    insecure
        Allow a pull over plain HTTP.
    truncate
        Truncate input that exceeds the context length. By default, only an encoder's input is truncated.
    dimensions
        Truncate an embedding to this many dimensions.
    prompt_name
        Prepend this sentence-transformers prompt instead of the model's default one.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may contain characters that the locale cannot encode
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    options = Options(**{name: value for name, value in asdict(sampling or SamplingFlags()).items() if value != ()})
    request = Request(
        system=system and inputs.decode_argument(system),
        raw=raw,
        grammar=inputs.parse_grammar_flags(format, regex, choice, grammar),
        think=think,
        options=options,
        truncate=truncate,
    )
    keep_alive = None if keepalive is None else parse_duration(keepalive, "--keepalive")
    if template and raw:
        raise RequestError("--raw applies no chat template, so --template would have no effect. Give only one.")
    templates = {model: inputs.read_template_flag(template)} if template else {}
    open_model = partial(_open_model, options=options, templates=templates, keep_alive=keep_alive, insecure=insecure)
    argument_text = inputs.decode_argument(" ".join(prompt))
    piped_text = inputs.read_piped_input()
    text = " ".join(filter(None, (piped_text, argument_text)))
    handle = open_model(model, draft=draft)
    if isinstance(handle, LocalModelHandle) and sys.stderr.isatty():
        from puna.runtime.gpu_advice import describe_unused_gpu

        print_warnings(filter(None, [describe_unused_gpu()]))
    if dimensions is not None and handle.kind != "embedding":
        raise RequestError(f"--dimensions applies only to an embedding model, and {model} is not one. Remove the flag.")
    if handle.kind != "completion":
        _reject_generation_flags(
            model, system=system, template=template, think=think, regex=regex, choice=choice, grammar=grammar
        )
    if handle.kind == "rerank":
        return _print_ranking(handle, options, argument_text, piped_text, truncate is not False, prompt_name)
    if handle.kind == "embedding":
        return _print_embedding(handle, options, text, truncate is not False, dimensions, prompt_name)
    if prompt_name is not None:
        raise RequestError(f"--prompt-name needs an embedding model or a reranker, and {model} generates text.")
    if not raw and not handle.has_template:
        print(f"{model} has no chat template, so it continues your text instead of answering it.", file=sys.stderr)
    session = Session(handle, request, verbose=verbose, wrap=not nowordwrap, hide_thinking=hidethinking)
    if text:
        argument_text, images = attach_images(argument_text, handle)  # a piped document cannot attach files
        text = " ".join(filter(None, (piped_text, argument_text)))
        return session.print_reply(replace(request, prompt=text, images=images), [])
    with show_spinner():
        handle.send_empty_request()
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        from puna.cli.repl.loop import Repl

        Repl(session, open_model).run()


def _open_model(
    name: str,
    options: Options,
    templates: dict[str, str],
    keep_alive: float | None,
    insecure: bool,
    draft: str | None = None,
) -> ModelHandle:
    """Pull the model if it is missing, and load it. `templates` replaces chat templates, by model name."""
    model: ModelHandle
    with show_progress() as report:
        if name in templates or draft is not None:  # no HTTP API takes a Jinja template or a draft with a request
            from puna.registry import resolve_or_pull

            resolved_model = resolve_or_pull(name, report, insecure=insecure)
            if draft is not None:
                draft_model = resolve_or_pull(draft, report, insecure=insecure)
                resolved_model = replace(resolved_model, draft=draft_model.weights)
            model = LocalModelHandle(name, resolved_model, options, templates.get(name, ""))
        else:
            model = select_client(name).open_model(name, options, report, keep_alive=keep_alive, insecure=insecure)
    with show_spinner():
        warnings = model.load()
    print_warnings(warnings)
    return model


def _reject_generation_flags(model: str, **flags: object) -> None:
    for name, value in flags.items():
        if value:
            raise RequestError(
                f"--{name} applies only to a model that generates text, and {model} does not. Remove it."
            )


def _print_embedding(
    model: ModelHandle, options: Options, text: str, truncate: bool, dimensions: int | None, prompt_name: str | None
) -> None:
    if not text:
        raise RequestError(f'{model.name} is an embedding model. Give it text: puna run {model.name} "TEXT".')
    request = EmbedRequest(
        inputs=(text,), options=options, truncate=truncate, dimensions=dimensions, prompt_name=prompt_name
    )
    embedding, dropped_tokens = model.embed(request)
    print_warnings(list_input_warnings(dropped_tokens))
    print(json.dumps(list(embedding)))


def _print_ranking(
    model: ModelHandle, options: Options, query: str, piped_text: str, truncate: bool, prompt_name: str | None
) -> None:
    documents = tuple(line for line in piped_text.split("\n") if line.strip())
    if not query or not documents:
        raise RequestError(
            f'{model.name} is a reranker. Pipe it a document per line: puna run {model.name} "QUERY" < FILE.'
        )
    scores, dropped_tokens = model.rerank(
        RerankRequest(query=query, options=options, documents=documents, truncate=truncate, prompt_name=prompt_name)
    )
    print_warnings(list_input_warnings(dropped_tokens))
    ranked = sorted(enumerate(scores), key=lambda result: -result[1])
    results = [{"index": index, "relevance_score": score, "document": documents[index]} for index, score in ranked]
    print(json.dumps(results, ensure_ascii=False))
