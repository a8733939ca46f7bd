"""Two real processes on gloo, under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import layerclock

JOB = """
import time, torch, torch.distributed as dist, layerclock
from torch import nn
from torch_loops import Charges, Noting

dist.init_process_group("gloo")
rank = dist.get_rank()


def train(model):
    charges, optimizer = Charges(), torch.optim.SGD(model.parameters(), 0.1)

    def note(_):  # rank 1 is late, at a moment that both ranks know
        if rank == 1:
            time.sleep(0.03)
            charges.note("late")
            time.sleep(0.03)

    for x in torch.utils.data.DataLoader(Noting(8, note), 2):
        model(x).square().mean().backward()
        optimizer.step()
    dist.all_gather_object(times := [None, None], charges.times)
    charges.times = times[1]
    return charges


def finish():
    time.sleep(0.3)  # PyTorch 2.3 hangs if gloo's thread still needs the GIL to free a tensor
    dist.destroy_process_group()


def net(middle):
    return nn.Sequential(nn.Linear(4, 4), middle(4), nn.Linear(4, 4))


def sharded():
    model, mesh = net(nn.Identity), dist.device_mesh.init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        dist.fsdp.fully_shard(part, mesh=mesh)
    return model
"""
CHECKS = """
import torch.distributed.fsdp
from torch.nn.parallel import DistributedDataParallel
makers = [lambda x=x: DistributedDataParallel(net(x)) for x in (nn.Identity, nn.BatchNorm1d)]
for make in makers + [sharded] * hasattr(dist.fsdp, "fully_shard"):
    model = layerclock.instrument(make(), save_to="p.json")
    charges, profile = train(model), layerclock.report(model)
    assert charges.phases(profile) == {"late": ["reduce", "data"][rank]}, charges.phases(profile)
    assert len(layerclock.merge(profile).replicas) == 2
    layerclock.remove(model)
finish()
"""


def torchrun(folder, script, *before):
    (folder / "job.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    helpers = str(Path(__file__).parents[2] / "helpers")
    environment = os.environ | {"PYTHONPATH": helpers, "GLOO_SOCKET_IFNAME": "lo"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run(
        [*line, f"--master-port={port}", *before, "job.py"], timeout=300, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_wait_for_another_rank_is_reduce_and_each_rank_saves_a_file(tmp_path):
    torchrun(tmp_path, JOB + CHECKS)
    assert sorted(each.name for each in tmp_path.glob("p.*")) == [
        "p.rank0of2.json",
        "p.rank1of2.json",
    ]
    assert [each.step.count for each in layerclock.load(tmp_path / "p.json").replicas] == [3, 3]


def test_run_prints_one_profile_of_all_ranks(tmp_path):
    script = JOB + "train(nn.parallel.DistributedDataParallel(net(nn.Identity)))\n" + "finish()"
    printed = torchrun(tmp_path, script, "-m", "layerclock", "run", "-o", "p.json")
    assert printed.count("Median step") == 1
    assert "the others" in " ".join(printed.split())
    assert len(layerclock.load(tmp_path / "p.json").replicas) == 2
