"""Process-wide performance settings. Only warplab's entry points apply them, not imports."""

import ctypes
import math
import os
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def configure_allocator() -> None:
    """Stop glibc from returning large freed blocks to the kernel, which causes page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def apply_cpu_quota(quota_file: Path = CPU_QUOTA_FILE) -> None:
    """Default OMP_NUM_THREADS to the cgroup's CPU quota. Call this before importing torch.

    torch counts the host's cores and ignores a container's quota.
    """
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        if quota == "max":
            return
        core_count = math.ceil(int(quota) / int(period))
        if core_count < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(core_count))
