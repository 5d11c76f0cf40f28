import torch
from ranks import fit_on_rank
from running import TARGET, assert_same_run, read_json, signal_at, train, wandb_runs

from paring.cli.main import main

JOB = [
    "prune=srste",
    "quant=qat",
    "ema=ema",
    "trainer.devices=2",
    "trainer.accelerator=cpu",
    "trainer.max_epochs=3",
]


def test_two_ranks_make_one_run_that_counts_each_image_once_and_resumes(tmp_path, tiny):
    summary = train(tmp_path / "whole", *tiny, *JOB, "logger=wandb")
    assert summary["steps"] == 9 and summary["exported"]["agreement"] == 1 and len(wandb_runs(tmp_path / "whole")) == 1
    assert [row["val/images"] for row in read_json(tmp_path / "whole" / "history.json") if "epoch" in row] == [33] * 3
    with signal_at(4):
        assert main(["train", *tiny, *JOB, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'parts'}", TARGET]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_masks_ranges_and_the_average_are_identical_on_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(fit_on_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first[1] and any(name.endswith("accum") for name in first[0]) and not first[0]["model.fc.mask"].all()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
