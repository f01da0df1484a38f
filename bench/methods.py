"""What `bench.tables` compares, with the settings of each. bench/README.md lists the departures from their papers."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import pir
from bench import ablations, baselines, translators

DEFAULT, FAST = "PIR, default", pir.Settings(source="", target="")
# Where a long run is scored before its end. A rival can gain much in the last 100 steps at which it pairs.
STOPS = (200, 300, 400, 500, 600, 800, 1000, 1250, 1500, 2000, 2500, 3500, 5000, 10_000, 17_500)
SEEDS = 3  # of the default and its closest rivals


@dataclass
class Method:
    table: str
    trainer: type[pir.Trainer] = pir.Trainer
    settings: dict[str, Any] = field(default_factory=dict)
    search: tuple[str, float, float] | None = None  # its main weight, and the range in which that is tuned
    seeds: int = 1
    until: float = math.inf  # the step at which seeds after the first stop
    shots: int | None = None

    def configure(self, size: int, max_steps: int, **given: Any) -> tuple[pir.Settings, list[int]]:
        """The settings for a source of this size, and the steps at which to score."""
        s = pir.Settings(source="", target="", **self.settings | given)
        if s.view > FAST.view:  # published for 256 px, and a smaller image has a steeper gradient in each pixel
            s.r1 *= (size / 256) ** 2
        if max_steps < s.steps:  # cut short, a slow average would return mostly the source
            s.average, s.steps = s.average ** (s.steps / max_steps), max_steps
        searched = s.recipe == "paper" and self.table != "trials"  # the default never gets to pick its best step
        return s, [*(stop for stop in STOPS if stop < s.steps and searched), s.steps]


OWN_LOSS: dict[str, Any] = dict(rec_every=1, f_steps=0, f_width=1, lambda1=1.0, keep=0.0)  # in place of F and L_rec
PATCHES = OWN_LOSS | dict(recipe="paper")  # the paper's StyleGAN2 settings and discriminators are CDC's
PLAIN = PATCHES | dict(image_every=1, anchors=False)
WEDITGAN = PLAIN | dict(steps=25_000, batch=16, lr_g=0.002, lr_d=0.00235, r1=0.82)  # lazy penalties lower 0.0025
RATE, WEIGHT = ("lr_g", 0.0001, 0.01), ("lambda1", 0.01, 30.0)
RIVALS = {
    "Fine-tuning": Method("methods", baselines.FineTuning, PLAIN, RATE),
    "FreezeD": Method("methods", baselines.FreezeD, PLAIN, RATE),
    "MineGAN": Method("methods", baselines.MineGAN, PLAIN, RATE),
    "CDC": Method("methods", baselines.CDC, PATCHES, WEIGHT),
    "RSSA": Method("methods", baselines.RSSA, PATCHES | dict(steps=2000), WEIGHT),
    "RICK": Method("methods", baselines.RICK, PLAIN | dict(steps=1750, batch=2, keep=0.6), ("keep", 0.15, 0.98)),
    "WeditGAN": Method("methods", baselines.WeditGAN, WEDITGAN, ("lr_g", 0.0005, 0.1)),
    "AdaIN": Method("methods", translators.AdaIN, PLAIN | dict(batch=8, lr_g=0.0001, lambda1=10.0)),
    "FUNIT": Method("methods", translators.FUNIT, PLAIN | dict(f_width=64, lambda1=0.1, r1=40.0, average=0.999)),
}
METHODS = {
    DEFAULT: Method("methods", seeds=SEEDS),
    "PIR, paper recipe": Method("methods", settings={"recipe": "paper"}),
    **RIVALS,
    "No reconstruction": Method("recipe", settings={"lambda1": 0.0}),
    "Plain LPIPS for L_rec": Method("recipe", ablations.PlainLPIPS, {"f_steps": 0}),
    "No shift": Method("recipe", settings={"shift": 0.0}),
    "The shift alone": Method("recipe", settings={"lr_g": 0.0, "steps": 1}),
    "No settling": Method("recipe", settings={"settle": 0.0}),
    "Fixed lambda1": Method("recipe", settings={"keep": 0.0}),
    "Patches from D": Method("recipe", settings={"patches": "d"}),
    "Anchors": Method("recipe", settings={"anchors": True}),
    "No recolouring in F": Method("recipe", settings={"f_recolour": False, "f_warmup": 100}),
    "In float32": Method("recipe", settings={"precision": "float32"}),
    "CDC's loss for L_rec": Method("recipe", baselines.CDC, OWN_LOSS),
    "l1 on images": Method("ablations", ablations.L1Images),
    "l1 on codes": Method("ablations", ablations.L1Codes),
    "Adversarial": Method("ablations", ablations.Adversarial),
    "Source only": Method("ablations", ablations.SourceOnly),
    "Target only": Method("ablations", ablations.TargetOnly),
    "5 shots": Method("ablations", shots=5),
    "1 shot": Method("ablations", shots=1),
}


def with_our_discriminators(name: str) -> dict[str, Method]:
    """The rival with the default's discriminators, for each of a dozen values of its main weight."""
    rival = RIVALS[name]
    assert rival.search
    ours = {key: getattr(FAST, key) for key in ("patches", "view", "image_every", "anchors", "lr_d", "r1")}
    key, values = rival.search[0], [float(f"{x:.2g}") for x in np.geomspace(*rival.search[1:], 12)]
    return {
        f"{name} with our discriminators, {key} {x}": replace(rival, settings=rival.settings | ours | {key: x})
        for x in values
    }


def trial(method: Method) -> Method:
    """A run in which the generator learns for as long as the default's does, with its average."""
    steps = FAST.steps + getattr(method.trainer, "warmup", 0)
    return replace(method, table="trials", settings=method.settings | dict(steps=steps, average=FAST.average))
