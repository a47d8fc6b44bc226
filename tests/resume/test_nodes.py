"""One ckpt on each node."""

import json
from pathlib import Path

import pytest

from ckpttools.resuming.nodes.place import Place, place_among_nodes
from tests.resume.quick_jobs import TRAIN, job, template  # noqa: F401

# ruff: noqa: F811


def node(job, rank):
    return job.submit("run", "--auto", "--json", "--grace", 1, "--", *TRAIN, "--nnodes", 2, "--node_rank", rank)


def ending(process):
    result = json.loads(process.communicate(timeout=120)[0])
    return process.returncode, result.get("outcome") or result["error"]["code"]


@pytest.mark.parametrize("restarted", [0, 1])
def test_nodes_roll_back_together_and_outlive_the_restart_of_one(job, restarted, monkeypatch):
    monkeypatch.setenv("CKPT_NODE_WAIT_SECONDS", "40")
    job.suffers(unstable=[25], wait=[45])
    nodes = [node(job, 0), node(job, 1)]
    job.wait_at(45)

    nodes[restarted].kill()
    nodes[restarted] = node(job, restarted)

    assert [ending(process) for process in nodes] == [(0, "finished")] * 2
    assert job.launches(0) == job.launches(1) == [("out", 1, 1), ("out-resume-1", 21, 0.5), ("out-resume-1", 41, 0.5)]
    assert list(Path().glob(".ckpt-nodes*")) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_node_that_never_comes_is_an_error(job, rank, monkeypatch):
    monkeypatch.setenv("CKPT_NODE_WAIT_SECONDS", "0.5")

    assert ending(node(job, rank)) == (1, "node_missing")
    assert not Path("trace").exists()


@pytest.mark.parametrize(
    ("variables", "command", "place"),
    [
        ("", "torchrun --nnodes 4 --node-rank=2 t.py", Place(4, 2)),
        ("", "torchrun --nnodes=4 --rdzv_backend c10d t.py", Place(4, None)),
        ("", "accelerate launch --num_machines 2 --machine_rank 1 t.py", Place(2, 1)),
        ("SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 SLURM_PROCID=1", "bash t.sh", Place(3, 1)),
        ("PET_NNODES=2 PET_NODE_RANK=1", "torchrun t.py", Place(2, 1)),
        ("WORLD_SIZE=2 RANK=1", "python t.py", Place(2, 1)),
        ("NNODES=2 NODE_RANK=0", "llamafactory-cli train x.yaml", Place(2, 0)),
        ("", "srun torchrun --nnodes 4 t.py", None),
        ("", "deepspeed --num_nodes 4 t.py", None),
        ("", "torchrun --nnodes 1 t.py", None),
        ("NNODES=2", "bash t.sh", None),
    ],
)
def test_place_is_read_from_the_launcher_or_the_scheduler(variables, command, place, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))

    assert place_among_nodes(command.split()) == place
