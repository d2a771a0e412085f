import os
import random
import socket
import threading
from contextlib import closing, suppress

import psutil
import pytest

import deltadeck
from deltadeck import settings
from deltadeck.reports import Directives
from deltadeck.staging import hosts, protocol
from deltadeck.staging.protocol import Attach, Drain, Grant, Progress
from tests.faults import fuzz
from tests.faults.processes import PATIENCE, is_gone
from tests.faults.workload import History, Life, new_state


def converse(pod, messages):
    """Send all, hang up, and return the replies."""
    replies = []
    with closing(hosts.dial(str(pod.folder / protocol.SOCKET_FILE))) as connection:
        connection.settimeout(PATIENCE)
        with suppress(ConnectionError):
            for message in messages:
                connection.send(message)
            connection.shutdown(socket.SHUT_WR)
            while data := connection.recv(protocol.MAX_MESSAGE_BYTES):
                replies.append(protocol.decode_reply(data))
    return replies


def test_nothing_sent_to_the_socket_stops_the_sidecar_or_disturbs_its_trainer(
    folder_uri, enter_pod
):
    rng, history, pod = random.Random(1), History(), enter_pod(folder_uri, arena="48Mi")
    pod.status()
    sidecar = psutil.Process(pod.sidecar.pid)
    attaches = [Attach(protocol.VERSION, folder_uri, n - 1, n, generation=None) for n in (1, 2, 3)]
    valid = [protocol.encode(m) for m in (*attaches, Drain(), Progress(1, 2.0, error="x"))]
    odd = [fuzz.ENDLESS_LIST, b"\x81\xa1x" + b"\x91" * 60_000, b"\xc1", rng.randbytes(100_000)]
    odd.append(protocol.encode(Attach(protocol.VERSION, "x" * 65_450)))

    def message():
        kind = rng.random()
        return fuzz.mutate(rng.choice(valid), rng) if kind < 0.6 else rng.choice(valid + odd)

    def barrage():
        talks = [converse(pod, [message() for _ in range(rng.randint(1, 3))]) for _ in range(300)]
        return {type(reply).__name__ for replies in talks for reply in replies}

    assert barrage() >= {"Grant", "Refusal"}
    with Life(folder_uri, history, salt=1) as life:
        life.train(2)
        assert "Grant" not in barrage()
        life.train(2)
        life.secure()
    history.audit(folder_uri)
    assert not is_gone(sidecar)
    assert [lane["durable_step"] for lane in pod.status()["lanes"]] == [4]


def test_what_a_dead_trainer_had_still_to_say_does_not_stop_the_sidecar(folder_uri, enter_pod):
    pod = enter_pod(folder_uri, arena="32Mi")
    pod.status()
    for _ in range(20):
        with closing(hosts.dial(str(pod.folder / protocol.SOCKET_FILE))) as dead:
            dead.send(protocol.encode(Attach(protocol.VERSION, folder_uri, 1, 2)))
            dead.recv(protocol.MAX_MESSAGE_BYTES)
            for _ in range(200):
                dead.send(protocol.encode(Progress(error="stale")))
        replies = converse(pod, [protocol.encode(Attach(protocol.VERSION, folder_uri))])
        assert isinstance(replies[0], Grant)
    assert [lane["error"] for lane in pod.status()["lanes"]] == [None]


@pytest.mark.parametrize(
    "reply",
    [b"\xc1", fuzz.ENDLESS_LIST, protocol.encode(Grant(0, 0, 0, 0, Directives()))],
    ids=["garbage", "endless list", "grant with no arena"],
)
def test_a_sidecar_that_talks_nonsense_is_a_staging_error(
    folder_uri, tmp_path_factory, monkeypatch, reply
):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(protocol.MAX_MESSAGE_BYTES)
            connection.send(reply)

    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv(settings.STAGING, str(folder))
    with protocol.new_socket() as listener:
        listener.bind(os.fspath(folder / protocol.SOCKET_FILE))
        listener.listen()
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(deltadeck.StagingError, match="same deltadeck release"):
            deltadeck.Checkpointer(new_state(), folder_uri)
