"""The format of state.pt and generator.pt, and its migrations."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import containers
from .files import UserError

FORMAT = 5
ADDED: dict[int, dict[str, Any]] = {  # the settings that each format added, as older runs behaved
    2: {"shift": 0.0},
    3: {"settle": 0.0},
    4: {"view": 2048, "frame": "centre", "f_recolour": False, "trainer": "Trainer"},
}


def read_saved(path: Path) -> dict[str, Any]:
    """A state.pt or generator.pt, brought to the present format."""
    content = containers.read(path)
    version = content.get("pir_format", FORMAT) if isinstance(content, dict) else FORMAT
    if version > FORMAT:
        raise UserError("written by a newer version of PIR; upgrade to open it")
    for newer, settings in ADDED.items():
        if version < newer:
            content["identity" if "identity" in content else "settings"].update(settings)
    if version < 4 and "identity" in content:
        if "f_reuse" in content["identity"]:
            migrate_first_layout(content)
        s, weights = content["identity"], content["weights"]
        weights["pace"] = (weights["lambda1"] / s["lambda1"]).nan_to_num(1).clamp(max=1) ** s["settle"]
        if (result := path.with_name("generator.pt")).exists():  # only this file had the run's length
            s["steps"] = containers.read(result)["settings"]["steps"]
    if version < 5 and "identity" in content:
        migrate_heads(content["weights"])
    return content


def migrate_first_layout(state: dict[str, Any]) -> None:
    """Format 1 began with the paper's patch head alone, inside D's optimiser, and with a fixed lambda1."""
    s, optimisers = state["identity"], state["optimisers"]
    s |= {"patches": "d", "anchors": True, "keep": 0.0, "reuse": s.pop("f_reuse") and not s["mixing"]}
    del s["anchor_std"]
    state["weights"] = {key.replace("patch_head.", "patches."): x for key, x in state["weights"].items()}
    state["weights"]["lambda1"] = torch.tensor(s["lambda1"])
    head = sum(key.startswith("D.") for key in state["weights"])  # its two tensors come after D's
    optimisers["patches"] = {i - head: optimisers["D"].pop(i) for i in list(optimisers["D"]) if i >= head}
    state["log"] = [[*row, 0.0, s["lambda1"]] for row in state["log"]]


def migrate_heads(weights: dict[str, Tensor]) -> None:
    """Before format 5, the heads on VGG removed no mean, and had one scale for each layer."""
    sums = (8.8583345, 17.515005, 51.521324, 47.034851)  # of LPIPS's weights, from its second layer on
    size = min(4 << sum(bool(re.fullmatch(r"D\.blocks\.\d+\.skip\.weight", key)) for key in weights), 256)
    for key in list(weights):
        if found := re.fullmatch(r"((?:patches|details\.\d+)\.heads\.(\d))\.0\.weight", key):
            head, level, channels = found[1], int(found[2]), weights[key].shape[1]
            weights[f"{head}.mean"] = torch.zeros(channels)
            weights[f"{head}.scale"] = torch.full((channels,), (size >> level + 1) * (channels / sums[level]) ** 0.5)
