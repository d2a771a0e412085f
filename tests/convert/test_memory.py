"""A table that is larger than the memory that converts it."""

import subprocess
import sys

import torch

import deltadeck

ROUND_TRIP = """
import sys, typer
import deltadeck.convert.dcp_reader, deltadeck.convert.dcp_writer, deltadeck.convert.importing
from deltadeck.cli.main import app

def run(line):
    typer.main.get_command(app).main(line.split(), standalone_mode=False)
    return next(int(row.split()[1]) for row in open("/proc/self/status") if "VmHWM" in row)

before = run("import small warm")
for line in ("import large a", "export a dcp --format dcp", "import dcp b", "export b file"):
    run(line)
run("export b out.pt")
print((run("import file c") - before) << 10)
"""


def test_no_format_needs_a_whole_table_in_memory(tmp_path):
    table = torch.arange(96 << 20, dtype=torch.int32).view(-1, 24)
    torch.save({"table": table}, tmp_path / "large")
    torch.save({"table": table[:9].clone()}, tmp_path / "small")
    output = subprocess.check_output([sys.executable, "-c", ROUND_TRIP], cwd=tmp_path)
    assert int(output.split()[-1]) < 0.75 * table.nbytes
    assert torch.equal(deltadeck.load(tmp_path / "c")["model"]["table"], table)
