"""Export and import, against the formats' own writers, which start with the tensors in memory."""

import os
import shutil
import subprocess
import sys
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.stores.timing import MACHINE, compare
from deltadeck.convert import dcp_writer, safetensors, torch_writer
from deltadeck.convert.exporting import export
from deltadeck.convert.importing import import_checkpoint
from deltadeck.store.backends.uri import open_store

MODELS = {
    "One table of 512 MiB": lambda: {"table": torch.rand(1 << 20, 128)},
    "2,000 tables of 25 KiB": lambda: {f"t{n}": torch.rand(200, 32) for n in range(2000)},
}
LARGE_ROWS = 4 << 20
INTRODUCTION = f"""## Speed and memory

`python -m benchmarks.stores convert` measures these with a folder as the store. It ran on
{MACHINE} with torch {torch.__version__}. Times are medians of three, without Python's start.
An export reads and proves its rows; the formats' own writers start with them in memory."""
PEAK = """
import sys, typer
from deltadeck.cli.main import app
typer.main.get_command(app).main(sys.argv[1:], standalone_mode=False)
print(next(int(row.split()[1]) for row in open("/proc/self/status") if "VmHWM" in row) >> 10)
"""


def main(folder):
    print(INTRODUCTION)
    warnings.simplefilter("ignore")
    for number, (title, make) in enumerate(MODELS.items()):
        (place := folder / str(number)).mkdir()
        measure(title, make(), place)
    peaks(folder)


def peaks(folder):
    torch.save({"table": torch.ones(LARGE_ROWS, 128)}, folder / "in.pt")
    print(f"\n| One table of {LARGE_ROWS >> 11:,} MiB | Peak resident memory, with Python |")
    print("|---|---|")
    for line in (
        *("import in.pt run", "export run out.pt", "export run out.safetensors"),
        *("export run dcp --format dcp", "import out.safetensors run2", "import dcp run3"),
    ):
        output = subprocess.check_output([sys.executable, "-c", PEAK, *line.split()], cwd=folder)
        print(f"| `deltadeck {line}` | {int(output.split()[-1])} MiB |")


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
