from tests.server.conftest import server, server_directory, store

__all__ = ["server", "server_directory", "store"]
