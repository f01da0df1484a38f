"""Training runs that share one device. A small run leaves most of a GPU idle, so several of them take turns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakSet

import torch

import pir
from stylegan2_ops.devices import choose_device
from stylegan2_ops.replay import Stepper, seeded
from stylegan2_ops.runs import load_training_state, training_state

Task = Iterator[None]  # yields whenever another may have a turn
AHEAD = 10  # iterations that a job queues on the device in one turn


class Job:
    """One trainer. On a GPU it has a stream and a random state of its own, so that jobs overlap."""

    alive: ClassVar[WeakSet["Job"]] = WeakSet()

    def __init__(self, make: Callable[[pir.Settings], pir.Trainer], settings: pir.Settings) -> None:
        self.step, self.device = 0, choose_device(settings.device)
        with seeded(settings.seed, self.device):
            self.trainer = make(settings)
            self.trainer.prepare()
        self.stepper = Stepper(self.trainer.plan, self.trainer.iterate, settings.seed, self.device)
        if self.stepper.stream:
            taken = {job.stepper.stream for job in self.alive}  # torch hands out the same 32 streams in turn
            self.stepper.stream = next(x for x in (torch.cuda.Stream(self.device) for _ in range(32)) if x not in taken)
            self.alive.add(self)
            self.stepper.stream.wait_stream(torch.cuda.current_stream(self.device))
            self.random = torch.cuda.default_generators[self.device.index].clone_state()

    def state(self) -> dict[str, Any]:
        """What `restore` needs beyond the preparation, which the seed repeats."""
        return {"step": self.step} | training_state(self.trainer)

    def restore(self, state: dict[str, Any]) -> None:
        with self.turn():
            load_training_state(self.trainer, state)
        self.step = state["step"]

    @contextmanager
    def turn(self) -> Iterator[None]:
        if not self.stepper.stream:
            yield
            return
        generator = torch.cuda.default_generators[self.device.index]
        before = generator.graphsafe_get_state()
        generator.graphsafe_set_state(self.random)
        with torch.cuda.stream(self.stepper.stream):
            yield
        generator.graphsafe_set_state(before)

    def advance(self, stop: int) -> Task:
        """Train to this step. The device has finished with it when the task ends."""
        while self.step < stop:
            with self.turn():
                for step in range(self.step, min(self.step + AHEAD, stop)):
                    self.stepper(step)
            self.step = step + 1
            yield
            while self.stepper.stream and not self.stepper.stream.query():
                yield


def side_by_side(waiting: Callable[[], dict[str, Task]], together: int) -> None:
    """Run tasks until none waits. `waiting` names those that can begin or have not ended, and is asked after each."""
    running: dict[str, Task] = {}
    while tasks := waiting():
        running |= [item for item in tasks.items() if item[0] not in running][: together - len(running)]
        ended = None
        while ended is None:
            ended = next((name for name, task in running.items() if next(task, "ended")), None)
        del running[ended]
