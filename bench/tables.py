"""Train, score and time every method on one target, and write its tables and picture grids.

Each method's result is a file of its own, so the same command continues after a stop.
"""

import itertools
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

import pir
from bench import ablations, baselines, metrics, speed
from stylegan2_ops.devices import choose_device, keep_freed_memory
from stylegan2_ops.files import UserError, replacing
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import to_float, to_picture
from stylegan2_ops.replay import Stepper, seeded
from stylegan2_ops.runs import digest

Scores = dict[str, float]
STEPS = pir.Settings(source="", target="").steps


@dataclass
class Method:
    table: str
    trainer: type[pir.Trainer] = pir.Trainer
    settings: dict[str, Any] = field(default_factory=dict)
    stops: tuple[int, ...] = (STEPS,)  # where it is scored
    seeds: int = 1
    shots: int | None = None
    source_D: bool = True


SEARCH = (200, 600, 1200, 2400)
METHODS = {
    "PIR, default": Method("methods", stops=(100, 350, STEPS), seeds=3),
    "PIR, paper recipe": Method("methods", settings={"recipe": "paper"}, stops=(100, 200, 500, 1000, 2000, 3000, 5000)),
    "Fine-tuning": Method("methods", baselines.FineTuning, baselines.IMAGE_LEVEL_ONLY, SEARCH, seeds=3),
    "FreezeD": Method("methods", baselines.FreezeD, baselines.IMAGE_LEVEL_ONLY, SEARCH, seeds=3),
    "MineGAN": Method("methods", baselines.MineGAN, baselines.IMAGE_LEVEL_ONLY, SEARCH, seeds=3),
    "CDC": Method("methods", baselines.CDC, baselines.WITH_PATCHES, SEARCH, seeds=3),
    "RSSA": Method("methods", baselines.RSSA, baselines.WITH_PATCHES, SEARCH, seeds=3),
    "No reconstruction": Method("recipe", settings={"lambda1": 0.0}),
    "Plain LPIPS for L_rec": Method("recipe", ablations.PlainLPIPS, {"f_steps": 0}),
    "No shift": Method("recipe", settings={"shift": 0.0}),
    "The shift alone": Method("recipe", settings={"lr_g": 0.0}, stops=(1,)),
    "No settling": Method("recipe", settings={"settle": 0.0}),
    "Fixed lambda1": Method("recipe", settings={"keep": 0.0}),
    "Patches from D": Method("recipe", settings={"patches": "d"}),
    "Anchors": Method("recipe", settings={"anchors": True}),
    "No recolouring in F": Method("recipe", settings={"f_recolour": False, "f_warmup": 100}),
    "Source without D": Method("recipe", source_D=False),
    "In float32": Method("recipe", settings={"precision": "float32"}),
    "CDC's loss for L_rec": Method("recipe", baselines.CDC, baselines.OWN_LOSS),
    "l1 on images": Method("ablations", ablations.L1Images),
    "l1 on codes": Method("ablations", ablations.L1Codes),
    "Adversarial": Method("ablations", ablations.Adversarial),
    "Source only": Method("ablations", ablations.SourceOnly),
    "Target only": Method("ablations", ablations.TargetOnly),
    "5 shots": Method("ablations", shots=5),
    "1 shot": Method("ablations", shots=1),
}


@dataclass(kw_only=True)
class Options(metrics.ScoringOptions):
    """Compare PIR with its rivals and its ablations on one target."""

    target: str = setting(MISSING, "the training pictures")
    out: str = setting(MISSING, "the folder for the results")
    only: str = setting("", "a regular expression for the jobs to run, which are named like cdc-seed0")
    parts: str = setting("train,time,report", "what to do")
    max_steps: int = setting(5000, "stop every method here at the latest", low=1)
    together: int = setting(1, "runs to train side by side, which fills a GPU at 64 px", low=1, high=16)


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())


def job_name(name: str, seed: int) -> str:
    return f"{slug(name)}-seed{seed}"


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


class Job:
    """One method with one seed. On a GPU it has a stream and a random state of its own, so that jobs overlap."""

    def __init__(self, study: "Study", name: str, seed: int) -> None:
        method, options = METHODS[name], study.options
        self.path = study.out / f"{job_name(name, seed)}.json"
        self.stops = sorted({min(stop, options.max_steps) for stop in method.stops})
        settings = pir.Settings(source=options.source, target="", device=options.device, seed=seed, **method.settings)
        if method.settings == {"recipe": "paper"}:  # cut short, its slow average would return mostly the source
            settings.average **= settings.steps / self.stops[-1]
        D = study.D if method.source_D else None
        with seeded(seed, study.device):
            self.trainer = method.trainer(study.G, D, study.shots[: method.shots], settings)
            self.preparation = speed.seconds(self.trainer.prepare, study.device)
        self.stepper = Stepper(self.trainer.plan, self.trainer.iterate, seed, study.device)
        self.random = torch.cuda.default_generators[study.device.index].clone_state() if self.stepper.stream else None
        self.rows: list[Scores] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self.random is None:
            yield
            return
        torch.cuda.default_generators[self.trainer.device.index].graphsafe_set_state(self.random)
        with torch.cuda.stream(self.stepper.stream):
            yield


class Study:
    def __init__(self, options: Options) -> None:
        self.options, self.out, self.device = options, Path(options.out), choose_device(options.device)
        self.G, self.D = pir.load_networks(options.source)
        self.shots = metrics.load_folder(options.target, self.G.size)
        self.z = pir.fixed_latents(self.G, options.samples).to(self.device)
        identity = [digest(self.G.parameters()), digest([self.shots]), options.samples, options.inception]
        scored = (metrics.load_folder(folder, 32) for folder in (options.real, options.others) if folder)
        identity += [options.rough, options.max_steps, *(digest([images]) for images in scored)]
        identity.append(asdict(pir.Settings(source="", target="")))  # the default recipe
        self.G.requires_grad_(False)
        self.G.to(self.device)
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
        return metrics.draw(self.G, self.z[:200], self.G.size)

    def score(self, generate: Callable[[Tensor], Tensor], picture: str, shots: Tensor) -> Scores:
        samples = metrics.draw(generate, self.z, self.G.size)
        to_picture(torch.cat(list(pir.shrink(to_float(samples[:12]), 128)), 2)).save(self.out / f"{picture}.png")
        return self.scorer(samples, shots, self.sources)

    def train(self) -> None:
        if not self.read("source"):
            real = metrics.load_folder(self.options.real, self.G.size).to(self.device)
            intra, _ = metrics.intra_lpips(self.scorer.lpips, real, self.shots.to(self.device))
            write_json(self.out / "real.json", {"intra": intra})
            write_json(self.out / "source.json", self.score(self.G, "source", self.shots))
        wanted = [(name, seed, job_name(name, seed)) for name, m in METHODS.items() for seed in range(m.seeds)]
        waiting = [
            (name, seed) for name, seed, job in wanted if re.search(self.options.only, job) and not self.read(job)
        ]
        for first in range(0, len(waiting), self.options.together):
            self.run([Job(self, *job) for job in waiting[first : first + self.options.together]])

    def run(self, jobs: list[Job]) -> None:
        for step in range(1, max(job.stops[-1] for job in jobs) + 1):
            for job in (job for job in jobs if step <= job.stops[-1]):
                with job.turn():
                    job.stepper(step - 1)
            for job in (job for job in jobs if step in job.stops):
                self.record(job, step)

    def record(self, job: Job, step: int) -> None:
        torch.get_device_module(self.device).synchronize()
        trainer = job.trainer
        job.rows.append({"steps": step} | self.score(trainer.G_ema, f"{job.path.stem}-{step}", trainer.images))
        print(job.path.stem, {key: round(value, 3) for key, value in job.rows[-1].items()}, flush=True)
        if step < job.stops[-1]:
            return
        if job.path.stem == job_name("PIR, default", 0):
            pir.preview(trainer)  # sets the translator's style
            view = min(trainer.settings.view, 256)
            scores = self.score(lambda z: trainer.F(pir.shrink(self.G(z), view)), "translator", self.shots)
            write_json(self.out / "translator.json", scores)
        write_json(job.path, job.rows)

    def time(self) -> None:
        """Each method alone: the seconds of its preparation and of one iteration."""
        for name in METHODS:
            if self.read(job_name(name, 0)) and not self.read(f"{slug(name)}-time"):
                job, count = Job(self, name, 0), 48 if self.device.type == "cuda" else speed.CYCLE
                steps = itertools.count(baselines.MineGAN.mining_steps)
                iterate = partial(next, map(job.stepper, steps))
                speed.seconds(iterate, self.device, 2 * count if self.device.type == "cuda" else 4)  # to warm up
                each = speed.seconds(iterate, self.device, count)
                write_json(self.out / f"{slug(name)}-time.json", [job.preparation, each])

    def curve(self, name: str) -> list[list[Scores]]:
        """For each stop, the scores of each seed, with the seconds taken."""
        runs = [run for seed in range(METHODS[name].seeds) if (run := self.read(job_name(name, seed)))]
        preparation, each = self.read(f"{slug(name)}-time") or (0, 0)
        return [
            [row | {"seconds": preparation + each * row["steps"]} for row in stop] for stop in zip(*runs, strict=False)
        ]

    def report(self) -> None:
        default, lines = self.curve("PIR, default"), []
        if not default:
            raise UserError("the report needs the default recipe's results")
        budget = mean(default[-1], "seconds")
        for table in ("methods", "recipe", "ablations"):
            rows = [("Source", "source", [self.read("source")])]
            for name in ["PIR, default", *(n for n, m in METHODS.items() if m.table == table and n != "PIR, default")]:
                curve = self.curve(name)
                for label, stop in chosen(name, curve, budget) if curve else ():
                    rows.append((name + label, f"{job_name(name, 0)}-{stop[0]['steps']}", stop))
            if table == "ablations":
                rows.append(("The translator's output", "translator", [self.read("translator")]))
            lines += [
                "",
                "| Method | Seeds | Steps | Seconds | FID | Intra-LPIPS | Balance | Pairing | In-domain |",
                "|---" * 9 + "|",
            ]
            lines += [f"| {label} | {len(stop)} | {' | '.join(cells(stop))} |" for label, _, stop in rows]
            labelled([(label, self.out / f"{picture}.png") for label, picture, _ in rows]).save(
                self.out / f"table-{table}.png"
            )
        text = "\n".join([f"The real target set's intra-LPIPS is {self.read('real')['intra']:.3f}.", *lines, ""])
        (self.out / "tables.md").write_text(text)
        print(text)


def mean(stop: list[Scores], key: str) -> float:
    return statistics.mean(row[key] for row in stop)


def chosen(name: str, curve: list[list[Scores]], budget: float) -> list[tuple[str, list[Scores]]]:
    """The default early and as it ends. A rival at its best, and at its best that pairs within the default's time."""
    if name == "PIR, default" or len(curve) == 1:
        return [*((", stopped early", stop) for stop in curve[:-1]), ("", curve[-1])]
    best = partial(min, key=partial(mean, key="fid"))
    paired = [stop for stop in curve if mean(stop, "pairing") >= 0.9 and mean(stop, "seconds") <= budget]
    if not paired or best(paired) is best(curve) or name == "PIR, paper recipe":
        return [("", best(curve))]
    return [("", best(curve)), (", paired and in time", best(paired))]


def cells(stop: list[Scores]) -> Iterator[str]:
    """Means over the seeds, with the standard deviation where it matters."""
    for key, digits in dict(steps=0, seconds=1, fid=1, intra=3, balance=2, pairing=2, in_domain=2).items():
        values = [row[key] for row in stop if key in row and (row[key] or key != "seconds")]  # 0 if not timed
        text = f"{statistics.mean(values):.{digits}f}" if values else ""
        if len(values) > 1 and key in ("fid", "intra", "pairing", "in_domain"):
            text += f" ± {statistics.stdev(values):.{digits}f}"
        yield text


def labelled(rows: list[tuple[str, Path]]) -> Image.Image:
    pictures = [Image.open(path).convert("RGB") for _, path in rows]
    width, height = pictures[0].size
    sheet = Image.new("RGB", (200 + width, height * len(rows)), "white")
    for i, ((label, _), picture) in enumerate(zip(rows, pictures, strict=True)):
        sheet.paste(picture, (200, i * height))
        ImageDraw.Draw(sheet).text((4, (i + 0.5) * height), label, "black", anchor="lm", font_size=12)
    return sheet


def main(options: Options) -> None:
    keep_freed_memory()
    if unknown := set(options.parts.split(",")) - {"train", "time", "report"}:
        raise UserError(f"--parts has no {unknown.pop()}")
    study = Study(options)
    for part in options.parts.split(","):
        getattr(study, part)()


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
