"""Orders one stream after all the others of its GPU, without blocking the host."""

import ctypes

import torch


class StreamBarrier:
    """torch can wait only for streams that it is handed, but the driver can for a whole context."""

    def __init__(self) -> None:
        self._driver, self._event = ctypes.CDLL("libcuda.so.1"), torch.cuda.Event()
        self._event.record()  # torch makes the CUDA event only now.

    def follow_all(self) -> None:
        """Have the current stream wait for what every stream of the current GPU has queued."""
        if self._record_context():
            torch.cuda.current_stream().wait_event(self._event)
        else:
            torch.cuda.synchronize()

    def _record_context(self) -> bool:
        """False if the driver is older than CUDA 12.5, or refuses. It returns 0 for success."""
        driver, context = self._driver, ctypes.c_void_p()
        return (
            hasattr(driver, "cuCtxRecordEvent")
            and driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
            and driver.cuCtxRecordEvent(context, ctypes.c_void_p(self._event.cuda_event)) == 0
        )
