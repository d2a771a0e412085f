"""Calls a Checkpointer at the points of Lightning's fit loop from which a fit can resume.

Lightning has no hook between two batches: `on_train_batch_end` comes before validation and the end
of the epoch, which a resumed fit would then skip, and `on_train_batch_start` after the loader has
moved on. So this wraps methods of the loop.
"""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from deltadeck.errors import ConfigError
from deltadeck.train.checkpointer import Checkpointer
from deltadeck.train.integrations.lightning.loaders import require_resumable
from deltadeck.train.integrations.lightning.trainer_state import TrainerState
from deltadeck.train.termination import termination


class FitLoopHooks:
    def __init__(
        self,
        trainer: Trainer,
        state: TrainerState,
        checkpointer: Checkpointer,
        monitor: str | None,
        cleanup: ExitStack,
    ) -> None:
        """Call after the restore. `cleanup` takes the hooks out again."""
        self._trainer, self._state, self._checkpointer = trainer, state, checkpointer
        self._monitor, self._cleanup = monitor, cleanup
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._counted = 0
        self._evaluated = False
        """True from a validation until the next point between batches."""
        self._saved_before_validation = False
        self._loop: Any = trainer.fit_loop
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        self._max_steps = epoch_loop.max_steps
        due = state.validation_due and state.restored
        if due and 0 <= self._max_steps <= due["checkpoint"]["global_step"]:
            epoch_loop.max_steps = -1  # Or the fit would end without its last validation.
        self._before(loop, "on_advance_start", self._before_epoch)
        self._wrap(epoch_loop, "on_run_start", self._start_batches)
        self._before(epoch_loop, "advance", self._before_batch)
        self._wrap(epoch_loop.val_loop, "run", self._validate)
        self._wrap(loop, "on_advance_end", self._end_epoch)
        self._before(loop, "on_run_end", self._finish)

    def _wrap(self, loop: Any, method: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original method, and then its arguments."""
        original = getattr(loop, method)
        setattr(loop, method, lambda *arguments: wrapper(original, *arguments))
        self._cleanup.callback(delattr, loop, method)

    def _before(self, loop: Any, method: str, action: Callable[[], None]) -> None:
        def both(original: Callable[..., Any], *arguments: Any) -> Any:
            action()
            return original(*arguments)

        self._wrap(loop, method, both)

    def _before_epoch(self) -> None:
        if self._state.restored is None:
            return
        for loader in self._loop._combined_loader.flattened:
            require_resumable(loader)
        # Lightning's handler would exit before a save, and with the ranks at different steps.
        if getattr(self._on_sigterm, "__self__", None) is termination:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._counted = self._trainer.global_step
        if not self._state.within_epoch:
            self._state.resume()

    def _start_batches(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        """A checkpoint from just before a validation goes on with that validation."""
        on_run_start(fetcher)
        if self._state.restored and self._state.validation_due:
            epoch_loop = self._loop.epoch_loop
            epoch_loop.max_steps = self._max_steps
            self._state.resume()
            epoch_loop._should_check_val_fx = lambda _: True  # It may go by the clock.
            try:
                epoch_loop.on_advance_end(fetcher)
            finally:
                del epoch_loop._should_check_val_fx

    def _before_batch(self) -> None:
        self._state.resume()
        self._between_batches()

    def _validate(self, run: Callable[[], Any]) -> Any:
        if self._trainer.sanity_checking:
            return run()
        self._state.validation_due = True
        self._count()
        with self._checkpointer.evaluating():
            result = run()
        self._state.validation_due = False
        self._evaluated = self._saved_before_validation = True
        return result

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        """A fit that stops within an epoch is saved there, so that a longer one goes on with it."""
        trainer = self._trainer
        stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stops and not self._loop.epoch_loop._num_ready_batches_reached():
            self._finish()
            on_advance_end()
        else:
            on_advance_end()
            self._evaluated |= not trainer.enable_validation

    def _finish(self) -> None:
        self._between_batches()
        if self._saved_before_validation:
            self._saved_before_validation = False
            self._checkpointer.save(keep=False)
        self._checkpointer.close()

    def _between_batches(self) -> None:
        self._count()
        evaluated, self._evaluated = self._evaluated, False
        if evaluated and self._monitor:
            logged = self._trainer.callback_metrics
            if self._monitor not in logged:
                raise ConfigError(
                    f"monitor is {self._monitor!r}, but the module has logged only {sorted(logged)}"
                )
            self._checkpointer.save(metrics={self._monitor: logged[self._monitor]})
            self._saved_before_validation = False

    def _count(self) -> None:
        if self._trainer.global_step != self._counted:
            self._counted, self._saved_before_validation = self._trainer.global_step, False
            self._checkpointer.step()
