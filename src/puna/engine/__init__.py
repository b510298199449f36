"""The inference engine: request scheduling, prefix caching, speculative decoding and structured output."""
