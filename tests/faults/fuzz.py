"""Crafted records: changed in one place, with a right checksum, so that the parsers see them."""

import logging
import random
import resource
from collections import Counter
from contextlib import suppress

import msgspec
import psutil
import torch

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from deltadeck.store.format import records
from tests.faults.crashes import EAGER
from tests.faults.damage import restored, verify
from tests.faults.workload import checksum, listed_steps

ENDLESS_LIST = b"\xdd\xff\xff\xff\xff"
"""Five bytes of MessagePack that announce four billion items."""
_ODD = [
    *(0, 1, -1, 7, 1 << 31, 1 << 40, 1 << 62, (1 << 64) - 1, -(1 << 63), 1e300, float("nan")),
    *(None, True, "", "../outside", "/outside", "x" * 300, b"", b"\xff", [], {}, [[]], [0, 0]),
    ["made", "range", [0, 1 << 40, 1]],
    ["table", "table", False, False],
    ["table", "absent", False, False],
    msgspec.Raw(ENDLESS_LIST),
    msgspec.Raw(b"\x91" * 5000 + b"\0"),
]


def _places(node):
    if isinstance(node, list | dict):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def _is_tree(holder, key):
    """True for the bytes of an encoded state tree, which is MessagePack again."""
    return key == "data" and isinstance(holder[key], bytes)


def mutate(body, rng):
    """MessagePack with one value replaced, nudged, dropped or doubled, or with one byte changed."""
    if rng.random() < 0.1:
        at = rng.randrange(len(body))
        return body[:at] + rng.randbytes(rng.randrange(2)) + body[at + 1 :]
    root = msgspec.msgpack.decode(body)
    places = list(_places(root))
    trees = [place for place in places if _is_tree(*place)]
    holder, key = rng.choice(trees if trees and rng.random() < 0.3 else places)
    value, move = holder[key], rng.random()
    if _is_tree(holder, key):
        holder[key] = mutate(value, rng)
    elif move < 0.1:
        del holder[key]
    elif move < 0.2 and isinstance(holder, list):
        holder.insert(key, value)
    elif move < 0.6 and type(value) is int:
        holder[key] = rng.choice([value - 1, value // 2, value % (1 << 62) + 1, 1 << 40])
    elif move < 0.7:
        other, at = rng.choice(places)
        holder[key] = msgspec.Raw(msgspec.msgpack.encode(other[at]))
    else:
        holder[key] = rng.choice(_ODD)
    return msgspec.msgpack.encode(root)


def forge(store, key, body):
    store.put(key, records.encode(key, msgspec.Raw(body)))


def limit_memory():
    """From now on this process fails at once if it asks for another gibibyte."""
    limit = psutil.Process().memory_info().data + (1 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _contents(value):
    """The bytes of each tensor in a loaded state."""
    if isinstance(value, torch.Tensor):
        return {value.contiguous().flatten().view(torch.uint8).numpy().tobytes()} - {b""}
    items = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, dict | list | tuple)
    return set().union(*map(_contents, items)) if nested else set()


def read_every_way(uri, truths):
    """Each reader gives one of our own errors, or a true result. Returns how many gave an error.

    A crafted record can rename, reshape or drop tensors. But those that come back must all be of
    one of the `truths`, and a restore in place must give one of these whole.
    """

    def load():
        found = _contents(deltadeck.load(uri))
        assert any(found <= _contents(truth) for truth in truths), "load() made up a state"

    def restore():
        found = checksum(restored(uri))
        assert any(found == checksum(truth) for truth in truths), "restore() made up a state"

    def verified():
        if error := verify(uri):
            raise error

    def merge():
        run.merge(open_store(uri), EAGER)

    readers = (lambda: listed_steps(uri), load, restore, verified, merge, load, restore)
    results = 0
    for reader in readers:
        with suppress(deltadeck.DeltaDeckError):
            reader()
            results += 1
    return len(readers) - results


def fuzz_records(_, sample, unfinished, root, seed, count):
    """For a process of its own."""
    limit_memory()
    logging.disable()
    rng, outcomes = random.Random(seed), Counter()
    truths = list(sample.history.states(listed_steps(str(sample.folder))[-1]))
    for number in range(count):
        source = unfinished if number % 4 == 0 else sample
        store = source.copy_to(f"{root}/{number}")
        names = [key for key, data in source.objects.items() if data.startswith(b"DDC")]
        if source is not sample:
            names = [key for key in names if key not in sample.objects]
        key = rng.choice(names)
        forge(store, key, mutate(records.unpack(store.uri, key, source.objects[key])[1], rng))
        try:
            outcomes["refused" if read_every_way(store.uri, truths) else "read"] += 1
        except Exception as error:
            error.add_note(f"with a crafted {store.uri}/{key}")
            raise
    return outcomes
