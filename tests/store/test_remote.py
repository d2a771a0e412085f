"""Object stores that throttle, fail and refuse. The two clients must behave alike."""

import itertools
import mmap
import traceback
import tracemalloc
from functools import partial

import pytest

from deltadeck import StoreError
from deltadeck.store.backends.interface import Full
from deltadeck.store.backends.probe import probe
from deltadeck.store.backends.uri import open_store
from tests.faults import proxy as faults
from tests.store.google import TOKEN

THROTTLING = faults.refusing(503, "SlowDown", "Please reduce your request rate.")


@pytest.fixture(params=[("proxy", "s3_uri"), ("google", "google_uri")], ids=["s3", "google"])
def remote(request):
    """A server that takes faults, and a store on it."""
    server, uri = map(request.getfixturevalue, request.param)
    return server, open_store(uri, timeout=5)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("tenacity.wait_random_exponential", lambda *_, **__: lambda _: 0.01)


def first(count, fault, then=faults.healthy):
    requests = itertools.count()
    return lambda exchange: (fault if next(requests) < count else then)(exchange)


def only_on(command, fault):
    return lambda exchange: (fault if exchange.command == command else faults.healthy)(exchange)


def test_throttling_slows_a_read_and_says_so(remote, caplog):
    server, store = remote
    store.put("objects/a", b"rows")
    server.fault = first(20, THROTTLING)
    assert store.get("objects/a", 4) == b"rows"
    assert caplog.text.count("the store is throttling") == 1


def test_throttling_that_outlasts_the_timeout_is_an_error(remote):
    server, store = remote
    server.fault = faults.refusing(429, "TooManyRequests", "Too many.")
    with pytest.raises(StoreError, match=r"cannot read .*: Too many. \(TooManyRequests\)"):
        open_store(store.uri, timeout=0.1).exists("objects/a")


@pytest.mark.parametrize("name", ["503", "reset in mid-body", "reply lost"])
def test_each_kind_of_request_gets_over_a_passing_fault(remote, name):
    (server, store), data = remote, bytes(range(256)) * 4096
    buffer = memoryview(bytearray(len(data) - 1))
    for request, result in [
        (partial(store.put, "objects/a", data), None),
        (partial(store.create, "objects/b", data), True),
        (partial(store.create, "objects/b", b"other"), False),
        (partial(store.get, "objects/a", len(data)), data),
        (partial(store.read, "objects/b", 1, [buffer]), None),
        (partial(store.exists, "objects/a"), True),
        (partial(store.delete, ["objects/a"]), None),
        (partial(store.list, "objects"), {"objects/b"}),
    ]:
        server.fault = first(1, faults.PASSING[name])
        assert request() == result
    assert buffer == data[1:]


def test_a_listing_that_fails_midway_gives_each_key_once(google, google_uri):
    keys = [f"objects/{number:04d}" for number in range(2500)]
    google.objects.update({f"{google_uri.rpartition('/')[2]}/{key}": b"" for key in keys})
    google.fault = first(2, faults.healthy, then=first(1, THROTTLING))
    assert [key for key, _ in open_store(google_uri).entries("objects")] == keys


@pytest.mark.parametrize(
    ("status", "body"), [(200, b"<html><body>Sign in</body></html>"), (404, b"no backend")]
)
def test_a_gateways_page_is_neither_an_object_nor_its_absence(remote, status, body):
    server, store = remote
    server.fault = lambda exchange: exchange.answer(status, [], body)
    for request in (partial(store.exists, "catalog/a"), partial(store.list, "catalog")):
        with pytest.raises(StoreError):
            request()


@pytest.mark.parametrize(("command", "verb"), [("PUT", "write"), ("DELETE", "delete")])
def test_the_probe_passes_on_what_the_store_says_is_missing(remote, command, verb):
    server, store = remote
    said = "trainer@project.example is not authorized to perform: s3:SomeAction"
    server.fault = only_on(command, faults.refusing(403, "AccessDenied", said))
    with pytest.raises(StoreError, match=f"cannot {verb} .*{said}"):
        probe(store)


@pytest.mark.parametrize(
    ("status", "code"), [(507, "XMinioStorageFull"), (400, "XMinioAdminBucketQuotaExceeded")]
)
def test_a_store_without_room_is_told_apart(remote, status, code):
    server, store = remote
    server.fault = faults.refusing(status, code)
    with pytest.raises(Full, match=code):
        store.put("objects/a", b"rows")


def test_the_probe_refuses_a_store_whose_conditions_hold_only_one_at_a_time(google, google_uri):
    def check_then_write(exchange):
        if exchange.command == "PUT" and next(puts) < 2:
            del exchange.headers["x-goog-if-generation-match"]
        faults.healthy(exchange)

    google.fault, puts = check_then_write, itertools.count()
    with pytest.raises(StoreError, match="lets several win at once"):
        probe(open_store(google_uri))
    assert not google.objects


def test_a_token_that_google_echoes_appears_in_no_error(google, google_uri):
    google.fault = faults.refusing(401, "AuthenticationRequired", f"Bad: Bearer {TOKEN}")
    with pytest.raises(StoreError, match="Bad: Bearer") as caught:
        open_store(google_uri).list("catalog")
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_variables_with_our_prefix_win_over_the_programs_own(google_uri, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "FOR-ANOTHER-BUCKET")
    with pytest.raises(StoreError, match="AuthenticationRequired"):
        probe(open_store(google_uri))
    monkeypatch.setenv("DELTADECK_GOOGLE_BEARER_TOKEN", f"{TOKEN}\n")
    probe(open_store(google_uri))


@pytest.mark.emulated
def test_our_key_for_azure_wins_over_the_programs_token(azurite_uri, azurite_settings, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", "for-another-account")
    with pytest.raises(StoreError, match="cannot list"):
        probe(open_store(azurite_uri))
    key = azurite_settings["AZURE_STORAGE_ACCOUNT_KEY"]
    monkeypatch.setenv("DELTADECK_AZURE_STORAGE_ACCOUNT_KEY", key)
    probe(open_store(azurite_uri))


def test_s3_bodies_are_not_copied_on_their_way(s3_uri):
    store, size = open_store(s3_uri), 16 << 20
    store.put("objects/a", b"")
    with mmap.mmap(-1, size) as memory, memoryview(memory) as view:
        tracemalloc.start()
        try:
            store.put("objects/a", view)
            store.read("objects/a", 0, [view])
            assert tracemalloc.get_traced_memory()[1] < 512 << 10
        finally:
            tracemalloc.stop()


def test_requests_in_a_row_share_a_connection(remote):
    def note(exchange):
        ports.add(exchange.client_address)
        faults.healthy(exchange)

    (server, store), ports = remote, set()
    server.fault = note
    for data in (b"", b"rows") * 2:
        store.put("objects/a", data)
        assert store.get("objects/a", 4) == data
        assert store.exists("objects/a") and not store.exists("objects/b")
    assert len(ports) <= 2
