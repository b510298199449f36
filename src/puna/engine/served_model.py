"""One named model on loaded weights, which converts protocol requests to engine requests. Thread-safe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from puna.chat.formats import OutputFormat
from puna.engine.inputs.options import (
    get_requested_context_length,
    merge_options,
    resolve_generation_params,
    validate_top_logprobs,
)
from puna.engine.inputs.pooling import PoolingProcessor
from puna.engine.inputs.processor import ModelProcessor
from puna.engine.inputs.prompt_builder import CONTEXT_OVERFLOW_MESSAGE, ContextLimit, PromptBuilder, validate_token_ids
from puna.engine.interface import EngineRequest, EventCallback
from puna.engine.outputs.processor import OutputProcessor
from puna.engine.outputs.prompt_logprobs import PromptScorer
from puna.engine.outputs.stop_rules import build_stop_rules, build_thinking_budget
from puna.engine.request import GenerationRequest, LogitsRequest
from puna.engine.snapshots import find_message_boundaries
from puna.engine.vision.processor import ImageProcessor, ImagePromptBuilder, tag_image_tokens
from puna.errors import RequestError
from puna.protocol import Done, EmbedRequest, ModelInfo, Options, Request, RerankRequest, Vectors
from puna.store.resolved_model import ResolvedModel


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    resolved_model: ResolvedModel
    info: ModelInfo
    processor: ModelProcessor
    max_context: ContextLimit  # the trained context length, or less if memory limits it
    output_size: int  # the width of one output row
    adapter_id: int | None
    model_fingerprint: str  # changes with anything that affects a prompt's KV cache
    needs_snapshots: bool = False  # see `ModelGraph.needs_snapshots`
    image_processor: ImageProcessor | None = None  # None if the model has no vision tower

    def tokenize(self, text: str) -> list[int]:
        return self.processor.tokenizer.encode(text, special=True)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(validate_token_ids(tokens, self.processor.tokenizer, "tokens"))

    def prepare_request(
        self, request: Request | EmbedRequest | RerankRequest, emit: EventCallback
    ) -> EngineRequest | Done | Vectors:
        """Return an engine request, or the result if it needs no forward pass. Raises RequestError for bad input."""
        if isinstance(request, Request):
            self._require_task("completion", "chat" if request.messages else "generate")
            return self._create_generation_request(request, emit)
        if isinstance(request, EmbedRequest):
            self._require_task("embedding", "embeddings")
            return self._create_pooling_processor().prepare_embedding(
                request, self._get_context_limit(request.options), emit
            )
        self._require_task("rerank", "reranking")
        return self._create_pooling_processor().prepare_reranking(
            request, self._get_context_limit(request.options), emit
        )

    def create_logits_request(self, tokens: Sequence[int], emit: EventCallback, cache_salt: str = "") -> LogitsRequest:
        """Return a request for the logits that follow `tokens`."""
        self._require_task("completion", "logits")
        context_limit = self.max_context
        if not tokens:
            raise RequestError("`tokens` is empty. Send at least one token id.")
        if len(tokens) > context_limit.token_count:
            raise RequestError(
                f"{CONTEXT_OVERFLOW_MESSAGE}: `tokens` has {len(tokens)} ids, and the limit is "
                f"{context_limit.token_count} ({context_limit.reason}). Send fewer."
            )
        ids = validate_token_ids(tokens, self.processor.tokenizer, "tokens")
        return LogitsRequest(
            emit=emit,
            adapter_id=self.adapter_id,
            tokens=ids,
            model_fingerprint=self.model_fingerprint,
            cache_salt=cache_salt,
        )

    def _create_pooling_processor(self) -> PoolingProcessor:
        processor = self.processor
        return PoolingProcessor(
            processor.tokenizer,
            self.output_size,
            self.adapter_id,
            processor.pair_template,
            processor.sentence_prompts,
            processor.input_template,
        )

    def _require_task(self, kind: str, operation: str) -> None:
        if self.info.kind != kind:
            raise RequestError(
                f'"{self.resolved_model.name}" does not support {operation}. It is a model for {self.info.kind}.'
            )

    def _get_context_limit(self, options: Options) -> ContextLimit:
        requested_length = get_requested_context_length(merge_options(self.resolved_model.parameters, options))
        if requested_length and requested_length < self.max_context.token_count:
            return ContextLimit(requested_length, "set by `num_ctx`")
        return self.max_context

    def _create_image_builder(self, request: Request) -> ImagePromptBuilder | None:
        stored_messages = self.resolved_model.messages if request.is_chat and not request.context else ()
        images = [*request.list_images(), *(image for message in stored_messages for image in message.images)]
        if not images:
            return None
        if self.image_processor is None:
            raise RequestError(
                f'"{self.resolved_model.name}" does not support images: it has no vision tower. Send only text. '
                "If its source has a tower, which puna 0.1 dropped, create or pull the model again."
            )
        return ImagePromptBuilder(self.image_processor, request, images, self.processor.tokenizer)

    def _create_generation_request(self, request: Request, emit: EventCallback) -> GenerationRequest | Done:
        image_builder = self._create_image_builder(request)
        if request.grammar and request.grammar.kind == "lark":
            from puna.engine.structured_output.grammars import apply_grammar_temperature

            request = apply_grammar_temperature(request)
        processor = self.processor
        tokenizer = processor.tokenizer
        chat = processor.get_chat(request)
        context_limit = self._get_context_limit(request.options)
        params = resolve_generation_params(
            request, self.resolved_model.parameters, context_limit.token_count, len(tokenizer)
        )
        builder = PromptBuilder(request, self.resolved_model, chat, tokenizer, context_limit, image_builder)
        encoded, ids = builder.build_prompt(params.max_tokens, params.keep_token_count)
        prompt = encoded.prompt
        report = Done(
            reason="stop" if request.render_only else "length",
            prompt_tokens=len(ids),
            dropped_messages=encoded.dropped_messages,
            dropped_tokens=encoded.dropped_tokens,
            rendered=prompt.text if request.render_only else None,
        )
        prompt_scorer = None
        if request.prompt_logprobs is not None:
            validate_top_logprobs(request.prompt_logprobs, "prompt_logprobs")
            prompt_scorer = PromptScorer(ids, request.prompt_logprobs, processor.token_to_bytes)
        if request.render_only or not (params.max_tokens or prompt_scorer):
            return report
        callable_tools = () if request.tool_choice.mode == "none" else prompt.tools
        parser = None
        if prompt.output_format != OutputFormat():
            parser = replace(prompt, tools=callable_tools).create_parser()
        end_ids = processor.end_ids | chat.end_ids
        request_stop_strings = request.options.stop or ()
        if request.ignore_eos:  # the model's own stop strings act as EOS, so they are ignored too
            stop_strings = request_stop_strings
        else:
            stop_strings = (*params.stop_strings, *(() if request.raw else chat.stop_strings))
        output_processor = OutputProcessor(
            processor.token_to_bytes,
            stop_strings,
            parser,
            included_stops=request_stop_strings if request.include_stop_str_in_output else (),
            skipped_ids=tokenizer.control_ids if request.skip_special_tokens else frozenset(),
        )
        constraint = processor.build_constraint(request, prompt)
        stop_rules = build_stop_rules(
            request, processor, end_ids, params.max_tokens, is_constrained=constraint is not None
        )
        message_boundaries = []
        if self.needs_snapshots:
            message_boundaries = find_message_boundaries(encoded.messages, ids, processor.token_to_bytes)
        return GenerationRequest(
            emit=emit,
            adapter_id=self.adapter_id,
            tokens=tag_image_tokens(ids, encoded.images) if encoded.images else ids,
            images=image_builder.create_prompt_images(encoded.images) if image_builder and encoded.images else None,
            model_fingerprint=self.model_fingerprint,
            cache_salt=request.cache_salt,
            message_boundaries=message_boundaries,
            sampling=replace(params.sampling, reply_start=len(ids) if request.penalize_reply_only else None),
            output_processor=output_processor,
            request_stop_strings=request_stop_strings,
            end_ids=end_ids,
            stop_rules=stop_rules,
            thinking_budget=build_thinking_budget(request, prompt.output_format, tokenizer),
            max_tokens=params.max_tokens,
            context_length=context_limit.token_count,
            is_context_memory_limit=context_limit.is_memory_limit,
            keep_token_count=params.keep_token_count if request.shift and not encoded.images else None,
            constraint=constraint,
            valid_token_mask=processor.valid_token_mask,
            max_draft_tokens=params.max_draft_tokens,
            prompt_report=report,
            prompt_scorer=prompt_scorer,
            return_context=request.return_context,
        )
