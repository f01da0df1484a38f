"""Running iterations repeatably, and on a GPU as replayed CUDA graphs."""

import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_turn = threading.RLock()  # torch's random numbers are shared by all threads


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the CPU and this device for the block. The caller's own random numbers then go on as if it had not run."""
    others = [] if device.type == "cpu" else [device]
    with (
        _turn,
        torch.accelerator.device_index(device.index if device.type == "cuda" else None),
        torch.random.fork_rng(others, device_type=device.type if others else "cuda"),  # type: ignore[arg-type]
    ):
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).manual_seed(seed)
        yield


class Stepper:
    """Runs iteration number `step`, with random numbers that depend on the seed and that number alone.

    On a GPU, launching an iteration's thousands of small kernels takes longer than running them, so after a
    warm-up each kind of iteration is recorded as a CUDA graph and replayed. `plan(step)` tells the kinds apart.
    """

    def __init__(
        self, plan: Callable[[int], Any], iterate: Callable[[Any], None], seed: int, device: torch.device
    ) -> None:
        self.plan, self.iterate, self.seed, self.device = plan, iterate, seed, device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and not torch.version.hip else None
        self.warmed: list[Any] = []
        self.graphs: dict[Any, torch.cuda.CUDAGraph] = {}

    def __call__(self, step: int) -> None:
        with seeded(zlib.crc32(f"{self.seed} {step}".encode()), self.device):
            self.run(self.plan(step))

    def run(self, plan: Any) -> None:
        if self.stream is None:
            self.iterate(plan)
        elif len(self.warmed) < 16 or plan not in self.warmed:  # compiles kernels and creates Adam's state
            self.warmed.append(plan)
            with warnings.catch_warnings(action="ignore"):  # that a capturable Adam is not being captured
                self.iterate(plan)
        else:
            if plan not in self.graphs:
                graph, pool = torch.cuda.CUDAGraph(), next((g.pool() for g in self.graphs.values()), None)
                with torch.cuda.graph(graph, pool, self.stream):
                    self.iterate(plan)
                self.graphs[plan] = graph
            self.graphs[plan].replay()
