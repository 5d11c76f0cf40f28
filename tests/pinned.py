"""The network and the jobs behind tests/fixtures/bb41b63. The files there depend on them, so they never change."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn

COMMON = (
    "model=custom model._target_=pinned.Narrow data=folder data.batch_size=16 calibration.samples=64 logger=none "
    "export.latency_seconds=0 trainer.max_epochs=2 trainer.log_every_n_steps=1 threads=1"
)
JOBS = {
    "channel": "prune=channel prune.round_to=4 optim=sgd",
    "lsq": "prune=srste quant=lsq quant.weight_bits=4 optim=sgd",
    "ptq": "prune=obs quant=ptq quant.weight_bits=8 bn=reestimate optim=sgd",
    "exact": "prune=asp quant=qat quant.weight_bits=8 fold=exact",
    "halfway": "prune=gradual prune.mini_batch_pruning_frequency=2 quant=qat quant.weight_bits=8 ema=ema distill=kd",
    "sensitive": "prune=sensitive weights=null baseline.epochs=2",
}


def conv_bn(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Narrow(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.stem, self.first, self.second = conv_bn(3, 8), conv_bn(8, 12), conv_bn(12, 8)
        self.fc = nn.Linear(8, num_classes)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = F.relu(x + self.second(F.relu(self.first(x))))
        return self.fc(F.dropout(x.mean((2, 3)), 0.1, self.training))


class Tagged(nn.Linear):
    """A user's subclass."""


def digest(state):
    return hashlib.sha256(b"".join(state[name].contiguous().numpy().tobytes() for name in sorted(state))).hexdigest()


def arithmetic():
    """Equal on two machines whose processors and libraries sum in the same order."""
    torch.manual_seed(0)
    model = Narrow().to(memory_format=torch.channels_last)
    model(torch.randn(16, 3, 8, 8).contiguous(memory_format=torch.channels_last)).logsumexp(1).sum().backward()
    matrix = torch.randn(108, 1024)
    results = {name: parameter.grad for name, parameter in model.named_parameters()}
    return digest({**results, "eigenvectors": torch.linalg.eigh(matrix @ matrix.T)[1]})
