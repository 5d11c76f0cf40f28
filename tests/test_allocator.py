import platform
import subprocess
import sys

import pytest

# Prints how many MB the process still holds after it has freed a block that its heap had no room for.
SCRIPT = """
import torch
from paring.system import allocator
from paring.graph import spool

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20

def kept(megabytes):
    before = resident()
    torch.ones(megabytes << 20, dtype=torch.uint8)
    return resident() - before

allocator.MAX_FREE_BYTES, spool.MEMORY_BYTES = 30 << 20, 0
allocator.keep_freed_memory()
print(kept(50))
spool.Spool([torch.ones(4)])
print(kept(150))
allocator.keep_freed_memory()
print(kept(150))
"""
LIBRARY, VERSION = platform.libc_ver()


@pytest.mark.skipif(LIBRARY != "glibc" or tuple(map(int, VERSION.split("."))) < (2, 33), reason="needs glibc 2.33")
@pytest.mark.long
def test_freed_memory_is_kept_for_training_and_not_for_samples_that_spill_to_disk():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    at_first, spilled, in_training = map(int, output.split())
    assert at_first > 40
    assert spilled < 10
    assert in_training > 80
