"""The stages of `make gpu`, at toy sizes: on the simulated GPU, or on the CPU for TorchRec's."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import dlrm, memory, serving, stall

GPU = torch.device("cuda", 0)


def test_without_a_gpu_it_says_so_and_fails():
    command, hidden = [sys.executable, "-m", "benchmarks.gpu"], {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr


def test_a_model_that_fills_its_gpu_trains_and_checkpoints(gpu, tmp_path, capsys):
    gpu.memory = 256 << 20
    memory.run(GPU, tmp_path, rows=100, steps=3)
    assert "2 checkpoints with 95%" in capsys.readouterr().out


@pytest.mark.soak
def test_the_stall_is_timed_beside_dcps(gpu, tmp_path, capsys):
    stall.run(GPU, tmp_path, size=256 << 10, goals={26: 40, 40: 15}, repeats=1)
    assert capsys.readouterr().out.count("times shorter") == 2


@pytest.mark.soak
def test_replies_on_several_streams_are_each_of_one_checkpoint(gpu, tmp_path, capsys):
    serving.run(GPU, tmp_path, rows=1000, ids=26, calls=4, checkpoints=2)
    assert "each wholly of its checkpoint" in capsys.readouterr().out


@pytest.mark.soak
def test_the_dlrm_example_is_killed_and_resumed(tmp_path, capsys):
    dlrm.run(torch.device("cpu"), tmp_path, every=5)
    assert "killed with step" in capsys.readouterr().out
