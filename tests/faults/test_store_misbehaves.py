import logging
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

import deltadeck
from deltadeck import StoreError
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults import proxy as faults
from tests.faults.crashes import EAGER
from tests.faults.namespaces import mount_private_tmpfs
from tests.faults.processes import Process
from tests.faults.weather import outage_drill, weather_drill
from tests.faults.workload import History, Life, listed_steps, new_state
from tests.programs import eventually

SECRETS = {
    "AWS_ACCESS_KEY_ID": "AKIA-KEY-OF-THIS-TEST",
    "AWS_SECRET_ACCESS_KEY": "SECRET-OF-THIS-TEST",
    "AWS_SESSION_TOKEN": "TOKEN-OF-THIS-TEST",
}


def answering(status, body):
    return lambda exchange: exchange.answer(status, [], body)


def on_listings(fault):
    return lambda exchange: (fault if exchange.is_listing else faults.healthy)(exchange)


def test_503s_resets_lost_replies_and_paging_lose_nothing(s3_uri, proxy):
    assert weather_drill(s3_uri, proxy, seed=1, count=16).total() >= 16


def test_training_goes_on_through_an_outage_and_checkpoints_resume(s3_uri, minio_settings):
    assert outage_drill(s3_uri, minio_settings, seconds=1).total() == 1


def test_only_a_large_put_waits_for_leave_to_send_its_body(s3_uri, proxy):
    asked = {}

    def note(exchange):
        asked[exchange.size] = "Expect" in exchange.headers
        faults.healthy(exchange)

    proxy.fault, store = note, open_store(s3_uri)
    for size in (0, 100, 1 << 20):
        store.put("objects/a", bytes(size))
    assert asked == {0: False, 100: False, 1 << 20: True}


def test_a_conditional_put_whose_reply_is_lost_is_still_ours(s3_uri, proxy, enter_pod):
    lost = set()

    def lose_each_first_reply(exchange):
        fresh = "If-None-Match" in exchange.headers and exchange.path not in lost
        lost.add(exchange.path if fresh else None)
        (faults.reply_lost if fresh else faults.healthy)(exchange)

    proxy.fault, history = lose_each_first_reply, History()
    enter_pod(s3_uri)
    with Life(s3_uri, history, salt=1) as life:
        life.train(1)
        life.secure()
    history.audit(s3_uri)
    assert {path.split("/")[-1][:5] for path in lost - {None}} >= {"probe", "timel", "commi"}


def test_expired_credentials_are_reported_and_renewed_ones_picked_up(
    s3_uri, proxy, enter_pod, tmp_path, monkeypatch, caplog
):
    def issue(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=s3cr3t\n")

    def only(key):
        expired = faults.refusing(400, "ExpiredToken", "The provided token has expired.")
        return lambda e: (faults.healthy if key in e.headers["Authorization"] else expired)(e)

    file, history = tmp_path / "credentials", History()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    issue("FIRST-KEY")
    pod = enter_pod(s3_uri)
    with Life(s3_uri, history, salt=1) as life:
        life.train(2)
        life.secure()
        proxy.fault = only("SECOND-KEY")
        life.train(4)
        assert "ExpiredToken" in eventually(lambda: pod.status()["lanes"][0]["error"])
        eventually(lambda: "checkpoints are not being stored" in caplog.text)
        issue("SECOND-KEY")
        life.secure()
    assert listed_steps(s3_uri)[-1] == 6
    history.audit(s3_uri)


def test_wait_says_what_is_wrong_and_works_again_afterwards(s3_uri, proxy, enter_pod):
    uri, history = f"{s3_uri}/sidecar", History()
    pod = enter_pod(uri)
    pod.status()
    life = Life(uri, history, salt=1, timeout="3s")
    with pytest.raises(KeyboardInterrupt), life:
        life.train(1)
        proxy.fault = faults.refusing(507, "XMinioStorageFull", "Storage is full.")
        life.train(1)
        eventually(lambda: pod.status()["lanes"][0]["error"])
        with pytest.raises(StoreError, match=r"nothing has been stored for 3 s.*Storage is full"):
            life.ckpt.wait()
        proxy.fault = faults.healthy
        eventually(lambda: not pod.status()["lanes"][0]["pending_bytes"])
        life.ckpt.wait()
        raise KeyboardInterrupt
    assert listed_steps(uri) == [2]


@pytest.mark.parametrize(
    "fault",
    [
        faults.refusing(403, "AccessDenied"),
        answering(404, b"default backend - 404"),
        answering(200, b""),
        answering(200, b"<html><body>Please sign in</body></html>"),
        answering(200, b"Please sign in"),
        answering(200, b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"),
    ],
    ids=["forbidden", "no backend", "empty reply", "sign-in page", "not xml", "no next page"],
)
def test_a_store_that_cannot_be_listed_is_not_taken_for_an_empty_one(s3_uri, proxy, fault):
    proxy.fault = on_listings(fault)
    with (
        deltadeck.Checkpointer(new_state(), s3_uri, read_only=True) as ckpt,
        pytest.raises(StoreError, match="cannot list"),
    ):
        ckpt.restore()


def test_an_unreachable_store_is_not_taken_for_an_empty_one(s3_uri, proxy):
    proxy.fault = faults.down
    with (
        deltadeck.Checkpointer(new_state(), s3_uri, read_only=True) as ckpt,
        pytest.raises(StoreError, match="cannot list"),
    ):
        ckpt.restore()


def test_a_store_that_ignores_conditional_puts_is_refused_at_start_up(s3_uri, proxy):
    def ignore(exchange):
        del exchange.headers["If-None-Match"]
        faults.healthy(exchange)

    proxy.fault = ignore
    for _ in range(2):  # The second time, the probe's object is there already.
        with pytest.raises(StoreError, match="ignores conditional writes"):
            deltadeck.Checkpointer(new_state(), s3_uri)


def echo_credentials(exchange):
    text = f"{exchange.headers['Authorization']} {exchange.headers['X-Amz-Security-Token']}"
    faults.refusing(400, "AuthorizationHeaderMalformed", text + "!" * 100_000)(exchange)


def test_credentials_that_a_store_echoes_reach_no_log_status_or_error(
    s3_uri, proxy, enter_pod, monkeypatch, caplog
):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.DEBUG, "deltadeck")
    pod = enter_pod(s3_uri)
    with Life(s3_uri, History(), salt=1) as life:
        life.train(1)
        proxy.fault = echo_credentials
        life.train(1)
        eventually(lambda: pod.status()["error"] and "AuthorizationHeader" in caplog.text)
        with pytest.raises(StoreError) as caught:
            deltadeck.load(s3_uri)
        said = [pod.page("/status"), pod.page("/metrics"), pod.log.read_text(), caplog.text]
        proxy.fault = faults.healthy
    assert "OF-THIS-TEST" not in "".join(said + traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SESSION_TOKEN", "TOKEN-OF-THIS-TEST\n"),
        ("AWS_ACCESS_KEY_ID", "KEY-OF-THIS-TEST\nx"),
        ("AWS_ENDPOINT_URL", "http://user:SECRET-OF-THIS-TEST@{address}"),
        ("AWS_ENDPOINT_URL", "user:SECRET/OF-THIS-TEST@{address}"),
    ],
)
def test_badly_pasted_credentials_appear_in_no_error(s3_uri, proxy, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(address=f"127.0.0.1:{proxy.server_port}"))
    proxy.fault = faults.refusing(403, "AccessDenied")
    with pytest.raises(StoreError) as caught:
        deltadeck.load(s3_uri)
    assert "OF-THIS-TEST" not in "".join(traceback.format_exception(caught.value))


def _train_on_a_disk_that_fills(_, disk):
    if not mount_private_tmpfs(disk, 4 << 20):
        return False
    uri, history, ballast, said = f"{disk}/store", History(), Path(disk, "ballast"), []
    logging.getLogger("deltadeck").addFilter(lambda record: said.append(record.getMessage()))
    with Life(uri, history, salt=1) as life:
        life.train(4)
        life.secure()
        with suppress(OSError):
            ballast.write_bytes(bytes(4 << 20))
        life.train(6)
        eventually(lambda: "No space left on device" in "".join(said))
        with pytest.raises(StoreError, match="No space left on device"):
            run.merge(open_store(uri), EAGER)
        history.audit(uri)
        ballast.unlink()
        eventually(lambda: listed_steps(uri)[-1] == 10)
    history.audit(uri)
    return not list(Path(uri).rglob("*.draft-*")) or None


def test_a_full_disk_harms_nothing_and_checkpoints_resume_once_there_is_room(tmp_path):
    outcome = Process(_train_on_a_disk_that_fills, str(tmp_path)).result()
    if outcome is False:
        pytest.skip("this kernel lets no ordinary process mount a file system of its own")
    assert outcome
