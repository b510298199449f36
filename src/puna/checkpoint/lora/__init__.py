"""Loads LoRA and DoRA adapters (PEFT, MLX and GGUF) and applies them to a `Checkpoint`."""
