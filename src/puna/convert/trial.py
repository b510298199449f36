"""The trial run of `puna create`: generates a few tokens before the model is stored, and reports how it stops."""

from collections.abc import Iterator

from msgspec import structs

from puna.api import Model
from puna.chat import ChatFormatter, TemplateError, is_jinja
from puna.chat.derive_go import is_derived
from puna.checkpoint import Checkpoint
from puna.convert.untrained_tokens import find_untrained_tokens
from puna.errors import InferenceError, OutOfMemoryError, RequestError, UnsupportedError
from puna.protocol import Done, EmbedRequest, Message, Options, Progress, Request, RerankRequest
from puna.store import ProgressCallback, ResolvedModel

TRIAL_QUESTION = "Hi"
MAX_REPLY_TOKENS = 64
_RAW_PROMPT = "Once upon a time"
_RAW_REPLY_TOKENS = 8
_PREVIEW_LENGTH = 60


def run_trial(resolved_model: ResolvedModel, checkpoint: Checkpoint, report: ProgressCallback) -> None:
    """Raise if the model cannot run or its output is not finite. Skip the trial if it does not fit in memory."""
    report(Progress("trying the model"))
    try:
        with Model(resolved_model, use_weight_cache=False) as model:
            lines = _run_requests(model, checkpoint)
    except OutOfMemoryError as error:
        lines = [f"trial: skipped, because the model does not fit in memory here. {error}"]
    except (InferenceError, UnsupportedError, RequestError) as error:
        raise type(error)(
            f"{checkpoint.origin}: the model failed its trial, so it was not stored. {error} "
            "To store it anyway, add --no-trial."
        ) from error
    for line in lines:
        report(Progress(line))


def _run_requests(model: Model, checkpoint: Checkpoint) -> list[str]:
    """Run the request that suits the model's task, and return the lines to report."""
    if model.info.kind == "embedding":
        vectors = model.compute_vectors(EmbedRequest(inputs=(TRIAL_QUESTION,)))
        return [f"trial: an embedding model with {vectors.width} dimensions"]
    if model.info.kind == "rerank":
        model.compute_vectors(RerankRequest(query=TRIAL_QUESTION, documents=(_RAW_PROMPT,)))
        return ["trial: a reranking model, which returned a score"]
    chat = model.chat_format
    stop_texts = map(model.tokenizer.get_token_text, sorted(model.eos_token_ids))
    stops = dict.fromkeys([*stop_texts, *chat.stop_strings, *(model.resolved_model.parameters.stop or ())])
    lines = [
        f"template: {_describe_template(model.resolved_model, chat)}",
        f"stop tokens: {', '.join(repr(stop)[1:-1] for stop in stops) or 'none'}",
    ]
    if chat.template:
        try:
            return [*lines, *_run_chat_trial(model, checkpoint)]
        except TemplateError as error:
            lines.append(f"warning: the template rejects a single user message. {error}")
    reply, _ = _generate_preview(model, Request(prompt=_RAW_PROMPT, raw=True), _RAW_REPLY_TOKENS)
    return [*lines, f"trial: {_RAW_PROMPT!r} continued with {reply}"]


def _generate_preview(model: Model, request: Request, max_tokens: int) -> tuple[str, Done]:
    """Decode greedily. Return the quoted start of the reply, and the final event."""
    options = Options(temperature=0, num_predict=max_tokens)
    *deltas, done = model.events(structs.replace(request, options=options, truncate=True))
    assert isinstance(done, Done)
    text = "".join(delta.thinking + delta.content for delta in deltas if not isinstance(delta, Done))
    return repr(text if len(text) <= _PREVIEW_LENGTH else f"{text[:_PREVIEW_LENGTH]}..."), done


def _run_chat_trial(model: Model, checkpoint: Checkpoint) -> Iterator[str]:
    chat = model.chat_format
    question = (Message("user", TRIAL_QUESTION),)
    preview, done = _generate_preview(model, Request(messages=question, think=False), MAX_REPLY_TOKENS)
    if done.reason == "stop":
        yield f"trial: {TRIAL_QUESTION!r} got {preview}, and the reply stopped by itself"
    else:
        yield f"trial: {TRIAL_QUESTION!r} got {preview}, and the reply did not stop within {done.reply_tokens} tokens"
    prompt_ids = chat.encode(chat.render(question))
    if untrained_ids := find_untrained_tokens(checkpoint, prompt_ids, chat.turn_end_id):
        token_texts = ", ".join(map(model.tokenizer.get_token_text, untrained_ids))
        yield (
            f"warning: the template's tokens {token_texts} have untrained rows. A base model was probably fine-tuned "
            "with a chat template while its embedding and LM head were frozen, so its output may be incoherent or "
            "never stop. Fine-tune the instruct model, or also train embed_tokens and lm_head."
        )
    elif done.reason != "stop":
        yield (
            "warning: the model did not produce a stop token. Unless its reply is just long, it was trained with "
            "another template, or on examples without an EOS token. Set the training template and stop string with "
            "TEMPLATE and PARAMETER stop."
        )


def _describe_template(resolved_model: ResolvedModel, chat: ChatFormatter) -> str:
    if chat.template is None:
        return "none, so the model completes plain text"
    if resolved_model.renderer:
        return f"RENDERER {resolved_model.renderer}"
    if not resolved_model.template:
        return "the model's own Jinja template"
    if is_derived(resolved_model.template):
        return "the model's own Jinja template, with a Go copy for Ollama"
    return f"the {'Jinja' if is_jinja(resolved_model.template) else 'Go'} TEMPLATE"
