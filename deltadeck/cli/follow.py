"""`deltadeck follow`."""

import os
import subprocess
from typing import Annotated

import typer

from deltadeck.cli.arguments import Store
from deltadeck.cli.ls import to_json
from deltadeck.cli.options import Json
from deltadeck.errors import ConfigError, DeltaDeckError
from deltadeck.runs.run import DEFAULT_HOLD, DEFAULT_POLL, Run

STEP_VARIABLE = "DELTADECK_STEP"


def follow(
    uri: Store,
    name: Annotated[str, typer.Argument(help="The name under which its place is stored.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(help=f"After `--`: run for each checkpoint, with {STEP_VARIABLE} set."),
    ] = None,
    hold: Annotated[
        str, typer.Option(help="How long checkpoints are still held once it has stopped.")
    ] = DEFAULT_HOLD,
    poll: Annotated[str, typer.Option(help="How often to look for a new one.")] = DEFAULT_POLL,
    timeout: Annotated[
        str | None, typer.Option(help="End when there has been no new one for this long.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a command for each checkpoint in turn, or else print its step. None is missed.

    Example: `deltadeck follow s3://bucket/run evaluator -- python evaluate.py`
    """
    for checkpoint in Run(uri).follow(name, hold=hold, poll=poll, timeout=timeout):
        if as_json or not command:
            print(to_json(checkpoint) if as_json else checkpoint.step, flush=True)
        if command:
            _run(command, checkpoint.step)


def _run(command: list[str], step: int) -> None:
    try:
        code = subprocess.call(command, env=os.environ | {STEP_VARIABLE: str(step)})
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from error
    if code:
        raise DeltaDeckError(
            f"{command[0]} ended with code {code} at step {step}; follow again to repeat that step"
        )
