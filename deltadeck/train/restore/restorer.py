"""Loads a checkpoint into live objects, in place, and proves that they now equal it."""

import copy
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from deltadeck.errors import DeltaDeckError, StateError
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import RNG
from deltadeck.train.capture.engines import wait_for_gpus
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore import advice, proof
from deltadeck.train.restore.adapting.moves import Moves
from deltadeck.train.restore.cache import Cache
from deltadeck.train.restore.matching import Match, peek
from deltadeck.train.restore.piece_reader import Read
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.tensor_reader import Filled, fill, scan_unproved
from deltadeck.train.restore.values import read_value
from deltadeck.train.state import tree
from deltadeck.train.state.adapters import Adapter
from deltadeck.train.state.parameter_names import PARAMETERS, Names
from deltadeck.train.state.training_state import State


class Restorer:
    """Restores from one checkpoint. Every rank makes the same calls, and gets the same errors."""

    def __init__(self, store: Store, source: Source, state: State, ranks: Ranks) -> None:
        self._store, self._source, self._state, self._ranks = store, source, state, ranks

    def match(self, adapters: Mapping[str, Adapter]) -> tuple[Match, Moves]:
        """Match stored tensors to live ones, on all ranks. Nothing is changed."""
        wait_for_gpus()
        source, matches = self._source, []
        moves = Moves(self._store, source, self._state, self._ranks, adapters)
        adapters = {name: own for name, own in adapters.items() if name not in moves.regrouped}

        def own() -> tuple[list[str], list[str]]:
            gpus = self._state.gpus() or [torch.device("cuda")] * torch.cuda.is_available()
            gpu, alone = next(iter(gpus), None), self._ranks.count == 1
            match = Match(source, adapters, gpu, alone, moves.omitted)
            matches.append(match)
            for name, names in self._state.parameter_names().items():
                if name in adapters:
                    self._check_order(name, names)
            return list(match.tensors), match.others

        def check(views: list[tuple[list[str], list[str]]]) -> None:
            taken = {name for names, _ in views for name in names}
            for name in sorted({name for _, others in views for name in others} - taken):
                way_out = advice.way_out(name)
                raise StateError(f"step {source.step} has {name}, which no rank has; {way_out}")

        self._ranks.decide(own, check)
        return matches[0], moves

    def stored_names(self, optimizer: str) -> Names | None:
        name = optimizer + PARAMETERS
        if not self._source.has(name):
            return None
        names: Names = read_value(self._store, self._source, self._source.tree(name))
        return names

    def run(
        self,
        adapters: Mapping[str, Adapter],
        scanner: DirtyScanner,
        optional: Collection[str] = (),
        cache: Cache | None = None,
    ) -> Filled:
        """Restore, and leave `scanner` with the fingerprints of what was restored.

        An `optional` member whose `load_state_dict` refuses its state is put back as it was.
        """
        ranks, (match, moves) = self._ranks, self.match(adapters)
        self._state.mark_used()
        self._state.torn.update(filter(nodes.is_users, adapters))
        own = (name for name in optional if type(adapters[name]) is Adapter)
        fallbacks = ranks.each(lambda: {name: copy.deepcopy(adapters[name].save()) for name in own})
        work = [read for reads in match.reads.values() for read in reads if not read.piece.tied_to]
        moved = moves.run(scanner)

        def read() -> Filled:
            with cache.open(self._store, self._source.point) if cache else nullcontext() as copies:
                return fill(self._store, work, scanner, ranks.rank == 0, copies)

        filled = ranks.each(read)

        def load() -> list[Read]:
            self._load(adapters, match, moves, fallbacks)
            wait_for_gpus()
            # Unless the user's code has run, what was proved as it was read is still as it was.
            trusted = match.transparent >= adapters.keys()
            reads = self._held(
                {n: adapters[n] for n in match.trees} if trusted else adapters, match
            )
            scan_unproved(scanner, [read.piece for read in reads], filled if trusted else None)
            self._finish(adapters)
            return reads

        reads = ranks.each(load)
        for name in proof.wrong_tables(self._store, ranks, reads, scanner):
            raise self._changed(name)
        scanner.mark_clean()
        scanner.release(keep_tensors=False)
        self._state.torn -= adapters.keys()
        return filled._replace(size=filled.size + moved)

    def _check_order(self, optimizer: str, names: Names) -> None:
        stored, known = self.stored_names(optimizer) or {}, set(names.values())
        for key, name in names.items():
            if stored.get(key, name) != name and stored[key] in known:
                raise StateError(
                    f'parameter {key} of "{optimizer}" is {name}, but at step {self._source.step}'
                    f" it is {stored[key]};"
                    f" {advice.way_out(optimizer, 'give the parameters in the same order')}"
                )

    def _load(
        self, adapters: Mapping[str, Adapter], match: Match, moves: Moves, fallbacks: dict[str, Any]
    ) -> None:
        """Hand each member its state."""
        for name, node in match.trees.items():
            value = tree.unflatten(node, lambda table: match.tensors[table.name])
            if name in moves.carried:
                value = moves.carried[name].merge_into(value)
            try:
                self._hand_over(name, adapters[name], value)
            except StateError as error:
                if name not in fallbacks:
                    raise
                log.info('"%s" is excluded: %s', name, error.__cause__ or error)
                adapters[name].load(fallbacks[name])
                for table, _ in nodes.tables_in(node, ()):
                    del match.reads[table.name]
        for name, value in moves.regrouped.items():
            self._hand_over(name, adapters[name], value)
        for carried in moves.carried.values():
            carried.set_steps()

    def _held(self, adapters: Mapping[str, Adapter], match: Match) -> list[Read]:
        """The restored pieces, as these members now say that they hold them."""
        live, held = peek(adapters), []
        for name, reads in match.reads.items():
            if name not in live.pieces:
                held += reads
                continue
            planned = {piece.box: shards for piece, shards in reads}
            for piece in live.pieces[name]:
                shards = planned.get(piece.box) or self._source.shards(name, [piece.box])
                forms = {(shard.dtype, shard.shape) for shard in shards[:1]}
                if forms != {(piece.dtype, piece.shape)} and (forms or piece.box.size):
                    raise self._changed(name)
                held.append(Read(piece, shards))
        # A piece is scanned under its own name if the one that it was tied to has moved.
        scanned = {(p.name, p.box): p.tensor.data_ptr() for p, _ in held if not p.tied_to}
        return [
            Read(piece._replace(tied_to=None), shards)
            if piece.tied_to and scanned.get((piece.tied_to, piece.box)) != piece.tensor.data_ptr()
            else Read(piece, shards)
            for piece, shards in held
        ]

    def _finish(self, adapters: Mapping[str, Adapter]) -> None:
        source = self._source
        # The generators come last, so that nothing draws from them. New ranks keep their own.
        if RNG in adapters and (node := source.tree_of(self._ranks.place[0], RNG)):
            self._hand_over(RNG, adapters[RNG], read_value(self._store, source, node))
        for name in filter(nodes.is_users, source.names() if self._ranks.rank == 0 else ()):
            if name not in adapters:
                log.info('"%s" of step %d is not restored', name, source.step)

    def _hand_over(self, name: str, adapter: Adapter, value: Any) -> None:
        try:
            adapter.load(value)
        except DeltaDeckError:
            raise
        except Exception as error:
            raise StateError(
                f'"{name}" does not match step {self._source.step}: {error}; {advice.way_out(name)}'
            ) from error

    def _changed(self, table: str) -> StateError:
        return StateError(
            f"{table} does not equal that of step {self._source.step} after load_state_dict(); if"
            " `deltadeck verify` finds the store whole, that method changes what it is given"
        )
