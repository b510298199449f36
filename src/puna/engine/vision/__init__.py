"""Images in requests: their tokens in the prompt, their encoding, and its scheduling between steps."""
