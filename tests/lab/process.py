"""Looking at a process from outside."""

import ctypes
import gc
from pathlib import Path


def release_free_memory():
    """Otherwise what earlier tests freed would be used again, and hide this process's growth."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_mb(pid="self", field="VmRSS"):
    """MB is a million bytes. The field `VmHWM` gives the peak."""
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6
