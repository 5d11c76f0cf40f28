"""A user's own LightningModule and Trainer."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from networks import Residual, settled
from torch.utils.data import DataLoader, TensorDataset

import paring
from paring.layers.accounts import masked_share

GENERATOR = torch.Generator().manual_seed(0)
LOADER = DataLoader(TensorDataset(torch.randn(32, 3, 8, 8, generator=GENERATOR), torch.arange(32) % 3), 8)


class Module(LightningModule):
    def __init__(self, distillation=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.distillation = settled(Residual()).train(), distillation

    def training_step(self, batch):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return loss if self.distillation is None else self.distillation.loss(loss, logits, batch[0])

    def validation_step(self, batch):
        self.net(batch[0])
        self.log("score", -masked_share(self.net) + 0.001 * self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def fit(*callbacks, module=None, resume=None, watch=None, **options):
    """The module, the trainer, and what `watch` saw after each batch."""
    module, seen = module or Module(), []
    watcher = LambdaCallback(on_train_batch_end=lambda *_: watch and seen.append(watch(module.net)))
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saving = any(isinstance(callback, paring.CompressedCheckpoint) for callback in callbacks)
    trainer = Trainer(
        **{"max_epochs": 3, **options}, **quiet, enable_checkpointing=saving, callbacks=[*callbacks, watcher]
    )
    trainer.fit(module, LOADER, LOADER, ckpt_path=resume)
    return module, trainer, seen
