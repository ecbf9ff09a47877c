"""Looking at a process from outside."""

from pathlib import Path


def resident_mb(pid="self", field="VmRSS"):
    """MB is a million bytes. The field `VmHWM` gives the peak."""
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6
