"""Runs a command with huge pages.

XLA maps each step's scratch memory anew, and faults on small pages take a third of a CPU step. Keeping freed memory in
the heap does not help: glibc cannot reuse an aligned block, so the process grows severalfold.
"""

import importlib.util
import os
import platform
import sys

HUGE_PAGES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}"


def restart_with_huge_pages() -> None:
    """Replaces this process by the same command with `GLIBC_TUNABLES` set, since glibc reads it only at startup.

    Returns without restarting on a host with an accelerator plugin, in a process that is not a `hos_jax` command (such
    as a notebook kernel), without glibc, or if `GLIBC_TUNABLES` is already set.
    """
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    is_command = any(argument.startswith("hos_jax.") for argument in sys.orig_argv)
    uses_glibc = platform.libc_ver()[0] == "glibc"
    if is_command and uses_glibc and not has_accelerator and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "GLIBC_TUNABLES": HUGE_PAGES})
