"""`puna prune`."""

from typing import Annotated

from cyclopts import Parameter

from puna.units import format_size


def command(*, dry_run: Annotated[bool, Parameter(negative=())] = False) -> None:
    """Delete the blobs in the local store that no model references.

    Partial downloads and files less than an hour old are kept. If any manifest is unreadable, nothing is deleted.

    Parameters
    ----------
    dry_run
        Report how much would be deleted, and delete nothing.
    """
    from puna.store import Store, prune_store

    store = Store()
    result = prune_store(store, dry_run=dry_run)
    files = f"{result.file_count} unused file{'' if result.file_count == 1 else 's'}"
    print(f"{'would delete' if dry_run else 'deleted'} {files} ({format_size(result.byte_count)}) from {store.root}")
