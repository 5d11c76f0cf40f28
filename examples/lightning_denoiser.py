"""Callbacks on your own LightningModule and Trainer: a 1-D denoiser, with no Hydra, W&B or Paring task."""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import paring


def build() -> nn.Module:
    first = nn.Conv1d(1, 16, 5, padding=2), nn.BatchNorm1d(16), nn.ReLU()
    return nn.Sequential(*first, nn.Conv1d(16, 16, 5, padding=2), nn.ReLU(), nn.Conv1d(16, 1, 5, padding=2))


class Denoiser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = build()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        noisy, clean = batch
        return nn.functional.mse_loss(self.net(noisy), clean)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    clean = torch.sin(torch.linspace(0, 12, 64) + 6 * torch.rand(512, 1, 1))
    noisy = clean + 0.3 * torch.randn_like(clean)

    callbacks = [paring.GradualPruning(0.6), paring.QAT(), paring.BNFolding(), paring.EMA(0.9)]
    trainer = lightning.Trainer(max_epochs=6, callbacks=callbacks, logger=False, devices=1)
    trainer.fit(Denoiser(), DataLoader(TensorDataset(noisy, clean), 32, shuffle=True))
    trainer.save_checkpoint("denoiser.ckpt")

    model = paring.load("denoiser.ckpt", build())
    print("mean squared error:", nn.functional.mse_loss(model(noisy), clean).item())
