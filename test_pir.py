"""Tests of pir.py and stylegan2_ops. With a GPU, the kernels' tests run on it; without, on the host."""

import argparse
import copy
import ctypes
import hashlib
import http.server
import io
import math
import multiprocessing
import os
import pickle
import random
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path, PureWindowsPath

import lpips
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageCms, ImageOps
from torch.nn import functional as fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pir
import stylegan2_ops
from stylegan2_ops import checkpoints, conv2d, formats, fused_bias_act, kernels, launcher, pictures, runs, upfirdn2d
from stylegan2_ops.replay import Stepper

ROOT = Path(pir.__file__).parent
SCRIPT = [sys.executable, pir.__file__]
GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


pretrained_once = cache(checkpoints.pretrained)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(checkpoints, "pretrained", pretrained_once)


def assert_near(actual, expected, tolerance):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


# ======================================================================================================================
# stylegan2_ops
# ======================================================================================================================

HOST_SHIM = """
#include <math.h>
#include <string.h>
#include <utility>
#define __global__
#define __device__
#define __launch_bounds__(n)
static struct { unsigned x; } blockIdx, threadIdx;
static float __uint_as_float(unsigned u) { float f; memcpy(&f, &u, 4); return f; }
static unsigned __float_as_uint(float f) { unsigned u; memcpy(&u, &f, 4); return u; }
%s
template <typename... A, size_t... I> void call(void (*f)(A...), void** a, std::index_sequence<I...>) {
    f(*(A*)a[I]...);
}
template <typename... A> void call(void (*f)(A...), void** a) { call(f, a, std::index_sequence_for<A...>()); }
extern "C" void launch(int threads, void** arguments) {
    for (blockIdx.x = 0; blockIdx.x * THREADS < threads; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) call(kernel, arguments);
}
"""


@pytest.fixture(params=["plain", "kernels"])
def device(request, monkeypatch, tmp_path):
    """Where to put tensors so that the ops use one implementation or the other."""
    if request.param == "plain":
        return "cpu"
    if GPU:
        assert stylegan2_ops.backend(torch.device("cuda", 0)) == "CUDA kernels"
        return "cuda"
    if not shutil.which("g++"):
        pytest.skip("needs a GPU or g++")

    def build_for_host(device, **constants):
        library = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=HOST_SHIM % launcher.source(constants), text=True, check=True)

        def launch(threads, *arguments):
            values = launcher.c_values(arguments)
            ctypes.CDLL(library).launch(threads, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)))

        return launch

    monkeypatch.setattr(launcher, "build", build_for_host)
    monkeypatch.setattr(kernels, "obstacle", lambda device: None)
    return "cpu"


def derivatives(function, *inputs):
    """The value, the first derivatives, and the derivatives of a penalty on those."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y).requires_grad_()
    first = torch.autograd.grad((y * weights).square().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.float().square().mean() for g in first), [*inputs, weights])
    return y, *first, *second


def compare(function, definition, inputs, device, dtype=torch.float32):
    inputs = [x.to(dtype) for x in inputs]
    actual = derivatives(function, *(x.to(device) for x in inputs))
    for a, e in zip(actual, derivatives(definition, *(x.double() for x in inputs)), strict=True):
        assert_near(a, e, max(4 * torch.finfo(dtype).eps, 1e-5))


def upfirdn_by_definition(x, taps, up, down, pad):
    for _ in range(2):
        x = torch.stack([x, *[torch.zeros_like(x)] * (up - 1)], -1).flatten(-2)
        x = (fn.pad(x, pad).unfold(-1, len(taps), down) @ x.new_tensor(taps[::-1])).transpose(2, 3)
    return x


LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("dtype", kernels.TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "clamp"), [((3, 16, 4, 6), math.inf), ((11, 5, 3, 7), 1.5), ((9, 8), math.inf)])
def test_bias_act(device, dtype, layout, shape, clamp):
    torch.manual_seed(0)
    x, bias = (torch.randint(-32, 32, s) / 16 for s in (shape, shape[1:2]))  # exact sums, so no side is in doubt
    x = x.contiguous(memory_format=layout) if x.ndim == 4 else x

    def definition(x, bias):
        return (fn.leaky_relu(x + bias.view(-1, *[1] * (x.ndim - 2)), 0.2) * 2**0.5).clamp(-clamp, clamp)

    compare(lambda x, b: fused_bias_act(x, b, clamp), definition, [x, bias + 1 / 32], device, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "shape", "arguments"),
    [
        *((dtype, (2, 16, 9, 9), (pir.BLUR, 1, 1, (1, 1))) for dtype in kernels.TYPES),
        (torch.bfloat16, (2, 8, 10, 6), (pir.BLUR, 1, 2, (1, 1))),
        (torch.float32, (3, 3, 5, 17), (pir.BLUR_UP, 2, 1, (2, 1))),
        (torch.float32, (1, 4, 7, 5), ((0.1, 0.2, 0.7), 3, 2, (-1, 4))),
    ],
)
def test_upfirdn2d(device, layout, dtype, shape, arguments):
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=layout)
    compare(lambda x: upfirdn2d(x, *arguments), lambda x: upfirdn_by_definition(x, *arguments), [x], device, dtype)


def test_ops_take_views_and_pass_on_nan(device):
    x, bias = torch.randn(2, 8, 9, 9).to(device), torch.zeros(8, device=device)
    for view in (x[:, :, 1:, ::2], x.flatten()[1:129].view(1, 8, 4, 4), x[:1].expand(3, -1, -1, -1)):
        assert_near(fused_bias_act(view, bias), fn.leaky_relu(view, 0.2) * 2**0.5, 1e-6)
        assert_near(upfirdn2d(view, pir.BLUR, pad=(1, 1)), upfirdn_by_definition(view, pir.BLUR, 1, 1, (1, 1)), 1e-6)
    assert fused_bias_act(x * math.nan, bias, clamp=256).isnan().all()


@pytest.mark.parametrize(("stride", "padding", "transposed"), [(1, 1, False), (2, 0, False), (2, 0, True)])
def test_conv2d(stride, padding, transposed):
    definition = fn.conv_transpose2d if transposed else fn.conv2d
    compare(
        lambda x, w: conv2d(x, w, stride, padding, transposed),
        lambda x, w: definition(x, w, None, stride, padding),
        [torch.randn(2, 4, 8, 7), torch.randn(4, 4, 3, 3)],
        "cpu",
    )


@pytest.mark.parametrize("device", ["kernels"], indirect=True)
def test_a_wrong_kernel_is_caught_before_use(device, monkeypatch):
    source = launcher.source
    monkeypatch.setattr(launcher, "source", lambda constants: source(constants).replace("LENGTH - 1 - (c", "(c"))
    with pytest.raises(RuntimeError, match="disagrees"):
        upfirdn2d(torch.zeros(1, 1, 8, 8, device=device), (0.25, 0.75))


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize("type_name", kernels.TYPES.values())
def test_nvrtc_compiles_both_kernels(capability, type_name):
    pytest.importorskip("cuda.bindings.nvrtc")
    for constants in (
        dict(KERNEL="BIAS_ACT", ROWS=8, PLANAR=0, GATED=1),
        dict(KERNEL="UPFIRDN2D", TAPS="0.25,0.75", UP=2, DOWN=1, PAD=1, TILE_H=4, TILE_W=2),
    ):
        assert launcher.compile_cubin(constants | {"TYPE": type_name, "LANES": 4}, capability).startswith(b"\x7fELF")


@needs_gpu
def test_plain_ops_take_over_without_nvrtc(monkeypatch):
    def missing(*_):
        raise ImportError("no NVRTC here")

    monkeypatch.setattr(launcher, "compile_cubin", missing)
    monkeypatch.setattr(kernels, "obstacle", kernels.obstacle.__wrapped__)
    monkeypatch.setattr(kernels, "_bias_act_variant", kernels._bias_act_variant.__wrapped__)
    x = torch.randn(2, 8, 4, 4, device="cuda")
    assert stylegan2_ops.backend(x.device) == "plain PyTorch ops (no NVRTC here)"
    assert_near(fused_bias_act(x, x.new_zeros(8)), fn.leaky_relu(x, 0.2) * 2**0.5, 1e-6)


# ======================================================================================================================
# A tiny source and target
# ======================================================================================================================


def tiny_networks(seed=0, clamp=math.inf, group=4):
    torch.manual_seed(seed)
    G, D = pir.Generator([12, 16, 16], [16, 8, 8], clamp).eval(), pir.Discriminator([16, 16, 8], group, clamp).eval()
    with torch.no_grad():
        for p in (*G.parameters(), *D.parameters()):
            p += 0.1 * torch.randn_like(p)  # no bias or noise strength stays at zero
        for layer in G.to_rgbs:
            layer.weight *= 0.2
    return G, D


def noise_picture(seed, size=(24, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, holding source.pt and three pictures in target/."""
    monkeypatch.chdir(tmp_path)
    torch.save(checkpoints.export(*tiny_networks()), "source.pt")
    Path("target").mkdir()
    for i in range(3):
        noise_picture(i).save(f"target/{i}.png")
    return tmp_path


QUICK = "--source source.pt --target target --device cpu --steps 2 --batch 2 --f-width 4"
QUICK += " --shift 0 --settle 0 --frame centre"


def command(line):
    pir.main(line.split())


def adapt(flags=""):
    command(f"{QUICK} {flags}")


def refusal(function, *arguments):
    with pytest.raises(SystemExit) as exit:
        function(*arguments)
    assert isinstance(exit.value.code, str) and "\n" not in exit.value.code
    return exit.value.code


def weights_of(out):
    return runs.digest(torch.load(f"{out}/state.pt", weights_only=True)["weights"].values())


def contents(out):
    return {path.name: path.read_bytes() for path in Path(out).glob("[!.]*")}


# ======================================================================================================================
# The method
# ======================================================================================================================


def trainer_for(recipe="fast", networks=tiny_networks, **changes):
    small = dict(device="cpu", precision="float32", batch=2, f_width=4, shift=0, settle=0)
    G, D = networks()
    images = torch.randint(256, (3, 3, G.size, G.size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return pir.Trainer(G, D, images, pir.Settings(recipe=recipe, source="", target="", **small | changes))


def large_networks(size=256):
    torch.manual_seed(0)
    channels = [4] * (size.bit_length() - 2)
    return pir.Generator([12, 16], channels), pir.Discriminator(channels)


RECIPES = ["fast", "paper"]
EVERYTHING = pir.Plan(True, True, scale=0, reconstruct=True, r1=True, path_length=True, steer=True)
THREE_STEPS = EVERYTHING._replace(r1=False, path_length=False, steer=False)


@pytest.fixture(scope="module")
def official_lpips():
    """The lpips package's own forward pass, on the same VGG16 weights."""
    with warnings.catch_warnings(action="ignore"):
        model = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    trunk = checkpoints.pretrained(**pir.VGG16, prefix="features.")
    model.net.load_state_dict({key: trunk[key.split(".", 1)[1]] for key in model.net.state_dict()})
    return model.requires_grad_(False)


def test_reconstruction_losses_and_gradients_equal_the_equations(official_lpips):
    trainer = trainer_for("paper")
    F, LPIPS = trainer.F.requires_grad_(), official_lpips
    x_S, x_T = torch.rand(2, 3, 3, 32, 32).mul(2).sub(1)
    x_T.requires_grad_()
    eq_1_2 = eq_5_8 = swapped = 0
    for s, t in zip(x_S[:, None], x_T[:, None], strict=True):
        eq_1_2 += (LPIPS(F(t, s), s) + LPIPS(F(s, t), t)).sum() / 3
        eq_5_8 += (LPIPS(F(t, s), s) + LPIPS(F(s, t), t) + LPIPS(F(s, s), s) + LPIPS(F(t, t), t)).sum() / 3
        swapped += (LPIPS(F(s, t), s) + LPIPS(F(t, s), t)).sum() / 3

    def gradients(loss):
        of_image, *of_F = torch.autograd.grad(loss, [x_T, *F.parameters()], retain_graph=True)
        return of_image, torch.cat([g.flatten() for g in of_F])

    S, T = trainer.look(x_S), trainer.look(x_T)
    for function, equation in ((pir.L_rec, eq_1_2), (pir.L_rec_prime, eq_5_8)):
        loss = function(F, trainer.lpips, S, T)
        assert_near(loss, equation, 1e-5)
        for ours, literal in zip(gradients(loss), gradients(equation), strict=True):
            assert_near(ours, literal, 1e-2)  # a few ReLUs fall on the other side
    with pytest.raises(AssertionError):
        assert_near(gradients(swapped)[0], gradients(eq_1_2)[0], 0.1)


def test_scaling_each_samples_weights_equals_scaling_its_activations(monkeypatch):
    (G, _), z, results = tiny_networks(), torch.randn(3, 12), []
    for large in (2**20, 0):
        monkeypatch.setattr(pir.StyledConv, "LARGE", large)
        results.append(derivatives(G, z))
    for a, b in zip(*results, strict=True):
        assert_near(a, b, 1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_adain_equals_its_definition(layout):
    x, style = torch.randn(2, 3, 5, 4).to(memory_format=layout).requires_grad_(), torch.randn(2, 6, requires_grad=True)
    ours = pir.instance_norm(x, style)
    defined = fn.instance_norm(x.contiguous()) * style[:, 3:, None, None] + style[:, :3, None, None]
    assert_near(ours, defined, 1e-5)
    direction = torch.randn(x.shape)
    for a, b in zip(*(torch.autograd.grad(y, (x, style), direction) for y in (ours, defined)), strict=True):
        assert_near(a, b, 1e-5)


def test_the_translator_takes_content_first_and_style_second():
    F, (a, b) = pir.Translator(4, 3), torch.rand(2, 1, 3, 32, 32)
    assert torch.equal(F(a, b), F.Dec(F.E_C(a), F.E_S(b)))
    assert not torch.allclose(F(a, b), F(a, -b)) and F.E_C(a).shape == (1, 16, 8, 8)
    assert sum(p.numel() for p in pir.Translator(64, 5).parameters()) == pytest.approx(9.8e6, rel=0.01)


def test_the_default_translator_starts_as_a_change_of_colours():
    content, grey = torch.rand(2, 3, 16, 16) * 2 - 1, torch.rand(2, 1, 16, 16).expand(-1, 3, -1, -1)
    F = pir.RecolouringTranslator(4, 3)
    assert_near(F(content, content), content, 1e-5)
    result = F(content, grey)
    assert_near(result.mean((2, 3)), grey.mean((2, 3)), 1e-5)
    assert result.std(1).mean() < 0.1 * content.std(1).mean()
    assert torch.corrcoef(torch.stack([result[0].mean(0).flatten(), content[0].mean(0).flatten()]))[0, 1] > 0.99


def test_adversarial_losses_equal_the_logistic_loss():
    real, fake = torch.randn(2, 4, 9)
    assert_near(pir.L_G([fake, real]), -fake.sigmoid().log().mean() - real.sigmoid().log().mean(), 1e-6)
    assert_near(pir.L_D([real], True), -real.sigmoid().log().mean(), 1e-6)
    assert_near(pir.L_D([fake], False), -(1 - fake.sigmoid()).log().mean(), 1e-6)


@pytest.mark.parametrize("k", [3, 5])
def test_the_up_convolution_equals_upsampling_then_convolving(k):
    up, x = pir.UpConv(3, 2, k, bias=False), torch.randn(2, 3, 5, 6)
    assert_near(up(x), fn.conv2d(fn.pad(fn.interpolate(x, scale_factor=2), [k // 2] * 4, "replicate"), up.weight), 1e-6)


def test_r1_is_the_squared_gradient_of_each_images_mean_logit():
    matrix = torch.randn(12, 5, requires_grad=True)
    penalty = pir.R1(lambda x: x.flatten(1) @ matrix, torch.randn(4, 3, 2, 2))
    assert_near(penalty, matrix.mean(1).square().sum(), 1e-6)
    assert_near(torch.autograd.grad(penalty, matrix)[0], 2 * matrix.mean(1, keepdim=True).expand(12, 5) / 5, 1e-6)


def test_path_length_equals_its_definition():
    G, _ = tiny_networks()
    styles, mean_length = G.styles(torch.randn(2, 12)), torch.tensor(0.1)
    torch.manual_seed(0)
    penalty = pir.path_length(G, styles, mean_length)
    torch.manual_seed(0)
    y = torch.randn_like(G.synthesise(styles)) / 16
    products = (torch.autograd.functional.vjp(G.synthesise, styles[[i]], y[[i]])[1] for i in range(2))
    lengths = torch.stack([(Jy.square().sum() / G.n_styles).sqrt() for Jy in products])
    assert_near(mean_length, 0.099 + 0.01 * lengths.mean(), 1e-5)
    assert_near(penalty, (lengths - mean_length).square().mean(), 1e-4)


def changes(trainer, action):
    before = copy.deepcopy(trainer.state_dict())
    action()
    return {key for key, x in trainer.state_dict().items() if not torch.equal(x, before[key])}


def networks_in(keys):
    return {key.partition(".")[0] for key in keys if "." in key}


def repeat_one_iteration(trainer, only, times=4):
    """The losses of the same iteration again and again, with small steps of some optimisers and none of the others."""
    for name, optimiser in trainer.optimisers.items():
        optimiser.param_groups[0]["lr"] = 3e-4 * (name in only)
    history = []
    for _ in range(times):
        torch.manual_seed(0)
        trainer.iterate(THREE_STEPS)
        history.append({name: float(x) for name, x in trainer.losses.items()})
    return history


@pytest.mark.parametrize("recipe", RECIPES)
def test_step_1_raises_the_pictures_logits_above_the_generated_images(recipe):
    trainer = trainer_for(recipe, f_steps=0, batch=4)
    real, fake = trainer.look(pictures.to_float(trainer.images)), trainer.look(trainer.G_ema(torch.randn(8, 12)))

    def margins():
        pairs = zip(trainer.judge(THREE_STEPS, real), trainer.judge(THREE_STEPS, fake), strict=True)
        return torch.stack([a.mean() - b.mean() for a, b in pairs])

    before = margins()
    assert networks_in(changes(trainer, lambda: repeat_one_iteration(trainer, ["D", "patches"]))) == {"D", "patches"}
    assert (margins() > before).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("loss", ["G", "rec"])
def test_step_2_lowers_each_term_of_eq_3(recipe, loss, monkeypatch):
    trainer = trainer_for(recipe, f_steps=0, lambda1=float(loss == "rec"))
    if loss == "rec":
        monkeypatch.setattr(pir, "L_G", lambda logits: 0 * logits[0].sum())
    trainer.G_T.const += 0.5 * torch.randn_like(trainer.G_T.const)  # so that there is content to win back
    history = []
    moved = changes(trainer, lambda: history.extend(repeat_one_iteration(trainer, ["G"])))
    assert networks_in(moved) == {"G_T", "G_ema"}
    assert 0 < history[-1][loss] < history[0][loss]


@pytest.mark.parametrize("recipe", RECIPES)
def test_step_3_lowers_the_translators_loss(recipe):
    trainer, history = trainer_for(recipe, f_steps=1), []
    trainer.G_T.const += 0.5 * torch.randn_like(trainer.G_T.const)
    moved = changes(trainer, lambda: history.extend(repeat_one_iteration(trainer, ["F"])))
    assert networks_in(moved) - {"G_ema"} == {"F"}
    assert history[-1]["F"] < history[0]["F"]
    assert all(p.grad is None and not p.requires_grad for p in trainer.parameters())


@pytest.mark.parametrize("recipe", RECIPES)
def test_bfloat16_gives_nearly_float32s_losses(recipe):
    losses = []
    for precision in ("float32", "bfloat16"):
        trainer = trainer_for(recipe, precision=precision, batch=1, f_steps=1)
        trainer.G_T.const += 0.5 * torch.randn_like(trainer.G_T.const)
        trainer.iterate(THREE_STEPS)
        losses.append([float(trainer.losses[name]) for name in ("D", "G", "rec", "F")])
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and losses[1] != losses[0]


def test_every_head_standardises_the_features_of_the_pictures_and_the_source():
    images = pictures.read_images(pictures.find_images(ROOT / "data/sketches"), 128)
    trainer, inputs = bundled_trainer(lambda _: images), []
    x = torch.cat([pictures.to_float(images), trainer.G_S(torch.randn(4, trainer.G_S.z_dim))])
    trainer.settings.view = 64
    for head in (module for module in trainer.modules() if isinstance(module, pir.Head)):
        head[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    trainer.judge(trainer.plan(1), trainer.look(x, crop=pir.random_crop(128, 64, len(x), x.device)))
    assert len(inputs) == 4 + 3
    for layer in inputs:
        assert layer.mean((0, 2, 3)).abs().median() < 0.2 and 0.8 < layer.std((0, 2, 3)).quantile(0.75) < 1.2


def test_the_result_is_a_running_average():
    trainer = trainer_for(average=0.75)
    trainer.iterate(trainer.plan(2))
    assert_near(trainer.G_ema.const - trainer.G_S.const, (trainer.G_T.const - trainer.G_S.const) / 4, 1e-3)
    assert not torch.equal(trainer.G_T.const, trainer.G_S.const)


@pytest.mark.parametrize(("term", "network"), [("r1", "D"), ("path_length", "G_T")])
def test_each_regulariser_alone_moves_its_network(monkeypatch, term, network):
    monkeypatch.setattr(pir, "L_D", lambda logits, real: 0 * logits[0].sum())
    monkeypatch.setattr(pir, "L_G", lambda logits: 0 * logits[0].sum())
    for weight in (0, 1):
        trainer = trainer_for("paper", f_steps=0, **{"r1": 0, "path_length": 0, "lambda1": 0, term: weight})
        moved = networks_in(changes(trainer, partial(trainer.iterate, trainer.plan(0))))
        assert moved & {"D", "G_T"} == ({network} if weight else set())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_pair_shares_its_latents_and_the_papers_steps_draw_their_own(recipe):
    trainer = trainer_for(recipe).eval()  # the stored noise maps, so that equal latents give equal images
    _, fake, pair = trainer.batches(THREE_STEPS)
    (S, T), again = pair(), pair()
    assert_near(T.images, S.images, 1e-4)
    assert torch.equal(again[1].images, T.images) == torch.equal(fake().images, T.images) == (recipe == "fast")


def test_the_papers_schedule_and_anchors():
    trainer = trainer_for("paper", batch=8)
    plans = [trainer.plan(step) for step in range(16)]
    assert [sum(column) for column in zip(*plans, strict=True)] == [4, 12, 0, 16, 1, 4, 1]
    anchored, free = (torch.cdist(trainer.latents(plan), trainer.anchors).amin(1) for plan in plans[:2])
    assert 0 < anchored.min() < anchored.max() < 1 < free.min()


def test_l_rec_and_the_likeness_are_the_same_for_images_and_their_enlargements():
    trainer, (x_S, x_T), results = trainer_for(), torch.rand(2, 2, 3, 64, 64), []
    trainer.F.to_rgb.weight.normal_(0, 0.05)
    for size in (64, 256, 1024):
        S, T = (trainer.look(fn.interpolate(x, size)) for x in (x_S, (x_S + x_T) / 2))
        results.append([float(trainer.content_loss(S, T)), float(pir.likeness(S, T))])
    assert min(results[0]) > 0.05
    assert results[1] == pytest.approx(results[0], rel=1e-4) and results[2] == pytest.approx(results[0], rel=1e-4)


def test_the_paper_recipe_judges_at_full_size_and_reconstructs_at_256_px():
    trainer = trainer_for("paper", partial(large_networks, 512))
    batch = trainer.look(torch.rand(1, 3, 512, 512), features=False)
    assert (trainer.D.size, batch.view.shape[-1], batch.images.shape[-1], trainer.plan(0).scale) == (512, 512, 256, 0)


def test_crops_are_cut_from_the_same_places_and_reach_the_edges():
    places = torch.arange(128 * 128.0).view(1, 1, 128, 128).expand(200, 3, -1, -1)
    crop = pir.random_crop(128, 64, 200, torch.device("cpu"))
    crops = crop(places)
    assert torch.equal(crops - crops[..., :1, :1], places[..., :64, :64]) and len(crops[:, 0, 0, 0].unique()) > 50
    assert crops.min() == 0 and crops.max() == places.max()
    assert torch.equal(crop(fn.interpolate(places[:, :, :, :], 256)), crops)


def test_each_scale_above_the_view_teaches_in_turn_and_its_layers_step_further():
    trainer = trainer_for(networks=large_networks, batch=1, r1=0)
    for step, scale in ((0, 128), (1, 256)):
        moved = changes(trainer, partial(trainer.iterate, trainer.plan(step)._replace(steer=False)))
        assert {key.split(".")[1] for key in moved if key.startswith("details.")} == {str(scale)}
        if step == 0:  # Adam's first step is as long as its rate
            steps = [
                (b.bias - a.bias).abs().median() for a, b in zip(trainer.G_S.convs, trainer.G_T.convs, strict=True)
            ]
            assert torch.stack(steps).tolist() == pytest.approx([0.003] * 9 + [0.018] * 4, rel=0.01)
    assert trainer.D.size == 64


def bundled_trainer(images):
    G, D = pir.load_networks(ROOT / "ffhq.pt")
    trainer = pir.Trainer(G, D, images(G), pir.Settings(source="", target="", device="cpu"))
    trainer.settings.view = 32  # for speed
    return trainer


def bright_faces(G, count):
    """A near domain: the brightest tenth of the source's own faces."""
    with torch.no_grad():
        images = G(pir.fixed_latents(G, 10 * count, seed=1))
    return pictures.to_bytes(images[images.mean((1, 2, 3)).topk(count).indices])


def test_a_near_domain_is_shifted_to_with_its_variety_and_then_trained_gently(capsys):
    trainer = bundled_trainer(partial(bright_faces, count=10))
    assert networks_in(changes(trainer, trainer.prepare)) == {"G_T", "G_ema"}
    z = pir.fixed_latents(trainer.G_S, 32)
    before, after, wanted = trainer.G_S.eval()(z), trainer.G_ema(z), pictures.to_float(trainer.images)
    assert abs(after.mean() - wanted.mean()) < 0.5 * abs(before.mean() - wanted.mean())
    assert after.std(0).mean() > 0.7 * before.std(0).mean()
    assert trainer.optimisers["G"].param_groups[0]["lr"] < trainer.settings.lr_g / 4
    assert "were shifted" in capsys.readouterr().out


def test_a_far_domain_is_not_shifted_to(capsys):
    trainer = bundled_trainer(lambda G: pictures.read_images(pictures.find_images(ROOT / "data/sketches"), G.size))
    assert not networks_in(changes(trainer, trainer.prepare)) and trainer.pace > 0.5
    assert "were not shifted" in capsys.readouterr().out


def test_the_shift_replaces_the_part_of_z_along_it():
    (G, _), z, move = tiny_networks(), fn.normalize(torch.randn(5, 12)) * 12**0.5, torch.randn(12)
    expected = G.mapping(z + (1 - z @ move / (move @ move))[:, None] * move)
    assert not torch.allclose(G.styles(z)[:, 0], expected, atol=0.01)
    pir.shift_latents(G, move)
    assert_near(G.styles(z)[:, 0], expected, 1e-5)


def test_likeness_is_blind_to_a_common_style_and_not_to_content():
    s, other, style = torch.randn(4, 5000), torch.randn(4, 5000), torch.randn(5000)
    source, restyled, mixed = (pir.Batch(None, None, list(x.chunk(2, 1)), []) for x in (s, 2 * s + style, s + other))
    assert float(pir.likeness(source, restyled)) == pytest.approx(1)
    assert float(pir.likeness(source, mixed)) == pytest.approx(0.5**0.5, abs=0.02)


@pytest.mark.parametrize("batch", [1, 4])
def test_keep_always_moves_lambda1_and_the_log_has_the_true_likeness(batch):
    trainer, weights = trainer_for(batch=batch).eval(), []
    for keep in (0, 0.1, 0.18, 0.28, 0.99):  # all below the likeness, which is 1 while G_T is still G_S
        trainer.settings.keep = keep
        trainer.lambda1.fill_(30)
        trainer.steer()
        assert float(trainer.losses["likeness"]) == pytest.approx(1, abs=1e-3)
        weights.append(float(trainer.lambda1))
    assert weights[1] < weights[2] < weights[3] < weights[4] < weights[0] == 30
    trainer.G_T.const.normal_()
    trainer.steer()
    assert trainer.lambda1 > 30


def assert_replayable(trainer, plan):
    """What a CUDA graph needs: the same calls with the same constants each time, and no look at a tensor's values."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            leaves = tree_leaves((args, kwargs))
            calls[-1].append((str(function), [x.shape if isinstance(x, torch.Tensor) else x for x in leaves]))
            return function(*args, **kwargs or {})

    calls = []
    trainer.iterate(plan)  # creates Adam's state
    for _ in range(2):
        calls.append([])
        with Recorder():
            trainer.iterate(plan)
        calls[-1] = [call for call in calls[-1] if call[0].startswith("aten")]
    assert len(calls[0]) > 300 and calls[0] == calls[1]
    assert not any(re.search("local_scalar|nonzero|lift_fresh", name) for name, _ in calls[1])


@pytest.mark.parametrize(("recipe", "scale"), [("fast", 128), ("paper", 0)])
def test_an_iteration_could_be_replayed(recipe, scale):
    trainer = trainer_for(recipe, partial(large_networks, scale or 16), f_steps=1, batch=1)
    assert_replayable(trainer, EVERYTHING._replace(scale=scale))


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graphs_train_as_plain_calls_do(recipe):
    moves = []
    for graphs in (False, True):
        trainer = trainer_for(recipe, partial(large_networks, 128), device="cuda", f_steps=1)
        for group in (group for optimiser in trainer.optimisers.values() for group in optimiser.param_groups):
            group["lr"] = 1e-5  # so that rounding does not grow
        watched = trainer.G_T.convs[-1].weight, trainer.F.to_rgb.weight, trainer.D.conv.weight, trainer.lambda1
        start, stepper = [x.clone() for x in watched], Stepper(trainer.plan, trainer.iterate, 0, trainer.device)
        stepper.stream = stepper.stream if graphs else None
        for step in range(48):
            stepper(step)
        assert bool(stepper.graphs) == graphs and trainer.losses["rec"] > 0
        moves.append([x - before for x, before in zip(watched, start, strict=True)])
    for replayed, called in zip(*moves, strict=True):
        assert_near(replayed, called, 0.05)


# ======================================================================================================================
# Checkpoints
# ======================================================================================================================


def test_a_full_size_network_computes_what_rosinalitys_code_does():
    """The pinned keys, shapes and numbers come from rosinality/stylegan2-pytorch bef283a on these weights."""
    channels = [512, 512, 512, 512, 512, 256, 128]
    content = checkpoints.export(pir.Generator([512] * 9, channels), pir.Discriminator(channels))
    for net, layout in (("g_ema", "ab32f97b17c28d8e"), ("d", "bd6a444f60997119")):
        shapes = sorted((key, tuple(x.shape)) for key, x in content[net].items())
        assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == layout
        for key, shape in shapes:
            x = torch.from_numpy(np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape, np.float32))
            if key.startswith("style."):
                x *= 100 if key.endswith("weight") else 10
            elif key.endswith("modulation.bias"):
                x = 0.2 * x + 1
            elif re.search(r"bias$|noise\.weight$|^to_rgb.*conv\.weight$", key):
                x *= 0.1
            if not key.endswith("kernel"):
                content[net][key] = x
    G, D = pir.build_networks(content)
    with torch.no_grad():
        x = G(pir.fixed_latents(G, 2))
        pixels = [x[0, 0, 0, 0], x[0, 1, 100, 37], x[1, 2, 255, 128], x[1, 0, 64, 200]]
        assert torch.stack(pixels).tolist() == pytest.approx([-0.02704, -0.01827, -0.13654, -0.42548], abs=1e-4)
        assert D(x).flatten().tolist() == pytest.approx([-0.62523, -0.63346], abs=1e-4)


class Call:
    """Pickles as a call of a function, given by its dotted name, and then a state."""

    def __init__(self, name, *arguments, state=None):
        self.name, self.arguments, self.state = name, arguments, state


class CallPickler(pickle._Pickler):
    def save(self, thing, save_persistent_id=True):
        if not isinstance(thing, Call):
            return super().save(thing, save_persistent_id)
        self.write(pickle.GLOBAL + "\n".join(thing.name.rsplit(".", 1)).encode() + b"\n")
        self.save(thing.arguments)
        self.write(pickle.REDUCE)
        if thing.state is not None:
            self.save(thing.state)
            self.write(pickle.BUILD)


def pickled(content, protocol=4):
    file = io.BytesIO()
    CallPickler(file, protocol).dump(content)
    return file.getvalue()


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


# The tensors of a 16 px model, with their shapes, as NVIDIA's two implementations name them.
NVIDIA_G = """
mapping.w_avg 16; mapping.fc0.weight 16 12; mapping.fc0.bias 16; mapping.fc1.weight 16 16; mapping.fc1.bias 16;
synthesis.b4.const 16 4 4"""
NVIDIA_D = """
b16.fromrgb.weight 8 3 1 1; b16.fromrgb.bias 8; b16.conv0.weight 8 8 3 3; b16.conv0.bias 8; b16.conv1.weight 16 8 3 3;
b16.conv1.bias 16; b16.skip.weight 16 8 1 1; b8.conv0.weight 16 16 3 3; b8.conv0.bias 16; b8.conv1.weight 16 16 3 3;
b8.conv1.bias 16; b8.skip.weight 16 16 1 1; b4.conv.weight 16 17 3 3; b4.conv.bias 16; b4.fc.weight 16 256;
b4.fc.bias 16; b4.out.weight 1 16; b4.out.bias 1"""
TF_G = """
dlatent_avg 16; Dense0/weight 12 16; Dense0/bias 16; Dense1/weight 16 16; Dense1/bias 16; 4x4/Const/const 1 16 4 4;
noise0 1 1 4 4; noise1 1 1 8 8; noise2 1 1 8 8; noise3 1 1 16 16; noise4 1 1 16 16"""
TF_D = """
16x16/FromRGB/weight 1 1 3 8; 16x16/FromRGB/bias 8; 16x16/Conv0/weight 3 3 8 8; 16x16/Conv0/bias 8;
16x16/Conv1_down/weight 3 3 8 16; 16x16/Conv1_down/bias 16; 16x16/Skip/weight 1 1 8 16; 8x8/Conv0/weight 3 3 16 16;
8x8/Conv0/bias 16; 8x8/Conv1_down/weight 3 3 16 16; 8x8/Conv1_down/bias 16; 8x8/Skip/weight 1 1 16 16;
4x4/Conv/weight 3 3 17 16; 4x4/Conv/bias 16; 4x4/Dense0/weight 256 16; 4x4/Dense0/bias 16; Output/weight 16 1;
Output/bias 1"""
for n, torch_name, tf_name, c_in, c_out in [
    (4, "conv1", "Conv", 16, 16), (8, "conv0", "Conv0_up", 16, 16), (8, "conv1", "Conv1", 16, 16),
    (16, "conv0", "Conv0_up", 16, 8), (16, "conv1", "Conv1", 8, 8),
    (4, "torgb", "ToRGB", 16, 3), (8, "torgb", "ToRGB", 16, 3), (16, "torgb", "ToRGB", 8, 3),
]:  # fmt: skip
    a, b, k = f"; synthesis.b{n}.{torch_name}.", f"; {n}x{n}/{tf_name}/", "1 1" if c_out == 3 else "3 3"
    NVIDIA_G += f"{a}weight {c_out} {c_in} {k}{a}bias {c_out}{a}affine.weight {c_in} 16{a}affine.bias {c_in}"
    NVIDIA_G += f"{a}noise_strength{a}noise_const {n} {n}" * (c_out != 3)
    TF_G += f"{b}weight {k} {c_in} {c_out}{b}bias {c_out}{b}mod_weight 16 {c_in}{b}mod_bias {c_in}"
    TF_G += f"{b}noise_strength" * (c_out != 3)


def arrays(layout):
    """Numbers that depend on a tensor's name alone. The mapping's are large, as its low rate makes them."""
    shapes = {key: tuple(map(int, shape)) for key, *shape in map(str.split, layout.split(";"))}
    draws = {key: np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shapes[key]) for key in shapes}
    return {key: np.float32(x * (100 if key.startswith(("mapping.fc", "Dense")) else 1)) for key, x in draws.items()}


def tensors(layout):
    return {key: torch.tensor(x) for key, x in arrays(layout).items()}


def outputs(G, D):
    """Some pixels, and the first logit of a batch of eight."""
    images = G(torch.linspace(-20, 20, 96).sin().view(8, 12))
    return [*images[[0, 3, 7], [0, 1, 2], [0, 9, 15], [5, 15, 2]].tolist(), *(D(images / 10)[0].tolist() if D else [])]


def module(tensors, path="", rate=0.01, clamp=None, group=4, odd=()):
    """As stylegan2-ada-pytorch pickles a network. `odd` gives some modules' paths other options."""
    own = {key: x for key, x in tensors.items() if "." not in key}
    state = {"_parameters": own, "_buffers": {"resample_filter": torch.outer(*torch.tensor([[1.0, 3, 3, 1]] * 2))}}
    state["_modules"] = {}
    for name in {key.split(".")[0] for key in tensors.keys() - own.keys()}:
        inner = {key.partition(".")[2]: x for key, x in tensors.items() if key.startswith(f"{name}.")}
        state["_modules"][name] = module(inner, f"{path}{name}.", rate, clamp, group, odd)
    if "weight" in own:
        linear = path.endswith(("affine.", "skip.", "out."))
        state |= {"activation": "linear" if linear else "lrelu", "conv_clamp": None if linear else clamp}
        state |= {"use_noise": True} if "noise_const" in own else {"weight_gain": np.float64(0.1)}
        state |= {"bias_gain": rate} if path.startswith("mapping.fc") else {}
    state |= ({"group_size": group} if path == "b4." else {}) | dict(odd).get(path, {})
    record = {"module_src": "raise SystemExit", "state": state}
    return Call("torch_utils.persistence._reconstruct_persistent_obj", record)


def nvidia_torch(g=None, d=None, **options):
    G, D = module(g or tensors(NVIDIA_G), **options), module(d or tensors(NVIDIA_D), **options)
    return {"G": Call("dnnlib.util.EasyDict"), "G_ema": G, "D": D}


def nvidia_tf(version=4, extra=(), d_options=(), **options):
    def network(variables, options, **components):
        state = dict(version=version, variables=list(variables), components=components, static_kwargs=dict(options))
        return Call("dnnlib.tflib.network.Network", state=state)

    synthesis = network([*arrays(TF_G).items(), *extra], options)
    G = network([("lod", np.float32(0)), ("epochs", np.float32(3))], options, synthesis=synthesis)
    return None, network(arrays(TF_D).items(), d_options), G


def flat(**networks):
    return {f"{name}.{key}": x for name, layout in networks.items() for key, x in tensors(layout).items()}


EXTRAS = {
    "critic": Call("vision.Discriminator", 1, state={"x": [Call("builtins.getattr", Call("a.B"), "c")]}),
    "args": argparse.Namespace(a=PureWindowsPath("C:/a"), b=Path("b"), c=np.int64(1), d=np.str_("d"), e={1}),
    "path": Call("pathlib._local.PosixPath", "runs"),
}
TORCH, TF = [20.0602, 3.6717, 9.9216, -2.1199], [1.8011, -1.7277, -0.3411, -3.1112]
NVIDIA_FILES = {  # and what stylegan2-ada-pytorch d72cc7d computes from them
    **{f"protocol {n}": (lambda n=n: pickled(nvidia_torch() | EXTRAS, n), TORCH) for n in range(6)},
    **{f"tf, protocol {n}": (lambda n=n: pickled(nvidia_tf(), n), TF) for n in (0, 2, 4, 5)},
    "mapping rate": (lambda: pickled(nvidia_torch(rate=0.02)), [110.5168, 8.6264, 12.0568, -4.8994]),
    "clamp and group": (lambda: pickled(nvidia_torch(clamp=2, group=8)), [3.9262, 3.7474, 3.2315, -0.8233]),
    "whole batch": (lambda: pickled(nvidia_torch(group=None)), [*TORCH[:3], -2.1382]),
    "generator alone": (lambda: pickled(nvidia_torch()["G_ema"]), TORCH[:3]),
    "state dicts": (lambda: saved({"G_ema": tensors(NVIDIA_G), "D": tensors(NVIDIA_D)}, pickle_protocol=5), TORCH),
    "safetensors": (lambda: safetensors.torch.save(flat(G_ema=NVIDIA_G, D=NVIDIA_D)), TORCH),
    "safetensors, generator alone": (lambda: safetensors.torch.save(tensors(NVIDIA_G)), TORCH[:3]),
    "tf, mapping rate": (lambda: pickled(nvidia_tf(mapping_lrmul=0.02)), [6.0982, 8.233, -6.5328, -2.7395]),
    "tf ada": (lambda: pickled(nvidia_tf(version=5, resample_kernel=[1, 3, 3, 1])), [*TF[:3], -3.112]),
}


@pytest.mark.parametrize("kind", NVIDIA_FILES)
def test_nvidias_files_give_what_nvidias_code_does_and_survive_saving(tmp_path, kind):
    make, expected = NVIDIA_FILES[kind]
    (tmp_path / "network").write_bytes(make())
    G, D = pir.load_networks(tmp_path / "network")
    assert outputs(G, D) == pytest.approx(expected, abs=2e-4, rel=1e-5)
    assert outputs(*pir.build_networks(checkpoints.export(G, D))) == outputs(G, D)


def test_a_whole_module_saved_by_torch_loads(tmp_path):
    network = torch.nn.Module()
    for key, x in tensors(NVIDIA_G).items():
        *path, name = key.split(".")
        parent = network
        for part in path:
            parent = parent._modules.setdefault(part, torch.nn.Module())
        parent.register_parameter(name, torch.nn.Parameter(x))
    for new in (True, False):
        torch.save(network, tmp_path / "g.pt", _use_new_zipfile_serialization=new)
        assert outputs(*pir.load_networks(tmp_path / "g.pt")) == pytest.approx(TORCH[:3], abs=2e-4)


def file_of(kind, G, D):
    content = checkpoints.export(G, D)
    g, d = content["g_ema"], content["d"]
    other = {key: x if "kernel" in key else x + 1 for key, x in g.items()}
    match kind:
        case "rosinality":
            return saved({"g": other, "g_ema": g, "d": d, "args": argparse.Namespace(size=16)})
        case "old container":
            return saved({"g_ema": g, "d": d}, _use_new_zipfile_serialization=False)
        case "no kernels":
            return saved({"g_ema": {k: x for k, x in g.items() if "kernel" not in k}, "latent_avg": G.w_avg})
        case "module prefix":
            return saved({"g_ema": {f"module.{k}": x for k, x in g.items()}})
        case "e4e":
            state = {f"decoder.{k}": x for k, x in g.items()} | {"encoder.weight": torch.ones(3)}
            return saved({"state_dict": state, "latent_avg": G.w_avg.repeat(6, 1)})
        case "nvidia torch":
            return pickled(nvidia_torch())
        case "nvidia tf":
            return pickled(nvidia_tf())


FORMATS = ["rosinality", "old container", "no kernels", "module prefix", "e4e"]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_loads_under_any_name(tmp_path, kind):
    G, D = tiny_networks()
    (tmp_path / "550000").write_bytes(file_of(kind, G, D))
    loaded_G, loaded_D = pir.load_networks(tmp_path / "550000")
    z = pir.fixed_latents(G, 8)
    assert_near(loaded_G(z), G(z), 1e-6)
    if kind in FORMATS[:2]:
        assert_near(loaded_D(G(z)), D(G(z)), 1e-6)
    else:
        assert loaded_D is None


def test_missing_noise_maps_are_the_same_each_time():
    g = {k: x for k, x in checkpoints.export(*tiny_networks())["g_ema"].items() if not k.startswith("noises")}
    first, second = (pir.build_networks({"g_ema": g})[0] for _ in range(2))
    assert torch.equal(first(torch.ones(1, 12)), second(torch.ones(1, 12)))


def changed(key, value=None):
    g = checkpoints.export(*tiny_networks())["g_ema"] | {key: value}
    return saved({"g_ema": {k: x for k, x in g.items() if x is not None}})


def flipped_bit(data):
    at = data.index(tiny_networks()[0].const.detach().numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


BAD_CHECKPOINTS = {
    "a web page": lambda: b"\n<!DOCTYPE html><title>Quota exceeded</title>",
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "empty": lambda: b"",
    "cut short": lambda: file_of("rosinality", *tiny_networks())[:9000],
    "CRC": lambda: flipped_bit(file_of("rosinality", *tiny_networks())),
    "no StyleGAN2 generator": lambda: saved({"fc.weight": torch.ones(2)}),
    "is missing": lambda: changed("convs.1.conv.modulation.bias"),
    "no part of a standard": lambda: changed("convs.1.attention.weight", torch.ones(2)),
    "has shape": lambda: changed("conv1.activate.bias", torch.ones(4)),
    "grey": lambda: changed("to_rgb1.bias", torch.ones(1, 1, 1, 1)),
    "RGBA": lambda: changed("to_rgb1.bias", torch.ones(1, 4, 1, 1)),
    "square": lambda: changed("input.input", torch.ones(1, 16, 5, 3)),
    "not finite": lambda: changed("to_rgb1.bias", torch.full((1, 3, 1, 1), math.nan)),
    "blur filter": lambda: changed("convs.0.conv.blur.kernel", torch.ones(4, 4)),
    "newer version": lambda: saved({"pir_format": formats.FORMAT + 1}),
    "StyleGAN3": lambda: pickled(nvidia_torch(tensors(NVIDIA_G + "; synthesis.input.freqs 2"))),
    "StyleGAN1": lambda: pickled(nvidia_tf(extra=[("4x4/Conv/StyleMod/weight", np.ones((2, 2), "f"))])),
    "StyleGAN1 or an older": lambda: pickled(nvidia_tf(version=3)),
    "conditional": lambda: pickled(nvidia_torch(tensors(NVIDIA_G + "; mapping.embed.weight 2"))),
    "skip branches": lambda: pickled(nvidia_torch(d={k: x for k, x in tensors(NVIDIA_D).items() if "skip" not in k})),
    "activation is 'relu'": lambda: pickled(nvidia_torch(odd={"synthesis.b8.conv0.": {"activation": "relu"}})),
    "activation is 'linear'": lambda: pickled(nvidia_torch(odd={"mapping.fc1.": {"activation": "linear"}})),
    "activation is 'swish'": lambda: pickled(nvidia_torch(odd={"b4.fc.": {"activation": "swish"}})),
    "architecture is 'orig'": lambda: pickled(nvidia_torch(odd={"synthesis.b8.": {"architecture": "orig"}})),
    "architecture is 'resnet'": lambda: pickled(nvidia_tf(architecture="resnet")),
    "use_noise": lambda: pickled(nvidia_tf(use_noise=False)),
    "normalize_latents": lambda: pickled(nvidia_tf(normalize_latents=False)),
    "mapping_nonlinearity": lambda: pickled(nvidia_tf(mapping_nonlinearity="relu")),
    "nonlinearity is 'relu'": lambda: pickled(nvidia_tf(d_options={"nonlinearity": "relu"})),
    "resample_kernel": lambda: pickled(nvidia_tf(resample_kernel=[1, 2, 1])),
    "resample_kernel is not": lambda: pickled(nvidia_tf(d_options={"resample_kernel": None})),
}


@pytest.mark.parametrize("wrap", [pickle.dumps, saved, partial(saved, _use_new_zipfile_serialization=False)])
def test_no_pickle_can_run_code(folder, wrap):
    nested = Call("torch.storage._load_from_bytes", pickle.dumps(MakesAFolder()))
    calls = [Call("builtins.eval", "open('was-run', 'w')"), Call("os.system", "mkdir was-run"), nested]
    Path("calls.pt").write_bytes(pickled(nvidia_torch() | {"extra": calls}))
    Path("extra.pt").write_bytes(wrap(checkpoints.export(*tiny_networks()) | {"extra": MakesAFolder()}))
    assert pir.load_networks("calls.pt")[0].size == pir.load_networks("extra.pt")[0].size == 16
    Path("bad.pt").write_bytes(wrap(MakesAFolder()))
    np.save("bad.npy", np.array([MakesAFolder()]))
    assert "no StyleGAN2 generator" in refusal(command, "sample --source bad.pt --out out")
    assert "bad.npy" in refusal(command, "sample --source source.pt --latents bad.npy --out out")
    assert not Path("was-run").exists()


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_refused_with_its_name_and_cause(folder, cause):
    Path("bad.pt").write_bytes(BAD_CHECKPOINTS[cause]())
    message = refusal(command, "sample --source bad.pt --out out")
    assert "bad.pt" in message and cause in message
    assert ("damaged" in message) == (cause in ("cut short", "CRC"))


@pytest.mark.parametrize("kind", [*FORMATS, "nvidia torch", "nvidia tf"])
def test_damaged_checkpoints_load_or_end_in_one_line(tmp_path, kind):
    data, rng, path, refused = file_of(kind, *tiny_networks()), random.Random(0), tmp_path / "damaged", 0
    for trial in range(30):
        damaged = bytearray(data[: rng.randrange(len(data))] if trial % 3 == 0 else data)
        for _ in range(trial % 3 * 4):
            damaged[rng.randrange(len(data) if trial % 2 else 3000)] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            G, _ = pir.load_networks(path)
            assert G(torch.ones(1, G.z_dim)).shape == (1, 3, 16, 16)
        except pir.UserError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused >= 10


def test_a_url_is_downloaded_once_and_never_kept_broken(folder, monkeypatch):
    data, requests, both = Path("source.pt").read_bytes(), [], threading.Barrier(2)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.path == "/twice":
                both.wait(30)
            self.wfile.write({"/whole": data, "/twice": data, "/cut": data[:5000]}.get(self.path, b"<html>"))

    monkeypatch.setenv("TORCH_HOME", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("cut", "page", "missing"):
            assert f"{url}/{name}" in refusal(command, f"sample --source {url}/{name} --out out")
            assert not list(Path("cache/hub/checkpoints").iterdir())
        monkeypatch.setitem(checkpoints.PUBLISHED, "ffhq256", f"{url}/whole")
        assert pir.load_networks("ffhq256")[0].size == pir.load_networks(f"{url}/whole")[0].size == 16
        with ThreadPoolExecutor(2) as pool:
            assert [G.size for G, _ in pool.map(pir.load_networks, [f"{url}/twice"] * 2)] == [16, 16]
        server.shutdown()
    assert requests.count("/whole") == 1


def test_a_failed_vgg_download_is_a_clear_error(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "pretrained", pretrained_once.__wrapped__)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert re.fullmatch(r"pir: could not get timm/vgg16\S+ from huggingface.co: .*", refusal(adapt))


# ======================================================================================================================
# Images
# ======================================================================================================================


def write_twins(messy, clean):
    """The same pictures: as people save them, and as plain square PNGs of what a viewer shows."""
    (messy / "deep/er").mkdir(parents=True)
    clean.mkdir()
    shown = [noise_picture(i, (16, 16)) for i in range(10)]

    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    shown[0].rotate(90).save(messy / "turned.JPG", exif=exif)
    shown[0] = Image.open(messy / "turned.JPG").rotate(-90)

    cut_out = shown[1].convert("RGBA")
    cut_out.paste((9, 9, 9, 0), (0, 0, 8, 16))
    cut_out.save(messy / "deep/transparent.png")
    shown[1].paste("white", (0, 0, 8, 16))

    shown[2] = shown[2].quantize(16)
    shown[2].save(messy / "deep/er/palette.GIF")
    shown[3], shown[4] = shown[3].convert("L"), shown[4].convert("L")
    shown[3].save(messy / "grey ü.bmp")
    Image.fromarray(np.asarray(shown[4]).astype(np.uint16) * 257).save(messy / "16-bit.png")
    shown[5].convert("CMYK").save(messy / "print.tiff")
    ImageOps.expand(shown[6], (5, 0), "red").save(messy / "wide.webp", lossless=True)
    shown[7].save(messy / "no-suffix", "PNG")
    shown[8].save(messy / "really-a-png.jpg", "PNG")
    shown[9].save(messy / "srgb.png", icc_profile=SRGB)

    for name in (".DS_Store", "._turned.JPG", "notes.txt", "deep/Thumbs.db"):
        (messy / name).write_bytes(b"\0\5\x16\7 not a picture")
    (messy / ".thumbnails").mkdir()
    shown[0].save(messy / ".thumbnails/small.png")
    shutil.copy(messy / "print.tiff", messy / "print copy.tiff")
    for run in (messy, messy / "deep/run"):  # what earlier runs left
        run.mkdir(exist_ok=True)
        (run / "state.pt").touch()
        noise_picture(20).save(run / "samples.png")
    noise_picture(21).save(messy / "deep/run/00000.png")
    (messy / "deep/loop").symlink_to(messy.resolve())
    for i, picture in enumerate(shown):
        picture.convert("RGB").save(clean / f"{i}.png", icc_profile=None)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_a_messy_folder_trains_to_the_weights_of_its_clean_twin(folder, capsys):
    write_twins(Path("messy"), Path("clean"))
    adapt("--target messy")
    assert capsys.readouterr().out.startswith("10 images")
    adapt("--target clean")
    assert weights_of("runs/messy") == weights_of("runs/clean")


def test_a_colour_profile_is_applied(tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.new("RGB", (16, 16), (255, 0, 0)).save(tmp_path / "a.png", icc_profile=swapped)
    assert pictures.read_images([tmp_path / "a.png"], 16)[0, :, 0, 0].tolist() == pytest.approx([0, 0, 255], abs=2)


@pytest.mark.parametrize("profile", [b"not a profile", SRGB[:200], SRGB.replace(b"rXYZ", b"?XYZ")], ids=len)
def test_an_unusable_colour_profile_is_ignored(tmp_path, profile):
    noise_picture(0).save(tmp_path / "a.jpg", icc_profile=profile)
    noise_picture(0).save(tmp_path / "b.jpg")
    assert torch.equal(*pictures.read_images(pictures.find_images(tmp_path), 24))


def grey_tiff(data, bits, zero_is_black):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: int(zero_is_black), 273: 8, 277: 1, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 12) + data.ljust(4, b"\0") + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "tiff", [(b"\xff\xf3\x33", 12, True), (b"\0\0\xcc\xcc", 16, False)], ids=["12-bit", "negative"]
)
def test_deep_grey_tiffs_have_their_true_brightness(tmp_path, tiff):
    (tmp_path / "a.tif").write_bytes(grey_tiff(*tiff))
    assert np.array(pictures.open_picture(tmp_path / "a.tif"))[0, :, 0].tolist() == [255, 51]


def test_a_large_jpeg_is_drafted_and_a_lack_of_memory_is_called_that(folder, monkeypatch):
    Image.new("L", (4096, 4200), 77).save("large.jpg")
    assert pictures.open_picture(Path("large.jpg"), draft=True).size == (2048, 2100)
    monkeypatch.setattr(pictures, "as_viewed", lambda _: bytearray(2**62))
    assert refusal(adapt).endswith(".png could not be read: out of memory")


@pytest.mark.parametrize("name", ["cut.jpg", "empty.png", "IMG_1.HEIC", "heic-without-suffix", "float.tif"])
def test_an_unreadable_picture_stops_the_run_and_is_named(folder, name):
    path = Path("target", name)
    if name == "cut.jpg":
        noise_picture(0, (64, 64)).save(path)
        path.write_bytes(path.read_bytes()[:1500])
    elif name == "float.tif":
        Image.new("F", (16, 16), 0.5).save(path)
    else:
        path.write_bytes(b"" if name == "empty.png" else b"\0\0\0\x18ftypheic" + bytes(100))
    assert name in refusal(adapt)


def test_limits_on_pixels_and_count(folder, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 500)
    assert "24 x 24 is more than 500 pixels" in refusal(adapt)
    monkeypatch.setattr(pictures, "MAX_IMAGES", 2)
    assert "more than 2 pictures" in refusal(adapt)


@pytest.mark.parametrize(("count", "batch"), [(1, 6), (9, 1), (200, 3)])
def test_any_number_of_images_and_any_batch(folder, capsys, count, batch):
    Path("many").mkdir()
    for i in range(count):
        noise_picture(i).save(f"many/{i}.png")
    adapt(f"--target {'many/0.png' if count == 1 else 'many'} --batch {batch} --keep 0 --path-length 2 --out out")
    assert capsys.readouterr().out.startswith(f"{count} image")
    assert torch.load("out/generator.pt", weights_only=True)["step"] == 2


# ======================================================================================================================
# Runs
# ======================================================================================================================


def test_the_script_and_its_ops_work_alone_in_an_empty_folder(folder):
    shutil.copy(pir.__file__, folder)
    shutil.copytree(Path(stylegan2_ops.__file__).parent, "stylegan2_ops")
    result = subprocess.run([sys.executable, "-E", "pir.py", *QUICK.split()], check=True, capture_output=True)
    assert result.stderr == b"Training: 0 of 2\n"  # a line, and no bar, since this is no terminal
    assert set(contents("runs/target")) == {"state.pt", "generator.pt", "samples.png", "log.csv"}
    assert Image.open("runs/target/samples.png").size == (10 * 128, 5 * (128 + 24))
    header, *rows = Path("runs/target/log.csv").read_text().splitlines()
    assert header.startswith("step,seconds,D,") and rows[-1].startswith("2,")
    z = torch.ones(1, 12)
    assert not torch.allclose(pir.load_networks("runs/target/generator.pt")[0](z), tiny_networks()[0](z))


def test_the_samples_show_a_copy_beside_its_original():
    trainer = trainer_for()
    trainer.images = pictures.to_bytes(trainer.G_ema(pir.fixed_latents(trainer.G_S, 10))).flip(0)
    source, adapted, nearest, _, training = (row[24:] for row in np.split(np.array(pir.preview(trainer), int), 5))
    assert np.abs(nearest - adapted).max() <= 2 < np.abs(training - source).max()


def test_a_result_is_a_source_and_a_source_needs_no_discriminator(folder, capsys):
    Path("source.pt").write_bytes(file_of("module prefix", *tiny_networks()))
    adapt("--out first")
    assert "no discriminator" in capsys.readouterr().out
    adapt("--source first/generator.pt --out second --lr-g 0")
    assert "no discriminator" not in capsys.readouterr().out
    first, second = (pir.load_networks(f"{out}/generator.pt")[0](torch.ones(1, 12)) for out in ("first", "second"))
    assert torch.equal(first, second)


@pytest.mark.parametrize("has_D", [True, False])
def test_a_large_result_has_a_discriminator_for_its_images(has_D):
    G, D = large_networks(128)
    G, result_D = pir.build_networks(pir.result(trainer_for(networks=lambda: (G, D)), D if has_D else None))
    assert result_D(G(torch.ones(2, 12))).shape == (2, 1) and result_D.size == (128 if has_D else 64)


@pytest.mark.parametrize("flags", ["--settle 2", "--recipe paper --f-steps 1"])
def test_an_extended_run_equals_an_unbroken_one_and_keeps_its_first_result(folder, flags, monkeypatch):
    monkeypatch.setattr(pir, "fit_shift", lambda *_: (torch.ones(12), 0.03, True))
    adapt(f"{flags} --out whole --steps 5 --snapshot-every 2")
    adapt(f"{flags} --out parts --steps 2")
    first = pir.load_networks("parts/generator.pt")[0]
    command("--source source.pt --target target --device cpu --out parts --steps 5")  # the run knows its settings
    assert weights_of("parts") == weights_of("whole")
    assert {"generator-2.pt", "generator-4.pt"} < set(contents("whole"))
    for kept in ("parts/generator-2.pt", "whole/generator-2.pt"):
        assert runs.digest(pir.load_networks(kept)[0].parameters()) == runs.digest(first.parameters())


def test_the_seed_matters(folder):
    adapt("--out a")
    adapt("--out b --seed 1")
    assert weights_of("a") != weights_of("b")


def endless(folder, save_every):
    os.chdir(folder)
    iterate = pir.Trainer.iterate
    pir.Trainer.iterate = lambda *a: (iterate(*a), Path("begun").touch())
    adapt(f"--steps 9999 --save-every {save_every}")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_run_continues_exactly(folder, stop):
    context, killed = multiprocessing.get_context("forkserver"), stop == signal.SIGKILL
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # imported once for all four
    process = context.Process(target=endless, args=(folder, 0 if killed else 1000))
    process.start()
    try:
        while not Path("runs/target/log.csv" if killed else "begun").exists():
            assert process.is_alive()
            time.sleep(0.02)
        os.kill(process.pid, stop)
        process.join(60)
        assert process.exitcode == (-stop if killed else 128 + stop)
    finally:
        process.kill()
    step = torch.load("runs/target/state.pt", weights_only=True)["step"]
    adapt(f"--steps {step + 1}")
    adapt(f"--steps {step + 1} --out whole")
    assert step > 0 and weights_of("runs/target") == weights_of("whole")


def test_under_nohup_a_closed_terminal_stops_nothing(folder, monkeypatch):
    iterate, before = pir.Trainer.iterate, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(pir.Trainer, "iterate", lambda *a: (signal.raise_signal(signal.SIGHUP), iterate(*a)))
    try:
        adapt()
    finally:
        signal.signal(signal.SIGHUP, before)
    assert torch.load("runs/target/state.pt", weights_only=True)["step"] == 2


def test_a_closed_pipe_saves_and_a_failed_iteration_does_not(folder, monkeypatch):
    def closing(items, label):
        yield items[0]
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(runs, "progress", closing)
        refusal(adapt)
    before = contents("runs/target")
    assert torch.load("runs/target/state.pt", weights_only=True)["step"] == 1
    monkeypatch.setattr(pir, "L_G", lambda _: torch.empty(2**60, dtype=torch.uint8))  # after D's step
    assert "lower --batch" in refusal(adapt)
    assert contents("runs/target") == before


def test_ctrl_c_in_preparation_leaves_the_crops_to_see_and_the_folder_free(folder, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(pir.Trainer, "prepare", lambda _: signal.raise_signal(signal.SIGINT))
        adapt()
    assert "nothing was begun" in capsys.readouterr().err and Path("runs/target/samples.png").exists()
    adapt("--seed 1")


def test_a_full_disk_leaves_the_last_save_whole(folder):
    adapt()
    before, limits = contents("runs/target"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["state.pt"]) // 2, limits[1]))
    try:
        message = refusal(adapt)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.endswith("state.pt could not be written: File too large")
    assert contents("runs/target") == before and not list(Path("runs/target").glob(".partial*"))


def test_a_log_that_is_open_on_windows_stops_nothing_and_a_read_only_folder_is_named(folder, monkeypatch):
    replace, locked = Path.replace, ["log.csv"]

    def as_on_windows(path, target):
        if target.name in locked:
            raise PermissionError(13, "Permission denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    adapt("--save-every 0")
    assert torch.load("runs/target/generator.pt", weights_only=True)["step"] == 2
    locked.append("state.pt")
    assert refusal(adapt).endswith("state.pt could not be written: Permission denied")


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(folder, monkeypatch):
    adapt()
    before = weights_of("runs/target")
    monkeypatch.setattr(pir, "L_G", lambda logits: logits[0].mean() * math.nan)
    assert "no longer finite" in refusal(adapt, "--steps 4")
    assert weights_of("runs/target") == before and pir.load_networks("runs/target/generator.pt")


def test_another_runs_folder_is_refused(folder):
    adapt("--out out")
    before = contents("out")
    torch.save(checkpoints.export(*tiny_networks(seed=1)), "other.pt")
    for flag, value in (("--source", "other.pt"), ("--target", "target/0.png"), ("--lambda1", "9"), ("--seed", "1")):
        assert f"another {flag}" in refusal(adapt, f"--out out {flag} {value}")
    with pytest.raises(pir.UserError, match="another trainer"):
        pir.adapt("source.pt", "target", out="out", trainer=type("Trainer", (pir.Trainer,), {}))
    assert "its own input" in refusal(adapt, "--out out --source out/generator.pt")
    with runs.claimed(Path("out")):
        assert "another run is using it" in refusal(adapt, "--out out")
    assert contents("out") == before

    state = torch.load("out/state.pt", weights_only=True)
    del state["weights"]["G_T.const"]
    torch.save(state, "out/state.pt")
    assert "lacks G_T.const" in refusal(adapt, "--out out")
    Path("out/state.pt").unlink()
    assert "choose a new --out" in refusal(adapt, "--out out")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch 0", "--batch must be"),
        ("--batch 1", "use --batch 2"),
        ("--lr-g nan", "--lr-g must be"),
        ("--steps many", "--steps"),
        ("--f-kernel 4", "--f-kernel must be"),
        ("--recipe slow", "--recipe must be"),
        ("--device cuda:99", "not available"),
        ("--colour red", "--colour"),
        ("--target nowhere", "nowhere"),
        ("--target=", "empty"),
        ("--target dataset.zip", "unpack it"),
        ("--out source.pt/run", "cannot write"),
        ("--out target/run", "inside --target"),
    ],
)
def test_mistakes_are_caught_before_anything_is_loaded(folder, monkeypatch, flags, cause):
    shutil.make_archive("dataset", "zip", "target")
    monkeypatch.setattr(pir, "locate", lambda _: pytest.fail("the source was looked for"))
    assert cause in refusal(adapt, flags)


def test_a_device_that_can_hold_tensors_but_run_no_kernel_is_refused(folder, monkeypatch):
    class OldGPU(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "empty" not in str(function):
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return function(*args, **kwargs or {})

    with OldGPU():
        assert "no kernel image" in refusal(adapt)


def test_help_shows_the_everyday_settings_first(capsys):
    with pytest.raises(SystemExit):
        command("--help")
    everyday, recipe = capsys.readouterr().out.split("options:")[1].split("the recipe:")
    assert "--keep" in everyday and "--lambda1" in recipe and everyday.count("\n  --") == 13


def test_from_python_in_a_thread_without_gradients_and_with_no_global_change(folder):
    def call():
        with torch.inference_mode():
            settings = dict(steps=np.int64(2), batch=np.int32(2), f_width=4, shift=np.float32(0), settle=0)
            return pir.adapt(
                Path("source.pt"), Path("target"), out=Path("out"), frame="centre", device="cpu", **settings
            )

    def state():
        return torch.get_rng_state().tolist(), Image.MAX_IMAGE_PIXELS, dict(os.environ), signal.getsignal(signal.SIGINT)

    adapt()
    before = state()
    with ThreadPoolExecutor() as pool:
        G = pool.submit(call).result()
    assert state() == before and Image.MAX_IMAGE_PIXELS
    assert weights_of("out") == weights_of("runs/target")
    assert torch.load("out/generator.pt", weights_only=True)["settings"]["steps"] == 2
    assert torch.equal(G(z := torch.ones(1, 12)), pir.load_networks("out/generator.pt")[0](z)) and not G.training
    with pytest.raises(pir.UserError, match="whole number"):
        pir.adapt("source.pt", "target", steps=2.5)


def test_naming_the_paper_recipe_gives_its_settings():
    s = pir.Settings(source="", target="", recipe="paper", batch=2)
    assert (s.lambda1, s.f_width, s.steps, s.lr_d, s.r1, s.snapshot_every, s.batch) == (
        0.6,
        64,
        5000,
        0.00188,
        10,
        500,
        2,
    )


def stored_layout(out):
    state, result = (torch.load(f"{out}/{name}.pt", weights_only=False) for name in ("state", "generator"))
    tensors = [state["weights"], result["translator"], result["g_ema"], result["d"]]
    layout = [sorted(state), sorted(result), sorted(state["identity"]), len(state["log"][0])]
    layout += [[(key, tuple(x.shape)) for key, x in weights.items()] for weights in tensors]
    return result["pir_format"], zlib.crc32(repr(layout).encode())


def test_the_stored_format_changes_only_with_its_version(folder):
    """Users' files must open in every later release: a new layout needs a new version and a migration."""
    adapt()
    assert stored_layout("runs/target") == (5, 3976844629)


def in_format_4(out):
    """A run's state, without what format 5 added."""
    state = torch.load(f"{out}/state.pt", weights_only=True)
    weights = {key: x for key, x in state["weights"].items() if not key.endswith((".mean", ".scale"))}
    return state | {"pir_format": 4, "weights": weights}


@pytest.mark.parametrize(("size", "view"), [(16, 64), (128, 64), (512, 2048)])
def test_heads_from_format_4_judge_as_they_did(folder, size, view):
    trainer = trainer_for(networks=partial(large_networks, size), view=view)
    torch.save({"pir_format": 4, "identity": {}, "weights": runs.own_weights(trainer)}, "state.pt")
    torch.save(in_format_4("."), "state.pt")
    trainer.load_state_dict(trainer.state_dict() | formats.read_saved(Path("state.pt"))["weights"])
    features = trainer.look(torch.rand(1, 3, size, size)).features
    for patches in (trainer.patches, *trainer.details.values()):
        for head, x, weight in zip(patches.heads, features[1:], trainer.lpips.weights[1:], strict=False):
            as_then = x.permute(0, 3, 1, 2) * (x.numel() / weight.sum()).sqrt()
            assert_near(head(x), head[1](head[0](as_then)).flatten(1), 1e-4)


def test_a_run_in_format_4_continues(folder):
    adapt()
    torch.save(in_format_4("runs/target"), "runs/target/state.pt")
    torch.save(torch.load("runs/target/generator.pt") | {"pir_format": 4}, "runs/target/generator.pt")
    assert stored_layout("runs/target") == (4, 332073616)  # as the release wrote it
    adapt("--steps 3")
    state = torch.load("runs/target/state.pt")
    assert (state["pir_format"], state["step"]) == (5, 3) and not state["weights"]["patches.heads.0.mean"].any()


@pytest.mark.parametrize(
    ("layout", "later"), [((1, 470290121), ["shift", "settle"]), ((2, 1804320085), ["settle"]), ((3, 696049408), [])]
)
def test_a_run_in_an_older_format_opens_and_continues_under_its_own_command(folder, layout, later, capsys, monkeypatch):
    """The layouts are those of files that the releases wrote."""

    def begin_with_the_heads_of_then(trainer):
        formats.migrate_heads(weights := trainer.state_dict())
        trainer.load_state_dict(weights)

    monkeypatch.setattr(pir.Trainer, "prepare", begin_with_the_heads_of_then)
    as_then = "--no-f-recolour --view 2048 --keep 0.28 --r1 10"
    adapt(f"{as_then} --out old")
    state, result = in_format_4("old"), torch.load("old/generator.pt", weights_only=True)
    for key in [*later, "view", "frame", "f_recolour", "snapshot_every"]:
        del state["identity"][key], result["settings"][key]
    del state["identity"]["steps"], state["identity"]["trainer"], state["weights"]["pace"], result["source"]
    state["identity"]["batch"] = np.int64(2)  # as a call from Python could store them
    result["settings"] |= {"source": Path("source.pt"), "f_width": np.int64(4), "steps": 3}
    torch.save(state | {"pir_format": layout[0]}, "old/state.pt")
    torch.save(result | {"pir_format": layout[0]}, "old/generator.pt")
    assert stored_layout("old") == layout

    command("translate --source old/generator.pt --out drawn --frame centre target")
    assert "so this is --quick" in capsys.readouterr().err and len(contents("drawn")) == 3
    assert "needs the source's weights" in refusal(command, "sample --source old/generator.pt --out x --strength 0.5")
    assert "another --shift (0.0)" in refusal(adapt, "--out old --shift 1")
    command("--source source.pt --target target --device cpu --out old")
    adapt(f"{as_then} --out new --steps 3")
    assert weights_of("old") == weights_of("new")


def test_a_run_in_the_first_layout_of_format_1_continues(folder):
    as_then = "--no-f-recolour --view 2048 --keep 0 --patches d --anchors --lambda1 1.2"
    adapt(f"{as_then} --out old")
    state = torch.load("old/state.pt", weights_only=True)
    kept = "source target recipe batch seed precision lr_g lr_d image_every mixing r1 path_length average lambda1 "
    kept += "rec_every f_steps f_width f_kernel f_momentum f_warmup"
    state["identity"] = {key: state["identity"][key] for key in kept.split()} | {"anchor_std": 0.1, "f_reuse": True}
    for i, name in enumerate(("weight", "bias")):
        state["weights"][f"patch_head.conv.{name}"] = state["weights"].pop(f"patches.conv.{name}")
        state["optimisers"]["D"][len(state["optimisers"]["D"])] = state["optimisers"]["patches"][i]
    del state["weights"]["lambda1"], state["weights"]["pace"], state["optimisers"]["patches"]
    torch.save(state | {"pir_format": 1, "log": [row[:8] for row in state["log"]]}, "old/state.pt")
    adapt("--out old --steps 4")
    adapt(f"{as_then} --out new --steps 4")
    assert weights_of("old") == weights_of("new")


# ======================================================================================================================
# Photos and commands
# ======================================================================================================================


def read_back(folder, size=16):
    return pictures.to_float(pictures.read_images(pictures.find_images(folder), size))


def test_framing_finds_a_face_keeps_a_good_crop_and_names_a_picture_without_one(tmp_path, capsys):
    G = pir.load_networks(ROOT / "ffhq.pt")[0].requires_grad_(False)
    face = pictures.to_picture(G(pir.fixed_latents(G, 1, seed=5), truncation=0.7)[0])
    noise_picture(0, (3, 4)).resize((120, 90)).save(tmp_path / "2-empty.png")
    scene = noise_picture(0, (3, 4)).resize((1600, 1200))
    scene.paste(face.resize((500, 500)), (1000, 150))
    scene.save(tmp_path / "0-scene.bmp")
    paths = pictures.find_images(tmp_path)
    paths.insert(1, ROOT / "data/sketches/0.png")
    centres = pictures.read_images(paths, G.size)
    found, *others = pir.framed(paths, centres, G, pir.LPIPS())
    wanted = pictures.from_picture(face).float()
    assert (found - wanted).abs().mean() < 0.3 * (centres[0] - wanted).abs().mean()
    assert torch.equal(torch.stack(others), centres[1:])
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "not found" in line)
    assert "2-empty.png" in line


@pytest.mark.parametrize(("every", "searched"), [(20, 50), (3, 200)])
def test_a_large_set_is_searched_in_full_only_if_it_needs_cropping(monkeypatch, every, searched):
    seen = []
    monkeypatch.setattr(pir, "Framer", lambda *_: lambda i, centre: seen.append(i) or centre + (i % every == 0))
    images = pir.framed(range(200), torch.zeros(200), None, None, enough=50)
    assert len(seen) == searched and images.nonzero().flatten().tolist() == list(range(0, searched, every))


def test_sample(folder):
    command("sample --source source.pt --out few --count 2 --device cpu")
    command("sample --source source.pt --out more --count 3 --device cpu")
    assert sorted(contents("more")) == ["00000.png", "00001.png", "00002.png"]
    assert (read_back("few") - read_back("more")[:2]).abs().max() < 1.1 / 127.5
    assert "would be overwritten" in refusal(command, "sample --source source.pt --out few --seed 1")

    command("sample --source source.pt --beside source.pt --out film --count 3 --interpolate")
    with Image.open("film/interpolation.gif") as film:
        assert (film.size, film.n_frames) == ((32, 16), 60)


def test_latents_are_read_as_z_or_w_from_the_projectors_files(folder):
    G = pir.Generator([64, 64, 64], [8, 8, 8]).eval().requires_grad_(False)  # z and w are equally long, as is usual
    for layer in G.to_rgbs:
        layer.weight *= 0.2
    torch.save(checkpoints.export(G), "g.pt")
    z = torch.randn(6, 64)  # as many as there are layers
    w, mixed = G.styles(z), G.styles(z)[None, :, 0]
    files = {
        "z.npy": (lambda name: np.save(name, z.double()), w),
        "noise.pt": (partial(torch.save, z), w),
        "w.npy": (lambda name: np.save(name, w[:2, 0]), w[:2]),
        "w-plus.npy": (lambda name: np.save(name, mixed[0]), mixed),
        "projected_w.npz": (lambda name: np.savez(name, w=mixed), mixed),
        "e4e.pt": (partial(torch.save, w), w),
        "rosinality.pt": (partial(torch.save, {"a.jpg": {"img": z, "latent": w[0, 0], "noise": [z]}}), w[:1]),
        "psp.npy": (lambda name: np.save(name, {"a.jpg": mixed[0].numpy()}), mixed),
    }
    for name, (write, styles) in files.items():
        write(name)
        command(f"sample --source g.pt --out {name}-out --latents {name} --truncation 0.5 --device cpu")
        expected = G.synthesise((styles + G.mean_w()) / 2).clamp(-1, 1)
        assert len(contents(f"{name}-out")) == len(styles), name
        assert (read_back(f"{name}-out") - expected).abs().max() < 1 / 127, name
    np.save("z.npy", z[:, :5])
    assert "rows of 64" in refusal(command, "sample --source g.pt --out wrong --latents z.npy")


def test_translate_redraws_a_photo_at_any_strength_from_the_result_alone(folder, monkeypatch):
    adapt("--lr-g 0.1 --average 0")
    command("sample --source source.pt --out photos --count 2 --device cpu")
    shutil.move("runs/target/generator.pt", "g.pt")
    Path("source.pt").unlink()
    for strength in (0, 1):
        command(f"sample --source g.pt --out sample{strength} --count 2 --strength {strength} --device cpu")
    photos, styled = read_back("photos"), read_back("sample1")
    assert torch.equal(read_back("sample0"), photos)

    monkeypatch.setattr(pir, "invert", partial(pir.invert, steps=30))
    for strength, (near, far) in enumerate([(photos, styled), (styled, photos)]):
        command(f"translate --source g.pt --out drawn{strength} --strength {strength} --frame centre photos")
        drawn = read_back(f"drawn{strength}")
        assert (drawn - near).norm() < 0.6 * min((drawn - far).norm(), (drawn - near.flip(0)).norm())


def test_quick_is_the_translator_and_translate_overwrites_nothing(folder):
    adapt()
    before, translate = contents("target"), "translate --source runs/target/generator.pt --frame centre --quick"
    command(f"{translate} --out drawn target --device cpu")
    F = pir.RecolouringTranslator(4, 3)
    F.load_state_dict(torch.load("runs/target/generator.pt", weights_only=True)["translator"])
    assert F.target_style.any() and (read_back("drawn") - F(read_back("target")).clamp(-1, 1)).abs().max() < 1 / 127
    assert "overwritten" in refusal(command, f"{translate} --out target target/0.png")
    assert "both become" in refusal(command, f"{translate} --out x target drawn")
    assert "no translator" in refusal(command, "translate --source source.pt --out x target")
    assert contents("target") == before


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/your-pictures.md", "pir.py"])
def test_the_documented_commands_and_examples_work(folder, page, monkeypatch):
    """With a tiny source under the published names, and with every loop cut short."""
    for name in ("ffhq.pt", "ffhq256"):  # a file of that name is taken before the download
        shutil.copy("source.pt", name)
    for name in ("data/sketches", "my-pictures"):
        shutil.copytree("target", name)
    Path("docs").mkdir()
    shutil.copy("target/0.png", "docs/photo.jpg")
    real_adapt, small = pir.adapt, dict(steps=4, batch=2, f_steps=1, f_width=4)
    monkeypatch.setattr(pir, "adapt", lambda *a, **settings: real_adapt(*a, **settings | small))
    monkeypatch.setattr(
        pir, "progress", lambda items, label: items[:2] if label in ("Shifting z", "Fitting") else items
    )
    monkeypatch.setattr(pir, "framed", lambda paths, centres, *_, **__: centres)
    text = (ROOT / page).read_text()
    commands = re.findall(r"^ *(?:pip install .* && )?python pir\.py (.*?)(?: +#.*)?$", text, re.M)
    assert commands
    for line in commands:
        command(line)
        out = re.search(r"--out (\S+)", line)
        assert any(Path(out[1] if out else "runs").rglob("*.[pg][ni][gf]"))
    for snippet in re.findall(r"```python\n(.*?)```", text, re.S):
        if "import" in snippet:
            exec(snippet, {})
        else:  # a quotation
            assert snippet in re.sub(r"^ {8}", "", (ROOT / "pir.py").read_text(), flags=re.M)
