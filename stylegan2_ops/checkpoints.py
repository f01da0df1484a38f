"""Other people's StyleGAN2 checkpoints, turned into weights under pir.py's names, and back into rosinality's layout."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .containers import Record, as_tensor
from .files import UserError, reading, reason

NVIDIA = "https://nvlabs-fi-cdn.nvidia.com/stylegan2"
PUBLISHED = {
    "ffhq256": f"{NVIDIA}-ada-pytorch/pretrained/transfer-learning-source-nets/ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq1024": f"{NVIDIA}/networks/stylegan2-ffhq-config-f.pkl",
    "church256": f"{NVIDIA}/networks/stylegan2-church-config-f.pkl",
    "cat256": f"{NVIDIA}/networks/stylegan2-cat-config-f.pkl",
    "horse256": f"{NVIDIA}/networks/stylegan2-horse-config-f.pkl",
    "car512": f"{NVIDIA}/networks/stylegan2-car-config-f.pkl",
}
BLUR = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
KERNEL = torch.outer(torch.tensor(BLUR), torch.tensor(BLUR))
MAPPING_RATE = 0.01
WHOLE_BATCH = 1024  # as a minibatch group

# Options that change a network's mathematics, with the only value that pir.py's networks compute.
STANDARD = dict(use_noise=True, nonlinearity="lrelu", mapping_nonlinearity="lrelu", normalize_latents=True)
STANDARD |= dict(mbstd_num_features=1, use_spectral_norm=False, use_pagan=False, adaptive_dropout=0, score_max=1)

Weights = dict[str, Tensor]
Entries = dict[str, Any]  # a network's tensors under its format's names, and the options conv_clamp and group_size
Names = tuple[str, ...]  # of one tensor: in pir.py, in rosinality's layout, in NVIDIA's PyTorch one, in TensorFlow's


class Network(NamedTuple):
    """The arguments for pir.py's Generator or Discriminator, and its weights."""

    arguments: dict[str, Any]
    weights: Weights


def generator_names(levels: int = 10, depth: int = 32) -> Iterator[Names]:
    yield "const", "input.input", "synthesis.b4.const", "4x4/Const/const"
    yield "w_avg", "latent_avg", "mapping.w_avg", "dlatent_avg"
    for i in range(depth):
        for p in ("weight", "bias"):
            yield f"mapping.{i}.{p}", f"style.{i + 1}.{p}", f"mapping.fc{i}.{p}", f"Dense{i}/{p}"
    modulated = []
    for i in range(2 * levels - 1):
        n, ours, ros = 4 << (i + 1) // 2, f"convs.{i}", f"convs.{i - 1}" if i else "conv1"
        nv = f"synthesis.b{n}.conv{1 - i % 2}"
        tf = f"{n}x{n}/" + ("Conv0_up" if i % 2 else "Conv1" if i else "Conv")
        modulated.append((ours, ros, nv, tf))
        yield f"{ours}.bias", f"{ros}.activate.bias", f"{nv}.bias", f"{tf}/bias"
        yield f"{ours}.strength", f"{ros}.noise.weight", f"{nv}.noise_strength", f"{tf}/noise_strength"
        yield f"{ours}.noise", f"noises.noise_{i}", f"{nv}.noise_const", f"noise{i}"
    for i in range(levels):
        n, ours, ros = 4 << i, f"to_rgbs.{i}", f"to_rgbs.{i - 1}" if i else "to_rgb1"
        modulated.append((ours, ros, f"synthesis.b{n}.torgb", f"{n}x{n}/ToRGB"))
        yield f"{ours}.bias", f"{ros}.bias", f"synthesis.b{n}.torgb.bias", f"{n}x{n}/ToRGB/bias"
    for ours, ros, nv, tf in modulated:
        yield f"{ours}.weight", f"{ros}.conv.weight", f"{nv}.weight", f"{tf}/weight"
        for p in ("weight", "bias"):
            yield f"{ours}.affine.{p}", f"{ros}.conv.modulation.{p}", f"{nv}.affine.{p}", f"{tf}/mod_{p}"


def discriminator_names(size: int) -> Iterator[Names]:
    for p, at in (("weight", 0), ("bias", 1)):  # rosinality numbers the parts of a layer
        yield f"from_rgb.{p}", f"convs.0.{at}.{p}", f"b{size}.fromrgb.{p}", f"{size}x{size}/FromRGB/{p}"
        for i in range(size.bit_length() - 3):
            n, ours, ros = size >> i, f"blocks.{i}", f"convs.{i + 1}"
            yield f"{ours}.conv1.{p}", f"{ros}.conv1.{at}.{p}", f"b{n}.conv0.{p}", f"{n}x{n}/Conv0/{p}"
            yield f"{ours}.conv2.{p}", f"{ros}.conv2.{at + 1}.{p}", f"b{n}.conv1.{p}", f"{n}x{n}/Conv1_down/{p}"
            yield f"{ours}.skip.{p}", f"{ros}.skip.1.{p}", f"b{n}.skip.{p}", f"{n}x{n}/Skip/{p}"
        yield f"conv.{p}", f"final_conv.{at}.{p}", f"b4.conv.{p}", f"4x4/Conv/{p}"
        yield f"dense.{p}", f"final_linear.0.{p}", f"b4.fc.{p}", f"4x4/Dense0/{p}"
        yield f"out.{p}", f"final_linear.1.{p}", f"b4.out.{p}", f"Output/{p}"


def require(options: dict[str, Any], standard: dict[str, Any]) -> None:
    for name, value in standard.items():
        if options.get(name, value) != value:
            raise UserError(f"its option {name} is {options[name]!r}; PIR computes only {value!r}")


def state_of(network: Any) -> dict[str, Any]:
    """A pickled object's attributes. NVIDIA's torch modules wrap theirs, together with their source code."""
    match getattr(network, "state", None), getattr(network, "args", None):
        case (dict() as state, _) | (_, [{"state": dict() as state}]):
            return state
    return {}


def module_entries(module: Record, architecture: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """From a pickled torch module."""
    state = state_of(module)
    require(state, STANDARD | {"architecture": architecture})
    if ("weight_gain" in state or "use_noise" in state) and "embed" not in path:  # one of NVIDIA's layers
        require(state, {"activation": "linear" if path.endswith(("affine.", "skip.", "out.")) else "lrelu"})
    usual = MAPPING_RATE if path.startswith(("mapping.fc", "style.")) else 1
    rate = state.get("bias_gain", state.get("lr_mul", usual)) / usual
    for key, x in (state["_parameters"] | state["_buffers"]).items():
        if x is not None:
            yield path + key, x if rate == 1 else x * rate  # a rate only scales the stored numbers
    if state.get("conv_clamp") is not None:
        yield "conv_clamp", state["conv_clamp"]
    if "group_size" in state:
        yield "group_size", state["group_size"] or WHOLE_BATCH
    for name, child in state["_modules"].items():
        yield from module_entries(child, architecture, f"{path}{name}.") if child is not None else ()


def tensorflow_entries(network: Record, architecture: str) -> Iterator[tuple[str, Any]]:
    """From one of NVIDIA's TensorFlow networks, with each tensor turned to torch's order."""
    options = network.state["static_kwargs"]
    if network.state["version"] < 4:
        raise UserError("this is a StyleGAN1 or an older model; PIR needs a StyleGAN2")
    require(options, STANDARD | {"architecture": architecture})
    if "resample_kernel" in options:
        taps = torch.tensor(options["resample_kernel"] or [1]).float()
        yield "resample_kernel", torch.outer(taps, taps) if taps.ndim == 1 else taps
    if options.get("conv_clamp") is not None:
        yield "conv_clamp", options["conv_clamp"]
    if architecture == "resnet":  # StyleGAN2's own default is 4, and ADA's (version 5) the whole batch
        yield "group_size", options.get("mbstd_group_size", 4 if network.state["version"] == 4 else None) or WHOLE_BATCH
    for key, array in network.state["variables"]:
        if "/" not in key and not key.startswith(("noise", "dlatent_avg")):
            continue  # part of no layer: a counter, such as `lod`
        x = as_tensor(array)
        if key.endswith("weight") and x.ndim > 1:
            x = x.T if x.ndim == 2 else x.permute(3, 2, 0, 1)
        if key.startswith("Dense"):
            x = x * (options.get("mapping_lrmul", MAPPING_RATE) / MAPPING_RATE)
        yield key, x.flip(2, 3) if key.endswith("Conv0_up/weight") else x + 1 if key.endswith("mod_bias") else x
    for component in network.state.get("components", {}).values():
        yield from tensorflow_entries(component, architecture)


def entries(network: Any, architecture: str) -> Entries:
    if "variables" in state_of(network):
        network = dict(tensorflow_entries(network, architecture))
    elif "_modules" in state_of(network):
        network = dict(module_entries(network, architecture))
    return {str(key).removeprefix("module."): x for key, x in network.items()} if isinstance(network, dict) else {}


def member(content: dict[Any, Any], *names: str) -> Any:
    """The first of these that a file has, under a key of its own or as the start of several keys."""
    for name in names:
        if content.get(name) is not None:
            return content[name]
        if part := {key.removeprefix(f"{name}."): x for key, x in content.items() if str(key).startswith(f"{name}.")}:
            return part
    return None


def split(content: Any) -> tuple[Entries, Entries]:
    """The averaged generator's entries, and the discriminator's if there is one."""
    if isinstance(content, tuple | list) and len(content) >= 3:  # TensorFlow's G, D and Gs
        content = {"D": content[1], "G_ema": content[2]}
    if not isinstance(content, dict):
        return {}, {}
    networks = content.get("state_dict", content)  # e4e and pSp call theirs the decoder
    generator = member(networks, "G_ema", "g_ema", "G", "g", "decoder")
    g = entries(networks if generator is None else generator, "skip") | content.get("g_options", {})
    d = entries(member(networks, "D", "d"), "resnet")
    if content.get("latent_avg") is not None:
        g["latent_avg"] = torch.atleast_2d(as_tensor(content["latent_avg"]))[0]
    return g, d and d | content.get("d_options", {})


def rename(entries: Entries, table: Iterable[Names]) -> Weights:
    ours = {name: row[0] for row in table for name in row[1:]}
    weights = {}
    for key, x in entries.items():
        if key in ours:
            weights[ours[key]] = as_tensor(x)
        elif not key.endswith(("kernel", "resample_filter")):
            raise UserError(f"it holds {key}, which is no part of a standard StyleGAN2")
        elif x.shape != KERNEL.shape or not torch.allclose(x.float() / x.sum(), KERNEL):
            raise UserError(f"its {key} is not StyleGAN2's blur filter [1, 3, 3, 1]")
    return weights


def generator(g: Entries) -> Network:
    clamp = float(g.pop("conv_clamp", math.inf))
    const = next((g[name] for name in next(generator_names())[1:] if name in g), None)
    if const is None:
        raise UserError("there is no StyleGAN2 generator in it")
    if const.shape[-2:] != (4, 4):
        raise UserError(f"it starts from {tuple(const.shape[-2:])} pixels; PIR needs a square model that starts from 4")
    weights = rename(g, generator_names())
    if (colours := weights.get("to_rgbs.0.bias", torch.ones(3)).numel()) != 3:
        kind = {1: "grey", 4: "RGBA"}.get(colours, f"{colours}-channel")
        raise UserError(f"it draws {kind} images; PIR needs an RGB model")
    mapping = [weights[key].shape for i in range(32) if (key := f"mapping.{i}.weight") in weights]
    channels = [len(weights[key]) for i in range(10) if (key := f"convs.{2 * i}.bias") in weights]
    if len(channels) < 3 or not mapping:
        raise UserError("PIR needs a model with a mapping network, and images of 16 px or more")
    rng = torch.Generator().manual_seed(0)  # for files without noise maps
    sizes = (4 << (i + 1) // 2 for i in range(2 * len(channels) - 1))
    noise = {f"convs.{i}.noise": torch.randn(1, 1, n, n, generator=rng) for i, n in enumerate(sizes)}
    widths = [mapping[0][1], *(shape[0] for shape in mapping)]
    return Network(dict(widths=widths, channels=channels, clamp=clamp), noise | weights)


def discriminator(d: Entries) -> Network:
    group, clamp = min(max(int(d.pop("group_size", 4)), 1), WHOLE_BATCH), float(d.pop("conv_clamp", math.inf))
    blocks = sum("skip" in key.lower() and key.endswith("weight") for key in d)
    if not blocks:
        raise UserError("its discriminator has no skip branches; PIR needs the residual kind")
    weights = rename(d, discriminator_names(4 << blocks))
    layers = ["conv", *(f"blocks.{i}.conv1" for i in reversed(range(blocks)))]
    channels = [len(weights[f"{layer}.weight"]) for layer in layers]
    return Network(dict(channels=channels, group=group, clamp=clamp), weights)


def networks(content: Any) -> tuple[Network, Network | None]:
    """The generator in a file's content, and its discriminator if it has one."""
    g, d = split(content)
    for kind, marks in {
        "a StyleGAN3": ["synthesis.input.freqs"],
        "a StyleGAN1, or grows progressively as that does": ["StyleMod", "RGB_lod", "g_synthesis.", "progression."],
        "a class-conditional model": ["mapping.embed", "LabelConcat", "LabelEmbed"],
    }.items():
        if any(mark in key for key in g | d for mark in marks):
            raise UserError(f"this is {kind}; PIR needs an unconditional StyleGAN2")
    return generator(g), discriminator(d) if d else None


def fill(network: nn.Module, weights: Weights) -> None:
    """Give a network on the meta device exactly these weights. Formats may differ in axes of length 1."""
    shapes = {key: x.shape for key, x in network.state_dict().items()}
    for key in sorted(shapes.keys() | weights.keys()):
        name = f"the {type(network).__name__.lower()}'s {key}"
        if key not in shapes or key not in weights:
            raise UserError(f"{name} is {'missing' if key in shapes else 'left over'}")
        if [n for n in weights[key].shape if n != 1] != [n for n in shapes[key] if n != 1]:
            raise UserError(f"{name} has shape {tuple(weights[key].shape)}, not {tuple(shapes[key])}")
    if sum(map(math.prod, shapes.values())) > 1e9:
        raise UserError("it has more than a billion weights in one network")
    weights = {key: x.reshape(shapes[key]).float().contiguous() for key, x in weights.items()}
    if not all_finite(weights.values()):
        raise UserError("some of its weights are not finite")
    network.load_state_dict(weights, assign=True)
    network.eval()


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(torch.stack([x.sum() for x in tensors]).isfinite().all())


def in_rosinalitys_names(network: nn.Module, table: Iterable[Names]) -> Weights:
    weights = network.state_dict()
    return {row[1]: weights[row[0]].cpu().contiguous() for row in table if row[0] in weights}


def export(G: Any, D: Any = None) -> dict[str, Any]:
    """pir.py's networks in rosinality's layout, and beside them the options that it has no place for."""
    g = in_rosinalitys_names(G, generator_names())
    g = {key: x[None] if key.endswith(".conv.weight") else x for key, x in g.items() if key != "latent_avg"}
    for i in range(len(G.channels) - 1):
        g[f"convs.{2 * i}.conv.blur.kernel"], g[f"to_rgbs.{i}.upsample.kernel"] = 4 * KERNEL, 4 * KERNEL
    content = {"g_ema": g, "latent_avg": G.mean_w().cpu(), "g_options": {"conv_clamp": G.clamp}}
    if D is None:
        return content
    d = in_rosinalitys_names(D, discriminator_names(D.size))
    for i in range(len(D.blocks)):
        d[f"convs.{i + 1}.conv2.0.kernel"], d[f"convs.{i + 1}.skip.0.kernel"] = KERNEL.clone(), KERNEL.clone()
    return content | {"d": d, "d_options": {"conv_clamp": D.clamp, "group_size": D.group}}


def locate(source: str | Path, check: Callable[[Path], Any]) -> Path:
    """The file for a path, URL or published name. A download enters torch's cache only if it passes the check."""
    url = PUBLISHED.get(str(source), str(source))
    if not url.startswith(("http://", "https://")) or (str(source) in PUBLISHED and os.path.isfile(source)):
        return Path(source).expanduser()
    path = Path(torch.hub.get_dir(), "checkpoints", f"pir-{hashlib.sha256(url.encode()).hexdigest()[:16]}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # each command has its own
            partial = Path(folder, "download")
            try:
                torch.hub.download_url_to_file(url, str(partial), progress=os.isatty(2))
            except (OSError, HTTPException, ValueError) as error:
                raise UserError(f"{url}: the download failed ({reason(error)})") from error
            with reading(url):
                check(partial)
            partial.replace(path)
    return path


def pretrained(repo_id: str, revision: str, prefix: str = "") -> Weights:
    """Weights from huggingface.co, downloaded once."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    try:
        with safe_open(hf_hub_download(repo_id, "model.safetensors", revision=revision), "pt") as file:
            keys = file.keys()
            return {key.removeprefix(prefix): file.get_tensor(key).float() for key in keys if key.startswith(prefix)}
    except Exception as error:
        raise UserError(f"could not get {repo_id} from huggingface.co: {reason(error)}") from error
