"""Compile kernels.cu with NVRTC and launch it on PyTorch's current stream. No toolkit is needed."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

THREADS = 128  # per block
Argument = Tensor | int | float | None


def source(constants: dict[str, Any]) -> str:
    defines = "".join(f"#define {name} {value}\n" for name, value in {"THREADS": THREADS, **constants}.items())
    return defines + Path(__file__).with_name("kernels.cu").read_text()


def compile_cubin(constants: dict[str, Any], capability: tuple[int, int]) -> bytes:
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source(constants).encode(), b"kernels.cu", 0, [], []))
    try:
        options = [b"--std=c++17", b"--gpu-architecture=sm_%d%d" % capability]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode().strip("\0\n "))
        cubin = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(device: torch.device, **constants: Any) -> Callable[..., None]:
    """One variant of the kernel, as a function of the number of threads and the kernel's arguments."""
    from cuda.bindings import driver

    cubin = compile_cubin(constants, torch.cuda.get_device_capability(device))
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes PyTorch's context current on this thread
        context = _checked(driver.cuCtxGetCurrent())
        kernel = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), b"kernel"))

    def launch(threads: int, *arguments: Argument) -> None:
        values = c_values(arguments)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid, block = (-(-threads // THREADS), 1, 1), (THREADS, 1, 1)
        stream = torch.cuda.current_stream(device).cuda_stream
        _checked(driver.cuCtxPushCurrent(context))  # autograd's threads may have no context yet
        status = driver.cuLaunchKernel(kernel, *grid, *block, 0, stream, ctypes.addressof(pointers), 0)
        driver.cuCtxPopCurrent()
        _checked(status)

    return launch


def c_values(arguments: tuple[Argument, ...]) -> list[Any]:
    def c_value(argument: Argument) -> Any:
        if argument is None or isinstance(argument, Tensor):
            return ctypes.c_void_p(None if argument is None else argument.data_ptr())
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)

    return [c_value(argument) for argument in arguments]


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None
