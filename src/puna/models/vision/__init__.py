"""Vision towers: their declarations, their graphs, and their mapping from Hugging Face and Ollama to mmproj files."""
