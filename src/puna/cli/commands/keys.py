"""`puna keys`."""

import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from puna import settings
from puna.cli.output import print_table
from puna.errors import RequestError
from puna.server.api_keys import KeyScope, add_key, read_keys, remove_key


def command(
    action: Literal["add", "list", "remove"],
    name: str = "",
    /,
    *,
    scope: Annotated[tuple[KeyScope, ...], Parameter(negative=(), show_default=False)] = (),
) -> None:
    """Add, list or remove the API keys in PUNA_API_KEYS_FILE. A running server applies a change to its next request.

    Parameters
    ----------
    action
        `add` prints the new key once. Only its hash is stored.
    name
        The key to add or remove. The server's log shows this name.
    scope
        With `add`, what the key may do. Repeat it for several scopes. The default is inference.
    """
    path = settings.get_api_keys_file()
    if path is None:
        raise RequestError("PUNA_API_KEYS_FILE is not set. Set it to the same path for this command and the server.")
    if bool(name) == (action == "list") or (scope and action != "add"):
        raise RequestError(
            "expected `puna keys add NAME [--scope SCOPE]`, `puna keys remove NAME` or `puna keys list`."
        )
    match action:
        case "add":
            print(add_key(path, name, scope or ("inference",)))
            print(f"Added {name} to {path}. Copy the key now: only its hash is stored.", file=sys.stderr)
        case "remove":
            remove_key(path, name)
            print(f"removed '{name}'")
        case "list":
            print_table([("NAME", "SCOPES"), *((key.name, ",".join(key.scopes)) for key in read_keys(path))])
