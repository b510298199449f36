"""The source of a guidance program's logits: a model in this process, or a server."""

from base64 import b64decode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import httpx2
import msgspec
import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from puna import settings
from puna.chat import ChatFormatter, TemplateSources
from puna.engine.structured_output.escapes import EscapeDecoder
from puna.engine.structured_output.matchers import MatcherFactory, create_llguidance_tokenizer
from puna.errors import ModelNotFoundError, PunaError, RequestError
from puna.tokenizer import Tokenizer
from puna.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from puna.api import Model

_CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class LogitsSource:
    chat: ChatFormatter
    end_ids: frozenset[int]
    system: str  # the Modelfile's system message
    # Returns the next token's logits, and the number of tokens that came from the prefix cache.
    compute_logits: Callable[[Sequence[int]], tuple[NDArray[np.float32], int]]

    @cached_property
    def llguidance_tokenizer(self) -> LLTokenizer:
        return create_llguidance_tokenizer(self.chat.tokenizer, self.end_ids)

    @cached_property
    def escape_decoder(self) -> EscapeDecoder:
        return EscapeDecoder(MatcherFactory(self.chat.tokenizer, self.end_ids))

    def __deepcopy__(self, _: object) -> Self:
        return self  # guidance copies a model at every step of a program


def create_local_source(model: Model) -> LogitsSource:
    return LogitsSource(model.chat_format, model.eos_token_ids, model.resolved_model.system, model.logits)


class _ProcessorResponse(msgspec.Struct):
    vocabulary: Vocabulary
    templates: TemplateSources
    end_ids: frozenset[int]
    system: str


class _LogitsResponse(msgspec.Struct):
    logits: str
    cached_tokens: int


def create_remote_source(name: str, host: str, api_key: str | None) -> LogitsSource:
    url = host if "://" in host else f"http://{host}"
    key = api_key or settings.get_client_api_key()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    client = httpx2.Client(
        base_url=url, headers=headers, timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS)
    )

    def post_json[T](path: str, response_type: type[T], **body: Any) -> T:
        try:
            response = client.post(path, json={"model": name, **body})
            if response.is_success:
                return msgspec.json.decode(response.content, type=response_type)
            error_message = msgspec.json.decode(response.content, type=dict[str, str])["error"]
        except httpx2.HTTPError as error:
            raise PunaError(f"{url}: the connection failed: {error}. Check that `puna serve` runs there.") from error
        except msgspec.DecodeError, KeyError:
            raise PunaError(f"{url}: unexpected response to {path}. Check that the host runs puna.") from None
        raise {400: RequestError, 404: ModelNotFoundError}.get(response.status_code, PunaError)(error_message)

    def fetch_logits(tokens: Sequence[int]) -> tuple[NDArray[np.float32], int]:
        result = post_json("/api/logits", _LogitsResponse, tokens=list(tokens))
        return np.frombuffer(b64decode(result.logits), "<f4"), result.cached_tokens

    processor = post_json("/api/language", _ProcessorResponse)
    chat = ChatFormatter(Tokenizer(processor.vocabulary), processor.templates, name)
    return LogitsSource(chat, processor.end_ids, processor.system, fetch_logits)
