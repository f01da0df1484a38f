"""A study's scores as Markdown tables, with the default's margins over its rivals."""

import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image, ImageDraw

Scores = dict[str, float]
Stop = list[Scores]  # one method at one step: the scores of each seed
Clock = list[tuple[int, float]]  # the seconds after which a method reached some steps
PAIRED = 0.9
DISTANCES = {"fid": "FID", "dinov2": "DINOv2"}
COLUMNS = {  # with their digits
    "steps": ("Steps", 0),
    "seconds": ("Seconds", 0),
    "fid": ("FID", 1),
    "dinov2": ("DINOv2", 0),
    "intra": ("Intra-LPIPS", 3),
    "nearest": ("Nearest", 3),
    "pairing": ("Pairing", 2),
    "in_domain": ("In-domain", 2),
}


def mean(stop: Stop, key: str) -> float:
    return statistics.mean([row[key] for row in stop if key in row] or [math.nan])


def timed(clock: Clock | None, steps: float) -> Scores:
    """The seconds to this step, by the line through the two readings that are nearest before it."""
    if not clock:
        return {}
    (a, start), (b, end) = [(0, 0.0), *(reading for reading in clock if reading[0] <= steps)][-2:]
    return {"seconds": end + (steps - b) * (end - start) / (b - a)}


def paired(curve: Iterable[Stop]) -> list[Stop]:
    return [stop for stop in curve if mean(stop, "pairing") >= PAIRED]


def best(curve: Iterable[Stop], key: str = "fid") -> Stop:
    return min(curve, key=lambda stop: mean(stop, key))


def strongest(curves: dict[str, list[Stop]], key: str = "fid") -> tuple[str, Stop] | None:
    """The method and step with the least distance, among those that pair if any does."""
    stops = [(name, stop) for name, curve in curves.items() for stop in curve]
    return min(stops, key=lambda item: (not paired([item[1]]), mean(item[1], key)), default=None)


def last_best(curve: list[Stop]) -> float:
    """The later of a method's best steps by the two distances, while it pairs."""
    return max(mean(best(paired(curve) or curve, key), "steps") for key in DISTANCES)


def chosen(curve: list[Stop]) -> Iterator[tuple[str, Stop]]:
    """A method at its best step, and if that does not pair, at its best that does."""
    yield "", best(curve)
    if not paired([best(curve)]) and paired(curve):
        yield ", while it pairs", best(paired(curve))


def table(rows: list[tuple[str, Stop]]) -> str:
    def cell(stop: Stop, key: str) -> str:
        values, digits = [row[key] for row in stop if key in row], COLUMNS[key][1]
        spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 and key in DISTANCES else ""
        return f"{mean(stop, key):.{digits}f}{spread}" if values else ""

    keys = [key for key in COLUMNS if any(key in row for _, stop in rows for row in stop)]
    lines = [["Method", "Seeds", *(COLUMNS[key][0] for key in keys)], ["---"] * (2 + len(keys))]
    lines += [[label, str(len(stop)), *(cell(stop, key) for key in keys)] for label, stop in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def margins(default: Stop, curves: dict[str, list[Stop]]) -> Iterator[str]:
    """For each distance, the default against whichever of these methods is strongest by it."""
    for key, label in DISTANCES.items():
        if found := strongest(curves, key):
            name, stop = found
            change, time = (mean(default, k) / mean(stop, k) for k in (key, "seconds"))
            rival = f"{name} at step {mean(stop, 'steps'):.0f}" + ("" if paired([stop]) else ", which does not pair")
            timed = "" if math.isnan(time) else f", in {time:.2f} times its time"
            yield f"- {label}: {abs(1 - change):.0%} {'below' if change < 1 else 'ABOVE'} {rival}{timed}."


def labelled(rows: list[tuple[str, Path]]) -> Image.Image:
    pictures = [Image.open(path).convert("RGB") for _, path in rows]
    width, height = pictures[0].size
    sheet = Image.new("RGB", (300 + width, height * len(rows)), "white")
    for i, ((label, _), picture) in enumerate(zip(rows, pictures, strict=True)):
        sheet.paste(picture, (300, i * height))
        ImageDraw.Draw(sheet).text((4, (i + 0.5) * height), label, "black", anchor="lm", font_size=12)
    return sheet
