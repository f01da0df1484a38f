"""Time the ops, an iteration of each recipe, and `sample`. Prints Markdown tables."""

import math
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import pir
from stylegan2_ops import backend, checkpoints, kernels, plain
from stylegan2_ops.devices import batch_size, choose_device, keep_freed_memory
from stylegan2_ops.files import UserError
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.replay import Stepper

WORK: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": {"recipe": "paper"},
    "release": {"recipe": "paper", "f_steps": 2},  # what the authors' code does in an iteration
}
CYCLE = 16  # iterations after which every recipe's schedule repeats


@dataclass(kw_only=True)
class Options(pir.Options):
    """Time pir.py on one device."""

    source: str = setting("256", "checkpoints, or sizes such as 1024 and 256half for random weights; commas between")
    parts: str = setting("ops,fast,paper,release,sample", "what to time; `run` is a whole default run")
    precision: str = setting("auto", "one or more of auto, float32 and bfloat16")
    iterations: int = setting(CYCLE, "how many to time; fewer than 16 leave out R1", low=1)


class FlopCounter(TorchDispatchMode):
    """torch's FlopCounterMode without its module hooks, which fail inside R1."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if count := flop_registry.get(function.overloadpacket):
            self.total += count(*args, **kwargs or {}, out_val=result)
        return result


def networks(source: str) -> tuple[pir.Generator, pir.Discriminator]:
    if source.removesuffix("half").isdigit():
        size, base = int(source.removesuffix("half")), 16384 if source.endswith("half") else 32768
        channels = [min(base >> level, 512) for level in range(2, size.bit_length())]
        return pir.Generator([512] * 9, channels), pir.Discriminator(channels)
    G, D = pir.load_networks(source)
    return G, D or pir.Discriminator(G.channels)


def seconds(work: Callable[[], Any], device: torch.device, repeats: int = 1) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / repeats


def op_rows(device: torch.device) -> Iterator[list[str]]:
    """Bandwidth counts each input and output once, against a copy's on the same device."""

    def median(work: Callable[[], Any]) -> float:
        return statistics.median(seconds(work, device, 10 if device.type == "cuda" else 1) for _ in range(5))

    layouts = {"channels_last": torch.channels_last, "NCHW": torch.contiguous_format}
    for dtype, layout in product((torch.float32, torch.bfloat16), layouts):
        shape = 16 if device.type == "cuda" else 2, 128, 256, 256
        x, y = (torch.randn(shape, device=device).to(dtype, memory_format=layouts[layout]) for _ in range(2))
        small, bias = x[..., :128, :128].clone(), torch.randn(128, device=device)
        copy_rate = 2 * x.nbytes / median(partial(torch.empty_like(x).copy_, x))
        cases = {  # function, arguments, bytes moved in units of x
            "bias-activation": ("bias_act", (x, bias, math.inf), 2),
            "its gradients": ("gate", (x, None, y, math.inf, True), 3),
            "blur": ("upfirdn2d", (x, pir.BLUR, 1, 1, 2, (257, 257)), 2),
            "up 2": ("upfirdn2d", (small, pir.BLUR, 2, 1, 2, (256, 256)), 1.25),
            "down 2": ("upfirdn2d", (x, pir.BLUR, 1, 2, 1, (128, 128)), 1.25),
        }
        for name, (function, arguments, moved) in cases.items():
            slow = median(partial(getattr(plain, function), *arguments))
            fast = slow if kernels.obstacle(device) else median(partial(getattr(kernels, function), *arguments))
            share = moved * x.nbytes / fast / copy_rate
            yield [name, str(dtype)[6:], layout, f"{fast * 1e3:.2f}", f"{slow / fast:.1f}x", f"{share:.0%}"]


def peak_gigabytes(device: torch.device) -> str:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{(torch.cuda.max_memory_reserved() if device.type == 'cuda' else host) / 1e9:.1f}"


def run_row(options: Options, source: str, precision: str) -> list[str]:
    """The whole default command but Python's start, on the bundled drawings."""
    keep_freed_memory()
    device, drawings = choose_device(options.device), Path(__file__).parents[1] / "data/sketches"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        torch.save(checkpoints.export(*networks(source)), f"{folder}/g.pt")
        settings = dict(out=f"{folder}/run", device=options.device, precision=precision)
        taken = seconds(lambda: pir.adapt(f"{folder}/g.pt", drawings, trainer=pir.Trainer, **settings), device)
    return [source, precision, f"{taken:.0f}", peak_gigabytes(device)]


def iteration_row(options: Options, source: str, work: str, precision: str) -> list[str]:
    keep_freed_memory()
    G, D = networks(source)
    images = torch.randint(256, (10, 3, G.size, G.size), dtype=torch.uint8)
    settings = pir.Settings(source=source, target="", device=options.device, precision=precision, **WORK[work])
    trainer = pir.Trainer(G, D, images, settings)
    del G, D
    device, stepper = trainer.device, Stepper(trainer.plan, trainer.iterate, 0, trainer.device)
    plans, flops = [trainer.plan(step) for step in range(1, options.iterations + 1)], {}
    for plan in set(plans):  # this also warms up
        with FlopCounter() as counter:
            trainer.iterate(plan)
        flops[plan] = counter.total
    for step in range(2 * CYCLE if device.type == "cuda" else 0):  # until every graph is recorded
        stepper(step)
    steps = iter(range(1, options.iterations + 1))
    each = seconds(lambda: stepper(next(steps)), device, options.iterations)
    teraflops = statistics.mean(flops[plan] for plan in plans) / 1e12
    return [source, work, str(trainer.D.precision)[6:], f"{each:.4g}", f"{teraflops:.3g}", peak_gigabytes(device)]


def sample_row(options: Options, source: str) -> list[str]:
    """The whole command but Python's start: loading, drawing and writing PNGs."""
    G, D = networks(source)
    device = choose_device(options.device)
    count = (16 if device.type == "cuda" else 32) * batch_size(G.size, device)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        torch.save(checkpoints.export(G, D), f"{folder}/g.pt")
        command = ["sample", "--source", f"{folder}/g.pt", "--out", folder, "--device", options.device]
        taken = seconds(lambda: pir.main([*command, "--count", str(count)]), device)
    return [source, str(count), f"{count / taken:.1f}"]


def alone(function: Callable[..., list[str]], *arguments: Any) -> list[str]:
    """In a new process, so that the peak memory is this measurement's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(header: list[str], rows: Iterator[list[str]]) -> None:
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        print(f"| {' | '.join(row)} |", flush=True)


def main(options: Options) -> None:
    device, parts, sources = choose_device(options.device), options.parts.split(","), options.source.split(",")
    if unknown := set(parts) - {"ops", "sample", "run", *WORK}:
        raise UserError(f"--parts has no {unknown.pop()}")
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.backends.cpu.get_cpu_capability()} CPU"
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, {backend(device)}")
    if "ops" in parts:
        table(["Op", "Type", "Layout", "ms", "Against plain", "Share of bandwidth"], op_rows(device))
    runs = product(sources, [work for work in WORK if work in parts], options.precision.split(","))
    header = ["Source", "Recipe", "Precision", "Seconds per iteration", "TFLOP", "Peak GB"]
    table(header, (alone(iteration_row, options, *run) for run in runs))
    if "run" in parts:
        rows = (alone(run_row, options, *run) for run in product(sources, options.precision.split(",")))
        table(["Source", "Precision", "Seconds", "Peak GB"], rows)
    if "sample" in parts:
        table(["Source", "Images", "Per second"], (sample_row(options, source) for source in sources))


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
