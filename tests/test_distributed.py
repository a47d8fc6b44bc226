"""`--distributed` under real launchers."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import ckpttools
from tests.support import ROOT, SAMPLES, ckpt, fingerprint, flip_bit, offset_of, torchrun

SAMPLE = SAMPLES / "trainer-zero3"
SHARDS = ("--max-shard-size", "4kB")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_nodes(module, *arguments, folders=(ROOT, ROOT)):
    """Two torchrun agents, so that neither can stop the other's rank. Returns each one's exit status and errors."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launcher.append(f"--master-port={free_port()}")
    commands = [[*launcher, f"--node-rank={node}", "-m", module, *map(str, arguments)] for node in range(2)]
    nodes = [
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd)
        for command, cwd in zip(commands, folders, strict=True)
    ]
    return [(node.communicate(timeout=300)[1], node.returncode)[::-1] for node in nodes]


@pytest.mark.parametrize(
    "job",
    [
        ("zero-to-fp32", SAMPLE, "--dtype", "bf16", "--file-format", "torch"),
        ("merge-lora", "--base", SAMPLE, "--adapter", SAMPLES / "peft-zero3", "--output"),
    ],
    ids=lambda job: job[0],
)
def test_three_ranks_write_the_same_bytes_as_one(tmp_path, job):
    assert ckpt(*job, tmp_path / "alone", *SHARDS).returncode == 0

    run = torchrun(3, "ckpttools", *job, tmp_path / "shared", *SHARDS, "--distributed", "--json")

    assert json.loads(run.stdout)["output"] == str(tmp_path / "shared")
    assert fingerprint(tmp_path / "shared") == fingerprint(tmp_path / "alone")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]


def test_a_crc_is_checked_although_no_rank_reads_the_whole_record(sample, tmp_path):
    folder = sample("trainer-zero3")
    path = next(folder.glob("*/*rank_1_*optim_states.pt"))
    flip_bit(path, offset_of(path, torch.load(path, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0]))

    nodes = on_two_nodes("ckpttools", "convert", folder, tmp_path / "out", *SHARDS, "--distributed")

    assert all(status != 0 and f"{path} is damaged" in errors for status, errors in nodes)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_rank_that_dies_leaves_no_output_and_a_clear_error(tmp_path):
    nodes = on_two_nodes(
        "tests.training.dying_rank", "zero-to-fp32", SAMPLE, tmp_path / "out", *SHARDS, "--distributed"
    )

    assert all(status != 0 for status, _ in nodes)
    assert "Error: Rank 0 lost contact with another rank" in nodes[0][1]
    assert list(tmp_path.iterdir()) == []


def test_a_call_from_one_rank_of_a_training_waits_for_nobody(tmp_path):
    rank = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    run = ckpt("zero-to-fp32", SAMPLE, tmp_path, "--json", env=os.environ | rank)

    assert json.loads(run.stdout)["tensor_count"] == 20


def test_without_a_launcher_the_flag_is_wrong_usage(tmp_path):
    with pytest.raises(ckpttools.UsageError, match="torchrun"):
        ckpttools.zero_to_fp32(SAMPLE, tmp_path, distributed=True)


def test_ranks_that_find_different_checkpoints_do_not_mix_them(trained, tmp_path):
    folders = [trained / "z3-bf16" / name for name in ("earlier", "checkpoint")]

    nodes = on_two_nodes("ckpttools", "zero-to-fp32", ".", tmp_path / "out", "--distributed", folders=folders)

    assert all("found different inputs" in errors for _, errors in nodes)
    assert list(tmp_path.iterdir()) == []
