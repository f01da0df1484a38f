"""A training run's folder and loop: saving, stopping and continuing."""

import hashlib
import itertools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from .checkpoints import all_finite
from .files import UserError, reading, replacing
from .formats import FORMAT, read_saved
from .options import flag
from .replay import Stepper


def digest(tensors: Iterable[Tensor]) -> str:
    checksum = hashlib.sha256()
    for x in tensors:
        checksum.update(x.detach().contiguous().numpy().data)
    return checksum.hexdigest()


def progress(items: Sequence[Any], label: str) -> Iterator[Any]:
    """A bar on a terminal, and a line now and then anywhere else."""
    bar, shown = tqdm(items, label, leave=False, disable=None), -math.inf
    for done, item in enumerate(bar):
        if bar.disable and time.monotonic() > shown + 30:
            print(f"{label}: {done} of {len(items)}", file=sys.stderr)
            shown = time.monotonic()
        yield item


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Holds back Ctrl-C, SIGTERM and a closing terminal until the block ends. Only the main thread ever gets them."""
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    heeded = [n for n in signal.Signals if n.name in names and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {n: signal.signal(n, lambda n, _: received.append(n)) for n in heeded}
    try:
        yield received
    finally:
        for n, handler in before.items():
            signal.signal(n, handler)
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


class Run:
    """A trainer's folder. state.pt is written first, and the other files can be made again from it."""

    def __init__(self, out: Path) -> None:
        self.out, self.state = out, dict[str, Any]()
        if (out / "state.pt").exists():
            with reading(out / "state.pt"):
                self.state = read_saved(out / "state.pt")
        elif taken := [*out.glob("generator*.pt"), *out.glob("samples.png"), *out.glob("log.csv")]:
            raise UserError(f"{taken[0]} is not from a run that can continue; choose a new --out")
        with reading(out / "state.pt"):
            self.step: int = self.state["step"] if self.state else 0
            self.log: list[list[float]] = self.state["log"] if self.step else []
            self.stored: dict[str, Any] = self.state["identity"] if self.step else {}  # its inputs and settings

    def identify(self, identity: dict[str, Any]) -> None:
        """Refuse to continue a run that had other inputs or settings."""
        self.identity, free = identity, ("steps", "snapshot_every")
        changed = {key: x for key, x in self.stored.items() if key not in free and identity.get(key) != x}
        plain = {"source": "--source", "target": "--target", "trainer": "trainer class"}
        names = (plain.get(key, f"{flag(key)} ({x})") for key, x in changed.items())
        if changed:
            raise UserError(f"{self.out} holds a run with another {', '.join(names)}; choose a new --out")

    def train(self, trainer: Any, preview: Callable[[], Image.Image], result: Callable[[], dict[str, Any]]) -> None:
        """Begin or continue. The two functions give the content of samples.png and generator.pt.

        The trainer is a module with `prepare()`, `plan(step)`, `iterate(plan)`, a `device`, dicts of `optimisers` and
        `losses`, and `settings` with steps, seed, save_every and snapshot_every.
        """
        s, self.preview, self.result = trainer.settings, preview, result
        self.started = time.monotonic() - (self.log[-1][1] if self.log else 0)
        if self.step:
            self.restore(trainer)
            if self.stored.get("steps", 0) <= self.step < s.steps:  # a finished run is being extended
                self.save(trainer, snapshot=True)
        else:
            self.write("state.pt", {})  # so that the folder is known for a run's
            self.show("samples.png", partial(preview().save, format="PNG"))
            trainer.prepare()
        stepper, saved = Stepper(trainer.plan, trainer.iterate, s.seed, trainer.device), time.monotonic()
        with deferred_signals() as stop:
            between_iterations = True
            try:
                for step in itertools.takewhile(lambda _: not stop, progress(range(self.step, s.steps), "Training")):
                    between_iterations = False
                    stepper(step)
                    self.step, between_iterations = step + 1, True
                    snapshot = s.snapshot_every > 0 and self.step % s.snapshot_every == 0
                    if snapshot or time.monotonic() >= saved + s.save_every:
                        self.save(trainer, snapshot)
                        saved = time.monotonic()
                    elif self.step % 10 == 0:
                        self.record(trainer)
            finally:  # whatever ended the loop, unless it left an iteration half done
                if between_iterations and self.step:
                    self.save(trainer)

    def record(self, trainer: Any, weights: Iterable[Tensor] = ()) -> None:
        if not all_finite([*trainer.losses.values(), *weights]):
            advice = f"the last save in {self.out}, if any, is untouched. Try a lower --lr-g and --lr-d"
            raise UserError(f"training is no longer finite at step {self.step}; {advice}")
        if not self.log or self.log[-1][0] < self.step:
            self.log.append([self.step, time.monotonic() - self.started, *map(float, trainer.losses.values())])

    def save(self, trainer: Any, snapshot: bool = False) -> None:
        state = training_state(trainer)
        self.record(trainer, state["weights"].values())
        samples, result = self.preview(), self.result()
        if snapshot:
            self.write(f"generator-{self.step}.pt", result)
        self.write("state.pt", {"identity": self.identity, "log": self.log, **state})
        self.write("generator.pt", result)
        self.show("samples.png", partial(samples.save, format="PNG"))
        header = ",".join(["step", "seconds", *trainer.losses])
        self.show("log.csv", partial(np.savetxt, X=self.log, fmt="%.7g", delimiter=",", header=header, comments=""))

    def restore(self, trainer: Any) -> None:
        with reading(self.out / "state.pt"):
            load_training_state(trainer, self.state)
            for loss, value in zip(trainer.losses.values(), self.log[-1][2:], strict=True):
                loss.fill_(value)
        self.state = {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        with replacing(self.out / name) as file:
            torch.save({"pir_format": FORMAT, "step": self.step, **content}, file)

    def show(self, name: str, write: Callable[[Any], Any]) -> None:
        """For the files that people look at. Windows cannot replace one that is open, which must not stop a run."""
        try:
            with replacing(self.out / name) as file:
                write(file)
        except UserError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            tqdm.write(f"{error}; it is left as it was", sys.stderr)


def own_weights(trainer: nn.Module) -> dict[str, Tensor]:
    return {key: x for key, x in trainer.state_dict().items() if not key.startswith(("G_S.", "lpips."))}


def training_state(trainer: Any) -> dict[str, Any]:
    """What training changes: the weights, and Adam's moments. Its options belong to the device."""
    moments = {name: optimiser.state_dict()["state"] for name, optimiser in trainer.optimisers.items()}
    return {"weights": own_weights(trainer), "optimisers": moments}


def load_training_state(trainer: Any, state: dict[str, Any]) -> None:
    if missing := own_weights(trainer).keys() - state["weights"].keys():
        raise UserError(f"it lacks {min(missing)}")
    trainer.load_state_dict(trainer.state_dict() | state["weights"])
    for name, optimiser in trainer.optimisers.items():
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state["optimisers"][name]})


@contextmanager
def claimed(out: Path) -> Iterator[Run]:
    """Make the folder, and keep other runs out of it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(out / ".lock").acquire(timeout=0)
    except OSError as error:
        cause = "another run is using it" if isinstance(error, filelock.Timeout) else error.strerror
        raise UserError(f"cannot write to {out}: {cause}") from error
    with lock:
        run = Run(out)
        try:
            yield run
        except (KeyboardInterrupt, SystemExit):
            where = f"at step {run.step}. The same command continues" if run.step else "early; nothing was begun"
            print(f"Stopped {where}.", file=sys.stderr)
            raise
