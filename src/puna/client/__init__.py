"""The operations behind the CLI's commands, run either in this process or by a puna or Ollama server."""
