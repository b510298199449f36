"""Route handlers, with one package per API dialect. The dialects do not import each other."""
