"""Make data/sketches: ten faces that ffhq.pt generates, drawn stroke by stroke as if with a pencil."""

import math
import sys
from dataclasses import MISSING, dataclass

import torch
from torch import Tensor
from torch.nn import functional as fn
from torchvision.transforms.functional import gaussian_blur

import pir
from stylegan2_ops.files import new_files
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import write_images

SIZE = 256  # a place or a direction on the page is the complex number x + iy
SEED, SITTERS = 1, (206, 96, 90, 113, 311, 147, 27, 56, 169, 287)  # picked for their range, and plain backgrounds


@dataclass(kw_only=True)
class Options(pir.Options):
    """Draw some of the faces that --source generates."""

    out: str = setting(MISSING, "the folder for the drawings")


def blur(x: Tensor, sigma: float) -> Tensor:
    return gaussian_blur(x[None], 2 * math.ceil(3 * sigma) + 1, sigma)[0]


def slope(x: Tensor) -> Tensor:
    down, across = torch.gradient(x)
    return torch.complex(across, down)


def flow(grey: Tensor, sigma: float) -> Tensor:
    """The direction along the edges nearby. Squaring a slope makes both sides of a line agree."""
    squares = slope(blur(grey, 1)).square()
    return (-torch.complex(blur(squares.real, sigma), blur(squares.imag, sigma))).sqrt().sgn()


def strokes(chance: Tensor, pressure: Tensor, directions: Tensor, length: int, stiffness: float) -> Tensor:
    """Each pixel begins a stroke with this chance, which follows the directions both ways and tapers at its ends."""
    luck, reach, force, slip = torch.rand(4, SIZE, SIZE)
    begun = luck < chance
    rows, columns = begun.nonzero().T
    reach, force, slip = length * (0.4 + 0.6 * reach[begun]), 0.5 + force[begun], (0.3j * (slip[begun] - 0.5)).exp()
    page = torch.zeros(2 * SIZE, 2 * SIZE)
    for way in (1, -1):
        place, heading = torch.complex(columns + 0.5, rows + 0.5), way * directions[begun] * slip
        for gone in torch.arange(0.25, length, 0.5):
            x, y = (2 * torch.view_as_real(place)).long().clamp(0, 2 * SIZE - 1).T
            graphite = force * (1 - (gone / reach) ** 2).clamp(min=0) * pressure[y // 2, x // 2]
            page.index_put_((y, x), graphite, accumulate=True)
            wanted = directions[y // 2, x // 2] * slip
            heading = (stiffness * heading + wanted * (wanted * heading.conj()).real.sign()).sgn()
            place = place + heading / 2
    return 2 * fn.avg_pool2d(blur(page, 0.7)[None], 2)[0]


def sitter(face: Tensor) -> Tensor:
    """1 on the person. The background is what can be reached from the upper sides without crossing an edge."""
    smooth = torch.stack([slope(blur(channel, 2)).abs() for channel in face]).amax(0) < 0.008
    outside = torch.zeros(SIZE, SIZE)
    outside[: SIZE // 2, [4, -5]] = 1
    for _ in range(SIZE):
        outside = fn.max_pool2d(outside[None], 3, 1, 1)[0] * smooth
    across = torch.linspace(-1, 1, SIZE)
    vignette = (9 * (1 - (across / 0.9).abs() ** 3 - (across[:, None] / 1.05).abs() ** 4)).sigmoid()
    outside = -fn.max_pool2d(-fn.max_pool2d(outside[None], 15, 1, 7), 13, 1, 6)[0]  # with its own thin marks
    return vignette * (1 - blur(outside, 2)).clamp(min=0)


def pencil(face: Tensor) -> Tensor:
    face = fn.interpolate(face[None] / 2 + 0.5, SIZE, mode="bicubic")[0].clamp(0, 1)
    grey, person = face.mean(0) + 0.1, sitter(face)
    grey = grey / grey[SIZE // 2 : SIZE * 2 // 3, SIZE // 3 : SIZE * 2 // 3].quantile(0.6)  # the skin is 1
    lines = person * (5 * (1 - blur(grey, 1) / blur(grey, 3)) - 0.08).clamp(0, 1)
    dark = person * (2.4 * (0.78 - blur(grey, 1))).clamp(0, 1)
    shade = person * (3 * (1.03 - blur(grey, 2.5))).clamp(0, 1)
    diagonal = torch.full((SIZE, SIZE), 0.55 - 0.83j)

    graphite = strokes(0.2 * lines, 0.4 * blur(lines, 1).sqrt(), flow(grey, 2), length=14, stiffness=2)  # outlines
    graphite += strokes(0.05 * dark, 0.65 * dark, flow(grey, 7), length=30, stiffness=12)  # hair
    graphite += strokes(0.025 * shade, 0.2 * shade.sqrt(), diagonal, length=20, stiffness=50)  # hatching
    spots = person * (4 * (0.85 - blur(grey, 0.8) / blur(grey, 7))).clamp(0, 1)
    graphite += 1.5 * spots * dark.sqrt() + 0.16 * blur(shade, 2) + 0.3 * dark  # irises and lashes, and a smudge
    tooth = 1 + 0.5 * blur(torch.randn(SIZE, SIZE), 0.6)  # of the paper
    return (1.72 * (-graphite * tooth.clamp(min=0)).exp() - 0.82).expand(3, -1, -1)


@torch.no_grad()
def main(options: Options) -> None:
    G, _ = pir.load_networks(options.source)
    faces = G(pir.fixed_latents(G, max(SITTERS) + 1, SEED)[list(SITTERS)], truncation=0.7)
    torch.manual_seed(0)
    drawings = torch.stack([pencil(face) for face in faces])
    write_images([drawings], new_files(options.out, [f"{i}.png" for i in range(len(faces))]))


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
