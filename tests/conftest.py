import ctypes
import gc
import os
import shutil
import sys
import tempfile

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
_SCRATCH = tempfile.TemporaryDirectory(prefix="paring-tests-")
for _name in ("PARING_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
    os.environ[_name] = os.path.join(_SCRATCH.name, _name.lower())

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_testnodedown(node, error):
    if error:
        print(f"\nworker {node.gateway.id} ended with status {node.gateway._io.popen.wait(10)}")


@pytest.fixture(autouse=True, scope="module")
def returned_memory():
    """Paring's commands keep what they free, and a worker runs hundreds of them."""
    yield
    gc.collect()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    from samples import write_class_folder

    root = tmp_path_factory.mktemp("images")
    write_class_folder(root, {"train": 40, "val": 11, "test": 30})
    return root


@pytest.fixture(scope="session")
def tiny(images, tmp_path_factory):
    """Overrides for a small residual network with a baseline that is trained already. An epoch is 7 steps."""
    from running import job_of

    from paring.run.baseline import dense_baseline

    overrides = [
        "model=custom",
        "model._target_=networks.Residual",
        "data=folder",
        f"data.root={images}",
        "data.batch_size=16",
        "calibration.samples=64",
        "export.latency_seconds=0",
        "logger=none",
        "optim=sgd",
    ]
    job = job_of(*overrides, "baseline.epochs=12", "baseline.lr=0.02")
    weights = tmp_path_factory.mktemp("weights") / "dense.safetensors"
    save_file(dense_baseline(job).state_dict(), weights)
    return [*overrides, f"weights={weights}"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium")) is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        flags = [
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
        ]
        yield playwright.chromium.launch(executable_path=path, args=flags)
