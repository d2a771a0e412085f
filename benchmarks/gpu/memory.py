"""Training and checkpoints on a GPU that is 95% full before the Checkpointer is made.

Storing a whole GPU would take too long, so a tensor outside the state fills most of it.
"""

import torch

import deltadeck

FULL = 0.95


def run(device, folder, rows=1 << 22, steps=30):
    table = torch.nn.EmbeddingBag(rows, 128, mode="sum", sparse=True, device=device)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)

    def train_step():
        optimizer.zero_grad()
        table(torch.randint(rows, (rows // 2000 + 1, 8), device=device)).square().mean().backward()
        optimizer.step()

    train_step()
    free, total = torch.cuda.mem_get_info(device)
    ballast = torch.empty(free - int((1 - FULL) * total), dtype=torch.uint8, device=device)
    before, state = torch.cuda.memory_allocated(device), {"table": table, "optimizer": optimizer}
    with deltadeck.Checkpointer(state, folder / "store", every=3) as ckpt:
        reserved = torch.cuda.memory_allocated(device) - before
        ckpt.restore()
        ckpt.save()
        for _ in range(steps):
            train_step()
            ckpt.step()
        grown = torch.cuda.memory_allocated(device) - before - reserved
    print(
        f"{ckpt.stats.checkpoints} checkpoints with {FULL:.0%} of {total / 2**30:.1f} GiB in use:"
        f" {reserved / 2**20:.0f} MiB reserved at the start, {grown / 2**20:.0f} MiB taken later"
    )
    assert ckpt.stats.checkpoints > 1 and grown < 2**21
    del ballast
    stored = deltadeck.load(folder / "store")["table"]["weight"]
    assert torch.equal(stored.cpu(), table.weight.detach().cpu())
