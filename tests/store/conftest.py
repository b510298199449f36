from tests.support.store_fixtures import other_store, registry, store  # noqa: F401
