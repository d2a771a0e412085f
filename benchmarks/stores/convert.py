"""Export and import, against the formats' own writers, which start with the tensors in memory."""

import os
import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.stores.timing import compare
from deltadeck.convert import dcp_writer, safetensors, torch_writer
from deltadeck.convert.exporting import export
from deltadeck.convert.importing import import_checkpoint
from deltadeck.store.backends.uri import open_store

MODELS = {
    "One table of 512 MiB": lambda: {"table": torch.rand(1 << 20, 128)},
    "2,000 tables of 25 KiB": lambda: {f"t{n}": torch.rand(200, 32) for n in range(2000)},
}


def main(folder):
    warnings.simplefilter("ignore")
    for number, (title, make) in enumerate(MODELS.items()):
        (place := folder / str(number)).mkdir()
        measure(title, make(), place)


def measure(title, tensors, folder):
    def exported(writer):
        return lambda: export(store, out, writer.write, None, 0, ())

    def synced(save):
        def work():
            save(tensors, out)
            with out.open() as file:
                os.fsync(file.fileno())

        return work

    source, out, store = folder / "source.pt", folder / "out", open_store(folder / "store")
    torch.save(tensors, source)
    import_checkpoint(source, store, 0, None)
    rivals = {
        "Import from `torch.save`": lambda: import_checkpoint(source, open_store(out), 0, None),
        "Export to safetensors": exported(safetensors),
        "`save_file` and `fsync`": synced(save_file),
        "Export to `torch.save`": exported(torch_writer),
        "`torch.save` and `fsync`": synced(torch.save),
        "Export to DCP": exported(dcp_writer),
        "`dcp.save`": lambda: dcp.save(tensors, checkpoint_id=out),
    }
    compare(title, rivals, 3, after=lambda: shutil.rmtree(out) if out.is_dir() else out.unlink())
