"""Request parsing, and the request schemas that several APIs share."""
