"""The engine for tensors on a GPU. `docs/gpu.md` describes it."""
