"""Score a generator, with or without a large set of real pictures. bench/README.md defines the measures."""

import json
import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from stylegan2_ops.checkpoints import pretrained
from stylegan2_ops.devices import batch_size, choose_device, keep_freed_memory
from stylegan2_ops.files import UserError
from stylegan2_ops.options import one_line_errors, parse, setting
from stylegan2_ops.pictures import MAX_IMAGES, find_images, read_images, square, to_bytes, to_float, to_picture
from stylegan2_ops.runs import digest

INCEPTION = {"repo_id": "timm/inception_v3.tv_in1k", "revision": "393d84cc85c467d8fbc0dc81a65c04e87a32572c"}
DINOV2 = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
VARIETY, PAIRS = 1000, 200  # how many samples intra-LPIPS and the pairing take
Judge = Callable[[Tensor], Tensor]  # images in [-1, 1] to one row of features each


def inception(device: torch.device, weights_file: str = "") -> Judge:
    """FID's 2,048 features, with torchvision's weights or pytorch-fid's file."""
    if weights_file:
        from pytorch_fid import inception as fid

        with patch.object(fid, "load_state_dict_from_url", return_value=torch.load(weights_file, weights_only=True)):
            network = fid.fid_inception_v3()
    else:
        network = torchvision.models.inception_v3(init_weights=False, aux_logits=False)
        network.load_state_dict({k: x for k, x in pretrained(**INCEPTION).items() if "AuxLogits" not in k})
    network.fc = nn.Identity()
    network.eval().to(device, memory_format=torch.channels_last)
    return lambda x: network(pir.channels_last(fn.interpolate(x, 299, mode="bilinear"), torch.float32))


def dinov2(device: torch.device) -> Judge:
    """The class token at 224 px, as in Stein et al. 2023. Nothing in PIR or its source learns from this network."""
    from transformers import Dinov2Model  # slow to import

    network = Dinov2Model.from_pretrained(DINOV2[0], revision=DINOV2[1]).to(device)  # type: ignore[arg-type]
    normalise = torchvision.transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    resize = torchvision.transforms.Resize(224, torchvision.transforms.InterpolationMode.BICUBIC)
    return lambda x: network(normalise(resize(x / 2 + 0.5).clamp(0, 1))).pooler_output


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between Gaussians fitted to two sets of rows. Exact however few rows there are."""
    a, b = a.cpu().double(), b.cpu().double()  # a Mac's GPU has no float64
    means = (a.mean(0) - b.mean(0)).square().sum()
    a, b = ((x - x.mean(0)) / math.sqrt(len(x) - 1) for x in (a, b))
    if min(len(a), len(b)) > a.shape[1]:  # the same covariances from fewer rows
        a, b = torch.linalg.qr(a, "r").R, torch.linalg.qr(b, "r").R
    cross = a @ b.T
    gram = cross @ cross.T if len(a) < len(b) else cross.T @ cross
    nuclear_norm = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt().sum()
    return float(means + a.square().sum() + b.square().sum() - 2 * nuclear_norm)


def lpips_vectors(lpips: pir.LPIPS, images: Tensor) -> Tensor:
    """One row for each uint8 image. LPIPS is the squared distance between rows."""
    return torch.cat([pir.as_rows(lpips.features(pir.shrink(to_float(part), 256))) for part in images.split(10)])


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T).clamp(min=0)


def variety(lpips: pir.LPIPS, samples: Tensor, shots: Tensor) -> dict[str, float]:
    """The mean distance to the nearest training picture, and among the samples that share theirs."""
    centres = lpips_vectors(lpips, shots)
    parts = [squared_distances(lpips_vectors(lpips, x), centres) for x in samples.split(50)]
    distances, nearest = torch.cat(parts).min(1)
    means = []
    for cluster in range(len(shots)):
        members = samples[nearest == cluster][:50]
        if (n := len(members)) > 1:
            vectors = lpips_vectors(lpips, members)
            means.append(float(squared_distances(vectors, vectors).triu(1).sum()) / math.comb(n, 2))
    intra, deviation = (statistics.mean(means), statistics.pstdev(means)) if means else (math.nan, math.nan)
    return {"intra": intra, "intra_std": deviation, "nearest": float(distances.mean())}


def pairing(lpips: pir.LPIPS, adapted: Tensor, source: Tensor) -> float:
    """The share of adapted images whose nearest source image has the same latent. Compared at 64 px."""
    a, s = (lpips_vectors(lpips, pir.shrink(x.float(), 64)) for x in (adapted, source))
    similarity = fn.normalize(a - a.mean(0)) @ fn.normalize(s - s.mean(0)).T
    return float((similarity.argmax(1).cpu() == torch.arange(len(a))).float().mean())


def fit_probe(target: Tensor, source: Tensor) -> Callable[[Tensor], Tensor]:
    """Logistic regression with both classes weighed equally. It returns which rows it takes for the target."""
    mean = (target.mean(0) + source.mean(0)) / 2
    weight, bias = torch.zeros_like(mean, requires_grad=True), mean.new_zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def logits(x: Tensor) -> Tensor:
        return (x - mean) @ weight + bias

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = pir.L_D([logits(target)], True) + pir.L_D([logits(source)], False) + 0.01 * weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return lambda x: logits(x) > 0


@torch.no_grad()
def draw(generate: Callable[[Tensor], Tensor], z: Tensor, size: int) -> Tensor:
    """Images as `sample` would save them."""
    return torch.cat([to_bytes(generate(part)) for part in z.split(batch_size(size, z.device))])


class Scorer:
    """Holds what is known of one target domain. All images are uint8."""

    def __init__(
        self,
        real: Tensor | None,
        others: Tensor | None,
        device: torch.device,
        weights_file: str = "",
        rough: bool = False,
    ) -> None:
        self.device, self.rough, self.lpips = device, rough, pir.LPIPS().to(device)
        self.lpips.vgg.to(torch.bfloat16 if rough else torch.float32)
        self.real, self.probe = dict[str, Tensor](), None
        if real is None:
            return
        self.judges = {"fid": inception(device, weights_file), "dinov2": dinov2(device)}
        self.real = {name: self.features(name, real) for name in self.judges}
        if others is not None:  # the target may be a part of the source's domain, as babies are of faces
            known = {digest([image]) for image in real}
            others = others[[digest([image]) not in known for image in others]]
            self.probe = fit_probe(self.real["fid"], self.features("fid", others[:2000]))

    @torch.no_grad()
    def features(self, judge: str, images: Tensor) -> Tensor:
        parts = images.to(self.device).split(250 if self.device.type == "cuda" else 8)
        with torch.autocast(self.device.type, torch.bfloat16, self.rough):
            return torch.cat([self.judges[judge](to_float(part)) for part in parts]).float()

    @torch.no_grad()
    def __call__(self, samples: Tensor, shots: Tensor | None = None, sources: Tensor | None = None) -> dict[str, float]:
        """`sources` are the source generator's images for the first samples' latents."""
        samples = samples.to(self.device)
        features = {name: self.features(name, samples) for name in self.real}
        scores = {name: frechet_distance(features[name], real) for name, real in self.real.items()}
        if shots is not None:
            scores |= variety(self.lpips, samples[:VARIETY], shots.to(self.device))
            if self.real:
                scores["balance"] = 1000 * scores["intra"] / max(scores["fid"], 1e-9)
        if sources is not None:
            scores["pairing"] = pairing(self.lpips, samples[: len(sources)], sources.to(self.device))
        if self.probe:
            scores["in_domain"] = float(self.probe(features["fid"]).float().mean())
        return scores


def load_folder(folder: str, size: int) -> Tensor:
    return read_images(find_images(folder), size)


@dataclass(kw_only=True)
class ScoringOptions(pir.Options):
    real: str = setting("", "all the pictures of the target domain, for the two Fréchet distances")
    others: str = setting("", "real pictures of the source's domain, for the in-domain share")
    samples: int = setting(5000, "how many samples", low=2, high=MAX_IMAGES)
    inception: str = setting("", "pytorch-fid's weights file, in place of torchvision's weights")
    rough: bool = setting(False, "take features in bfloat16, which is faster where the hardware has it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.others and not self.real:
            raise UserError("--others needs --real")

    def scorer(self, size: int) -> Scorer:
        real, others = (load_folder(folder, size) if folder else None for folder in (self.real, self.others))
        if real is not None and len(real) < 2:
            raise UserError("--real needs two pictures or more")
        return Scorer(real, others, choose_device(self.device), self.inception, self.rough)


@dataclass(kw_only=True)
class Options(ScoringOptions):
    """Score the generator in --source. A measure is left out if its inputs are."""

    target: str = setting("", "the training pictures, for intra-cluster LPIPS and the distance to the nearest")
    original: str = setting("", "the checkpoint that it was adapted from, for the pairing; a generator.pt holds it")
    size: int = setting(0, "resize the samples to this size first, as the pictures are", high=2048)


def main(options: Options) -> None:
    keep_freed_memory()
    device = choose_device(options.device)
    G, G_S, _ = pir.load_result(options.source, 1, device)
    G_S = pir.load_networks(options.original)[0].to(device) if options.original else G_S
    if not (options.real or options.target or G_S):
        raise UserError("there is nothing to measure against; give --target, --original or --real")
    if G_S and G_S.z_dim != G.z_dim:
        raise UserError("--original must have the same latent size as --source")
    size = options.size or G.size
    shots = load_folder(options.target, size) if options.target else None
    count = options.samples if options.real else min(options.samples, VARIETY if options.target else PAIRS)
    scorer, z = options.scorer(size), pir.fixed_latents(G, count)

    def images(G: pir.Generator, z: Tensor) -> Tensor:
        drawn = draw(G, z, G.size)
        return drawn if size == G.size else torch.stack([square(to_picture(to_float(x)), size) for x in drawn])

    scores = scorer(images(G, z), shots, images(G_S, z[:PAIRS]) if G_S else None)
    print(json.dumps({name: round(value, 3) for name, value in scores.items()}))


if __name__ == "__main__":
    with one_line_errors():
        main(Options(**parse(Options, sys.argv[1:])))
