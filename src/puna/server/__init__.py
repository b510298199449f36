"""The HTTP server. A request passes through `access_control`, `app`, `endpoint` and a handler in `api`."""
