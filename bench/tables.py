"""Train, time and score every method on a target, and write its tables and picture grids.

Each run has a file of its own, for its state and then for its result, so the same command continues after a stop.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import MISSING, asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as fn

import pir
from bench import methods, metrics, report
from bench.jobs import Job, Task, side_by_side
from bench.methods import DEFAULT, METHODS, RIVALS, SEEDS, Method
from bench.report import Scores, Stop
from stylegan2_ops import containers
from stylegan2_ops.devices import choose_device, keep_freed_memory
from stylegan2_ops.files import UserError, reading, replacing
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import to_float, to_picture
from stylegan2_ops.runs import digest

STRETCH = 50  # iterations between the moments at which a run may be saved


@dataclass(kw_only=True)
class Options(metrics.ScoringOptions):
    """Compare PIR with its rivals and its ablations."""

    real: str = setting(MISSING, "all the pictures of the target domain")
    target: str = setting(MISSING, "the training pictures")
    out: str = setting(MISSING, "the folder for the results")
    ablations: bool = setting(True, "also vary the default recipe and its reconstruction")
    only: str = setting("", "a regular expression for the jobs to run, which are named like cdc-seed0")
    max_steps: int = setting(25_000, "stop every method here at the latest", low=1)
    each: str = setting("", "names with commas between, which take the place of {} in --target and --real in turn")
    together: int = setting(1, "runs to train side by side, which fills a GPU", low=1, high=32)
    save_every: float = setting(60.0, "seconds between saves of an unfinished run")


def job_name(name: str, seed: int | None, method: Method) -> str:
    """Without a seed, that of the run which times the method."""
    kind = "-trial" * (method.table == "trials") + ("-clock" if seed is None else f"-seed{seed}")
    return re.sub(r"[^\w.]+", "-", name.lower()) + kind


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


def save(job: Job, rows: list[Scores], path: Path) -> None:
    with replacing(path) as file:
        torch.save(job.state() | {"rows": rows}, file)


def restore(job: Job, path: Path) -> list[Scores]:
    """Returns the scores that the job had by then."""
    with reading(path):
        job.restore(state := containers.read(path))
        return list(state["rows"])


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
        identity += methods.STOPS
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
        """For each of the methods that has run, its scores at each stop that all its seeds reached."""
        curves = {}
        for name, method in chosen.items():
            runs = filter(None, (self.read(job_name(name, seed, method)) for seed in range(seeds)))
            clock = self.read(job_name(name, None, method))
            if stops := list(zip(*runs, strict=False)):
                curves[name] = [[row | report.timed(clock, row["steps"]) for row in stop] for stop in stops]
        return curves

    def repeated(self, chosen: dict[str, Method]) -> dict[str, Method]:
        """The methods that are strongest by either distance, with more seeds, as far as their best steps."""
        curves = self.curves(chosen, 1)
        names = {found[0] for key in report.DISTANCES if (found := report.strongest(curves, key))}
        return {name: replace(chosen[name], seeds=SEEDS, until=report.last_best(curves[name])) for name in names}

    def rounds(self) -> Iterator[dict[str, Method]]:
        """What to train. Each round depends on the first seeds' results in those before it."""
        yield {name: method for name, method in METHODS.items() if self.options.ablations or method.table == "methods"}
        tunable = report.strongest(self.curves({name: m for name, m in RIVALS.items() if m.search}, 1))
        candidates = methods.with_our_discriminators(tunable[0]) if tunable else {}
        trials = {name: methods.trial(method) for name, method in candidates.items()}
        yield self.repeated(RIVALS) | trials
        if found := report.strongest(self.curves(trials, 1)):
            yield (tuned := {found[0]: candidates[found[0]]})
            yield self.repeated(tuned)

    def wanted(self, name: str) -> bool:
        return bool(re.search(self.options.only, name)) and not self.read(name)

    def waiting(self) -> dict[str, Task]:
        """The jobs of the first round that has any left."""
        for chosen in self.rounds():
            jobs = [(job_name(name, seed, m), m, seed) for name, m in chosen.items() for seed in range(m.seeds)]
            if tasks := {str(self.out / job[0]): self.run(*job) for job in jobs if self.wanted(job[0])}:
                return tasks
        return {}

    def begin(self, method: Method, seed: int) -> tuple[Job, list[int]]:
        settings, stops = method.configure(self.G.size, self.options.max_steps, device=self.options.device, seed=seed)
        return Job(partial(method.trainer, self.G, self.D, self.shots[: method.shots]), settings), stops

    def score_source(self) -> None:
        if not self.read("source"):
            real = metrics.load_folder(self.options.real, self.G.size).to(self.device)
            write_json(self.out / "real.json", metrics.variety(self.scorer.lpips, real, self.shots.to(self.device)))
            write_json(self.out / "source.json", self.score(self.G, "source", self.shots))

    def run(self, name: str, method: Method, seed: int) -> Task:
        (job, stops), rows, path = self.begin(method, seed), [], self.out / f"{name}.pt"
        if path.exists():
            rows = restore(job, path)
        saved = time.monotonic()
        for stop in [stop for stop in stops if stop <= method.until or not seed][len(rows) :]:
            while job.step < stop:
                yield from job.advance(min(job.step + STRETCH, stop))
                if time.monotonic() >= saved + self.options.save_every:
                    save(job, rows, path)
                    saved = time.monotonic()
            rows.append({"steps": stop} | self.score(job.trainer.G_ema, f"{name}-{stop}", job.trainer.images))
            print(self.out / name, {key: round(value, 3) for key, value in rows[-1].items()}, flush=True)
        if self.options.ablations and name == job_name(DEFAULT, 0, METHODS[DEFAULT]):
            pir.preview(job.trainer)  # sets the translator's style
            translated = partial(through_translator, job.trainer, self.G)
            write_json(self.out / "translator.json", self.score(translated, "translator", self.shots))
        write_json(self.out / f"{name}.json", rows)
        path.unlink(missing_ok=True)

    def clock(self, method: Method) -> report.Clock:
        """The method alone on the device, from its preparation on. Of a long run, only the beginning."""
        started, clock = time.perf_counter(), []
        job, stops = self.begin(method, 0)
        for stop in stops if stops[-1] < 2000 else (200, 300, 500):
            list(job.advance(stop))
            clock.append((stop, time.perf_counter() - started))
        return clock

    def time(self, clocks: dict[str, report.Clock]) -> None:
        """Time the methods that have run. The pictures do not change their work, so studies share `clocks`."""
        for label, method in (item for chosen in self.rounds() for item in chosen.items()):
            name = job_name(label, None, method)
            if method.table != "trials" and self.curves({label: method}) and self.wanted(name):
                clocks[name] = clocks.get(name) or self.clock(method)
                write_json(self.out / f"{name}.json", clocks[name])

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


def for_domain(options: Options, name: str) -> Options:
    if "{}" not in options.target or "{}" not in options.real:
        raise UserError("--each needs {} in --target and in --real")
    paths = {key: getattr(options, key).replace("{}", name) for key in ("target", "real")}
    return replace(options, **paths, out=str(Path(options.out, name)))


def main(options: Options) -> None:
    keep_freed_memory()
    each = [for_domain(options, name) for name in options.each.split(",")] if options.each else [options]
    studies, clocks = list(map(Study, each)), dict[str, report.Clock]()
    for study in studies:
        study.score_source()
    side_by_side(lambda: {name: task for study in studies for name, task in study.waiting().items()}, options.together)
    for study in studies:
        study.time(clocks)
        (study.out / "tables.md").write_text(text := study.report(), encoding="utf-8")
        print(study.out, text, sep="\n\n")


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
