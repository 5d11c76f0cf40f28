"""What each process of the DDP test runs."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from networks import Residual

import paring
from paring.run.training.module import TrainingModule
from paring.run.training.optimization import Optimization
from paring.run.training.trainer import _OwnProcesses


def fit_on_rank(rank, folder):
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)  # other weights, and other data, on each rank
    batches = [(torch.randn(8, 3, 8, 8) * (1 + rank), torch.arange(8) % 3) for _ in range(4)]
    task, ema = TrainingModule(Residual(), Optimization(lr=0.1)), paring.EMA()
    keep = LambdaCallback(on_train_end=lambda *_: torch.save([task.state_dict(), ema.average], folder / f"{rank}.pt"))
    methods = [
        ema,
        paring.GradualPruning(0.5, mini_batch_pruning_frequency=1),
        paring.QAT(),
        paring.BNFolding(),
        keep,
    ]
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "limit_val_batches": 0,
        "use_distributed_sampler": False,
    }
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": DDPStrategy(), "plugins": _OwnProcesses(rank)}
    Trainer(max_epochs=2, callbacks=methods, **options, **ranks).fit(task, torch.utils.data.DataLoader(batches, None))
