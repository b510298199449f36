"""An implementation of Go's text/template language, with the variables and functions that Ollama provides."""
