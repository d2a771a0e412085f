"""Writing and reading stores in this process, for tests that need many small ones."""

import deltadeck


def save(state, uri, steps=1, train=lambda: None, restore=None, **options):
    """Resume, take some steps and close. Returns the step that it resumed at."""
    with deltadeck.Checkpointer(state, uri, **options) as ckpt:
        start = ckpt.restore(**restore or {})
        for _ in range(steps):
            train()
            ckpt.step()
    return start


def read(state, uri, *arguments, init_from=None, **options):
    with deltadeck.Checkpointer(state, uri, read_only=True, init_from=init_from) as ckpt:
        return ckpt.restore(*arguments, **options)
