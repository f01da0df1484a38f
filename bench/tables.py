"""Train, time and score every method on one target, and write its tables and picture grids.

Each run's result is a file of its own, so the same command continues after a stop.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as fn

import pir
from bench import methods, metrics, report, speed
from bench.methods import DEFAULT, METHODS, RIVALS, SEEDS, Method
from bench.report import Scores, Stop
from stylegan2_ops.devices import choose_device, keep_freed_memory
from stylegan2_ops.files import UserError, replacing
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import to_float, to_picture
from stylegan2_ops.replay import Stepper, seeded
from stylegan2_ops.runs import digest


@dataclass(kw_only=True)
class Options(metrics.ScoringOptions):
    """Compare PIR with its rivals and its ablations on one target."""

    real: str = setting(MISSING, "all the pictures of the target domain")
    target: str = setting(MISSING, "the training pictures")
    out: str = setting(MISSING, "the folder for the results")
    ablations: bool = setting(True, "also vary the default recipe and its reconstruction")
    only: str = setting("", "a regular expression for the jobs to run, which are named like cdc-seed0")
    max_steps: int = setting(25_000, "stop every method here at the latest", low=1)
    together: int = setting(1, "runs to train side by side, which fills a GPU; they are not timed", low=1, high=16)


def job_name(name: str, seed: int, method: Method) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower()) + "-trial" * (method.table == "trials") + f"-seed{seed}"


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


class Job:
    """One method with one seed. On a GPU it has a stream and a random state of its own, so that jobs overlap."""

    def __init__(self, study: "Study", name: str, method: Method, seed: int) -> None:
        self.name, self.rows, options = name, list[Scores](), study.options
        settings, self.stops = method.configure(study.G.size, options.max_steps, device=options.device, seed=seed)

        def begin() -> None:
            self.trainer = method.trainer(study.G, study.D, study.shots[: method.shots], settings)
            self.trainer.prepare()

        with seeded(seed, study.device):
            self.seconds = speed.seconds(begin, study.device)
        self.stepper = Stepper(self.trainer.plan, self.trainer.iterate, seed, study.device)
        self.random = torch.cuda.default_generators[study.device.index].clone_state() if self.stepper.stream else None

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self.random is None:
            yield
            return
        torch.cuda.default_generators[self.trainer.device.index].graphsafe_set_state(self.random)
        with torch.cuda.stream(self.stepper.stream):
            yield


def advance(jobs: list[Job], steps: range) -> None:
    for step in steps:
        for job in jobs:
            with job.turn():
                job.stepper(step)


class Study:
    def __init__(self, options: Options) -> None:
        self.options, self.out, self.device = options, Path(options.out), choose_device(options.device)
        self.G, self.D = pir.load_networks(options.source)
        self.shots = metrics.load_folder(options.target, self.G.size)
        self.z = pir.fixed_latents(self.G, options.samples).to(self.device)
        identity = [digest(self.G.parameters()), digest([self.shots]), options.samples, options.inception]
        scored = (metrics.load_folder(folder, 32) for folder in (options.real, options.others) if folder)
        identity += [options.rough, options.max_steps, *(digest([images]) for images in scored)]
        identity += [asdict(methods.FAST), {name: method.settings for name, method in RIVALS.items()}]
        self.G.requires_grad_(False).to(self.device)
        self.out.mkdir(parents=True, exist_ok=True)
        if not any(self.out.iterdir()):
            write_json(self.out / "study.json", identity)
        if self.read("study") != identity:
            raise UserError(f"{self.out} holds something other than this study; choose a new --out")

    def read(self, name: str) -> Any:
        path = self.out / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    @cached_property
    def scorer(self) -> metrics.Scorer:
        return self.options.scorer(self.G.size)

    @cached_property
    def sources(self) -> Tensor:
        return metrics.draw(self.G, self.z[: metrics.PAIRS], self.G.size)

    def score(self, generate: Callable[[Tensor], Tensor], picture: str, shots: Tensor) -> Scores:
        samples = metrics.draw(generate, self.z, self.G.size)
        to_picture(torch.cat(list(pir.shrink(to_float(samples[:12]), 128)), 2)).save(self.out / f"{picture}.png")
        return self.scorer(samples, shots, self.sources)

    def curves(self, chosen: dict[str, Method], seeds: int = SEEDS) -> dict[str, list[Stop]]:
        """For each of the methods that has run, its scores at each stop."""
        runs = {name: [self.read(job_name(name, seed, m)) for seed in range(seeds)] for name, m in chosen.items()}
        done = {name: [rows for rows in seeds if rows] for name, seeds in runs.items()}
        return {name: [list(stop) for stop in zip(*seeds, strict=True)] for name, seeds in done.items() if seeds}

    def rounds(self) -> Iterator[dict[str, Method]]:
        """What to train. Each round depends on the first seeds' results in those before it."""
        yield {name: method for name, method in METHODS.items() if self.options.ablations or method.table == "methods"}
        if closest := report.strongest(self.curves(RIVALS, 1)):
            yield {closest[0]: replace(RIVALS[closest[0]], seeds=SEEDS)}
        if tunable := report.strongest(self.curves({name: m for name, m in RIVALS.items() if m.search}, 1)):
            candidates = methods.with_our_discriminators(tunable[0])
            yield (trials := {name: methods.trial(method) for name, method in candidates.items()})
            if tuned := report.strongest(self.curves(trials, 1)):
                yield {tuned[0]: replace(candidates[tuned[0]], seeds=SEEDS)}

    def train(self) -> None:
        if not self.read("source"):
            real = metrics.load_folder(self.options.real, self.G.size).to(self.device)
            write_json(self.out / "real.json", metrics.variety(self.scorer.lpips, real, self.shots.to(self.device)))
            write_json(self.out / "source.json", self.score(self.G, "source", self.shots))
        for chosen in self.rounds():
            wanted = [(job_name(name, seed, m), m, seed) for name, m in chosen.items() for seed in range(m.seeds)]
            waiting = [job for job in wanted if re.search(self.options.only, job[0]) and not self.read(job[0])]
            for first in range(0, len(waiting), self.options.together):
                self.run([Job(self, *job) for job in waiting[first : first + self.options.together]])

    def run(self, jobs: list[Job]) -> None:
        for start, end in pairwise(sorted({0, *(stop for job in jobs for stop in job.stops)})):
            going = [job for job in jobs if end <= job.stops[-1]]
            going[0].seconds += speed.seconds(partial(advance, going, range(start, end)), self.device)
            for job in (job for job in going if end in job.stops):
                self.record(job, {"steps": end} | ({"seconds": job.seconds} if len(jobs) == 1 else {}))

    def record(self, job: Job, row: Scores) -> None:
        trainer = job.trainer
        job.rows.append(row | self.score(trainer.G_ema, f"{job.name}-{row['steps']}", trainer.images))
        print(job.name, {key: round(value, 3) for key, value in job.rows[-1].items()}, flush=True)
        if row["steps"] < job.stops[-1]:
            return
        if self.options.ablations and job.name == job_name(DEFAULT, 0, METHODS[DEFAULT]):
            pir.preview(trainer)  # sets the translator's style
            translated = partial(through_translator, trainer, self.G)
            write_json(self.out / "translator.json", self.score(translated, "translator", self.shots))
        write_json(self.out / f"{job.name}.json", job.rows)

    def report(self) -> str:
        known, real = list(self.rounds()), self.read("real")
        parts = [f"The real set's intra-LPIPS is {real['intra']:.3f}."]
        for table in ("methods", "trials", "recipe", "ablations"):
            chosen = {name: m for found in known for name, m in found.items() if m.table == table}
            if not (curves := self.curves(chosen)):
                continue
            chosen, curves = {DEFAULT: METHODS[DEFAULT]} | chosen, self.curves({DEFAULT: METHODS[DEFAULT]}) | curves
            rows, pictures = [("Source", [self.read("source")])], ["source"]
            for name, curve in curves.items():
                jobs = (job_name(name, seed, chosen[name]) for seed in range(SEEDS))
                job = next(filter(self.read, jobs))
                for label, stop in report.chosen(curve):
                    rows.append((name + label, stop))
                    pictures.append(f"{job}-{stop[0]['steps']}")
            if table == "ablations" and self.read("translator"):
                rows.append(("The translator's output", [self.read("translator")]))
                pictures.append("translator")
            parts.append(report.table(rows))
            sheet = [(label, self.out / f"{picture}.png") for (label, _), picture in zip(rows, pictures, strict=True)]
            report.labelled(sheet).save(self.out / f"table-{table}.png")
            if table == "methods" and DEFAULT in curves:
                published = {name: curve for name, curve in curves.items() if name in RIVALS}
                tuned = {name: curve for name, curve in curves.items() if name not in METHODS}
                lines = [line for rivals in (published, tuned) for line in report.margins(curves[DEFAULT][-1], rivals)]
                parts.append("\n".join(lines))
        return "\n\n".join(filter(None, parts)) + "\n"


def through_translator(trainer: pir.Trainer, G: pir.Generator, z: Tensor) -> Tensor:
    return fn.interpolate(trainer.F(pir.shrink(G(z), min(trainer.settings.view, 256))), G.size, mode="bicubic")


def main(options: Options) -> None:
    keep_freed_memory()
    study = Study(options)
    study.train()
    (study.out / "tables.md").write_text(text := study.report(), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
