"""puna's own routes: tokens and logits, reranking, integrity checks, and server status."""
