"""Output processing: incremental detokenization, stop conditions and the deltas of a streamed response."""
