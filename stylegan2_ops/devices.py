"""Choosing a device, and the precision and batch that suit it."""

import ctypes
import os
import platform
import re
import warnings

import torch

from .files import UserError, reason


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name}")
    try:
        with warnings.catch_warnings(action="ignore"):
            probe = torch.ones(1, device=name)  # launches a kernel, which torch may lack for an old GPU
            probe.item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} is not available to this torch ({reason(error)}); try --device cpu") from error
    return probe.device


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    on_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    on_cpu = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if on_gpu or on_cpu else torch.float32


def batch_size(size: int, device: torch.device) -> int:
    """How many images of this size keep the device busy."""
    return max((2**20 if device.type == "cuda" else 2**16) // size**2, 1)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and faulting them in again is slow. This affects the whole process."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum
