from puna.server.response_store import ResponseStore


def test_the_least_recently_used_entry_is_evicted():
    store = ResponseStore(max_bytes=25_000)
    data = bytes(10_000)
    store.add_entry(None, "first", data)
    store.add_entry(None, "second", data)
    store.get_entry(None, "first")

    store.add_entry(None, "third", data)

    assert [store.get_entry(None, name) for name in ("first", "second", "third")] == [data, None, data]
