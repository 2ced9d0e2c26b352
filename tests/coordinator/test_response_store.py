from shardline.coordinator.engine.response_store import ResponseStore, StoredResponse

ONE = StoredResponse(b"body", b"x" * 1000)


def test_the_client_that_holds_the_most_loses_its_least_recently_used():
    store = ResponseStore(4 * ONE.size_bytes)
    for client, name in ((1, "quiet"), (2, "a"), (2, "b"), (2, "c")):
        store.put(client, name, ONE)
    assert store.find(2, "a") == ONE
    store.put(2, "d", ONE)
    assert [store.find(2, name) for name in "abcde"] == [ONE, "expired", ONE, ONE, "unknown"]
    assert [store.find(1, name) for name in ("quiet", "a", "b")] == [ONE, "unknown", "unknown"]


def test_deleting_makes_room_and_one_that_cannot_fit_expires_at_once():
    store = ResponseStore(ONE.size_bytes)
    store.put(1, "a", ONE)
    assert (store.find(1, "a", delete=True), store.find(1, "a")) == (ONE, "unknown")
    store.put(1, "b", ONE)
    store.put(2, "huge", StoredResponse(b"", bytes(5000)))
    assert (store.find(1, "b"), store.find(2, "huge")) == (ONE, "expired")
