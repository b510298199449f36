"""Runs a file of requests through the server's handlers, without a socket."""
