"""The device that a run computes on."""

import torch

from paring.config.schema import TrainerConfig
from paring.errors import ParingError


def main_device(settings: TrainerConfig) -> torch.device:
    """Return the device of rank 0. `auto` takes a CUDA GPU if there is one."""
    accelerator, devices = settings.accelerator, settings.devices
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        if isinstance(devices, list):
            raise ParingError(f"trainer.devices={devices} lists GPUs, but the run is on the CPU; give a number")
        return torch.device("cpu")
    if accelerator == "mps":
        if not torch.backends.mps.is_available():
            raise ParingError("trainer.accelerator=mps, but there is no such device. Valid here: auto, cpu")
        return torch.device("mps")
    indices = devices if isinstance(devices, list) else range(devices)  # `devices` lists the GPUs, or counts them
    gpu_count = torch.cuda.device_count()
    if max(indices) >= gpu_count:
        raise ParingError(
            f"trainer.accelerator={accelerator} with trainer.devices={devices}, but there are {gpu_count} GPUs"
        )
    return torch.device("cuda", indices[0])


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
