import subprocess
import sys

import pytest
import torch
from ranks import fit_on_rank
from running import (
    REPOSITORY,
    TARGET,
    assert_same_run,
    checkpoint_of,
    free_port,
    read_json,
    signal_at,
    train,
    until_export,
    wandb_runs,
)

from paring.cli.main import main

JOB = [
    "prune=srste",
    "quant=qat",
    "ema=ema",
    "trainer.devices=2",
    "trainer.accelerator=cpu",
    "trainer.max_epochs=3",
]


@pytest.mark.long
def test_two_ranks_make_one_run_that_counts_each_image_once_and_resumes(tmp_path, tiny):
    summary = train(tmp_path / "whole", *tiny, *JOB, "logger=wandb")
    assert summary["steps"] == 9 and summary["exported"]["agreement"] == 1 and len(wandb_runs(tmp_path / "whole")) == 1
    assert [row["val/images"] for row in read_json(tmp_path / "whole" / "history.json") if "epoch" in row] == [33] * 3
    with signal_at(4):
        assert main(["train", *tiny, *JOB, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'parts'}", TARGET]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.long
def test_masks_ranges_and_the_average_are_identical_on_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(fit_on_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first[1] and any(name.endswith("accum") for name in first[0]) and not first[0]["model.fc.mask"].all()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def on_two_nodes(tmp_path, *words):
    """Each node has a working folder of its own. Returns the launchers' exit statuses and output."""
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = []
    for rank in range(2):
        (home := tmp_path / f"node{rank}").mkdir(exist_ok=True)
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *meeting,
            f"--node-rank={rank}",
            "--local-addr=127.0.0.1",
        ]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": home}
        nodes.append(subprocess.Popen([*launcher, REPOSITORY / "train.py", *words], **options))
    try:
        output = "".join(node.communicate(timeout=300)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    return [node.returncode for node in nodes], output


@pytest.mark.long
def test_two_torchrun_nodes_make_one_run_that_resumes_exactly_after_a_kill(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    witness = ["+callbacks.witness._target_=ideas.Witness", f"+callbacks.witness.folder={tmp_path}"]
    words = [*tiny, *(word for word in JOB if "devices" not in word), *witness, "checkpoint.every_steps=1"]
    (tmp_path / "kill").write_text("5")
    statuses, output = on_two_nodes(tmp_path, *words, "logger=wandb", "hydra.run.dir=run")
    run = tmp_path / "node0" / "run"
    assert all(statuses) and checkpoint_of(run)["global_step"] == 4 and "another rank stopped" in output, output
    assert main(["train", f"resume={run}", TARGET, witness[0]]) == 1 and "needs torchrun" in capsys.readouterr().err
    statuses, output = on_two_nodes(tmp_path, "resume=run", TARGET, witness[0])
    assert statuses == [0, 0] and not list((tmp_path / "node1").iterdir()), output
    assert len({part["run"][0]["run_id"] for part in wandb_runs(run)}) == 1 and (run / "model.onnx").exists()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    until_export(*words, "trainer.devices=2", f"hydra.run.dir={tmp_path / 'whole'}")
    assert_same_run(tmp_path / "whole", run)
