"""Whether a trainer may attach at all, and why the last one could not."""

from deltadeck.errors import ConfigError, DeltaDeckError, StagingError
from deltadeck.staging import protocol
from deltadeck.staging.protocol import Attach
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.probe import probe

_MESSAGE_CHARACTERS = 1000


class Admission:
    def __init__(self, store: Store, in_pod: bool, peer: str | None) -> None:
        """`peer` names another pod, with which this pod's trainers must be in one group."""
        self._store, self._in_pod, self._peer = store, in_pod, peer
        self.refusal: str | None = None
        """Why the last trainer could not attach, if trying again cannot help."""
        self.probe_error: str | None = None

    def check(self, request: Attach) -> None:
        if error := self._objection(request):
            self.refusal = str(error)[:_MESSAGE_CHARACTERS]
            raise error
        self.refusal = None
        # An injected sidecar may reach the store otherwise than its trainer does.
        if self._in_pod and request.lane == 0 and request.generation is None:
            try:
                probe(self._store)
            except DeltaDeckError as failure:
                self.probe_error = str(failure)[:_MESSAGE_CHARACTERS]
                raise
            self.probe_error = None

    def _objection(self, request: Attach) -> DeltaDeckError | None:
        if request.version != protocol.VERSION:
            return StagingError(
                f"the trainer speaks protocol {request.version} and the sidecar"
                f" {protocol.VERSION}; install the same deltadeck release in both"
            )
        if request.uri != self._store.uri:
            return StagingError(f"the sidecar writes to {self._store.uri}, not to {request.uri}")
        if self._peer and request.ranks == request.lanes:
            return ConfigError(
                f"this pod's trainer is not in one process group with {self._peer}, and separate"
                " runs cannot share a store; call torch.distributed.init_process_group() first, or"
                " give each run a DeltaCheckpoint of its own"
            )
        return None
