"""pydantic-ai at its defaults, on a model whose chat template has no tools."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


MODEL_FACTORIES = {
    "chat": lambda name, url: OpenAIChatModel(name, provider=OllamaProvider(f"{url}/v1", "unused")),
    "responses": lambda name, url: OpenAIResponsesModel(name, provider=OpenAIProvider(f"{url}/v1", "unused")),
    "messages": lambda name, url: AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="unused")),
}


@pytest.mark.parametrize("api", MODEL_FACTORIES)
def test_an_agent_returns_typed_output_through_a_tool_call(server, api):
    agent = Agent(MODEL_FACTORIES[api]("hello", server.url), output_type=Capital, retries=0)

    result = asyncio.run(agent.run("What is the capital of France?"))

    assert isinstance(result.output, Capital)
    assert result.response.tool_calls[0].tool_name == "final_result"
