"""Objects of 16 MiB, between shared memory and a folder or MinIO."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from obstore.store import S3Store

from benchmarks.stores.timing import MACHINE, compare
from deltadeck.store.backends.uri import open_store
from tests import minio

SIZE, COUNT = 16 << 20, 32
TOTAL = f"{SIZE * COUNT >> 20} MiB"
INTRODUCTION = f"""## Speed

A folder is written with `O_DIRECT` where it has that, and S3's bodies are sent from and received
into their place, with no copy. `python -m benchmarks.stores transfers` moves objects of 16 MiB
between shared memory and a store, and gives medians. It ran on {MACHINE}, which MinIO shares, with
its data in memory. The CPU time is the client's."""


def main(folder):
    print(INTRODUCTION)
    memory = np.frombuffer(mmap.mmap(-1, SIZE * COUNT), np.uint8).reshape(COUNT, SIZE)
    memory[:] = np.random.default_rng(0).integers(256, size=SIZE, dtype=np.uint8)
    objects = {f"objects/{number}": row for number, row in enumerate(memory)}
    to_a_folder(folder / "store", objects)
    for tls in (False, True):
        # MinIO keeps its data in memory, so that the client is measured and not the disk.
        with TemporaryDirectory(dir="/dev/shm") as home, minio.running(Path(home), tls) as settings:
            os.environ.update(settings)
            from_minio(settings, objects, "TLS" if tls else "plain HTTP")


def each(function, objects, threads):
    def work():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(function, objects, objects.values()))

    return work


def to_a_folder(folder, objects):
    def buffered(key, rows):
        with (folder / key).open("wb") as file:
            file.write(rows)
            file.flush()
            os.fsync(file.fileno())

    store = open_store(folder)
    store.prepare()
    rivals = {
        "DeltaDeck": each(lambda key, rows: store.put(key, rows.data), objects, 4),
        "`write` and `fsync`": each(buffered, objects, 4),
    }
    compare(f"{TOTAL} to a folder", rivals, 3, after=lambda: store.delete(objects))


def from_minio(settings, objects, how):
    def by_boto3(key, rows):
        body = client.get_object(Bucket=minio.BUCKET, Key=key)["Body"]
        place(body.iter_chunks(1 << 20), rows)

    def by_obstore(key, rows):
        place(other.get(key).stream(256 << 10), rows)

    store, client = open_store(f"s3://{minio.BUCKET}"), minio.client(settings)
    options = {"allow_http": True}
    if bundle := settings.get("AWS_CA_BUNDLE"):
        options = {"root_certificate": Path(bundle).read_text()}
    other = S3Store(
        minio.BUCKET,
        endpoint=settings["AWS_ENDPOINT_URL"],
        access_key_id=settings["AWS_ACCESS_KEY_ID"],
        secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        client_options=options,
    )
    each(lambda key, rows: store.put(key, rows.data), objects, 4)()
    readers = {
        "DeltaDeck": lambda key, rows: store.read(key, 0, [rows.data]),
        "obstore, copied into place": by_obstore,
        "boto3, copied into place": by_boto3,
    }
    rivals = {name: each(read, objects, store.readers) for name, read in readers.items()}
    compare(f"{TOTAL} from MinIO, by {how}", rivals, 5)


def place(pieces, rows):
    for piece in pieces:
        rows[: len(piece)], rows = np.frombuffer(piece, np.uint8), rows[len(piece) :]
