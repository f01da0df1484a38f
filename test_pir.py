"""Tests of pir.py and stylegan2_ops. With a GPU, the kernels' tests run on it; without, on the host."""

import argparse
import copy
import ctypes
import hashlib
import http.server
import io
import math
import os
import pickle
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import lpips
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from torch.nn import functional as fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pir
import stylegan2_ops
from stylegan2_ops import conv2d, fused_bias_act, kernels, launcher, upfirdn2d

SCRIPT = [sys.executable, pir.__file__]
GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    torch.save(pir.export_networks(*tiny_networks()), "source.pt")
    Path("target").mkdir()
    for i in range(3):
        noise_picture(i).save(f"target/{i}.png")
    return tmp_path


QUICK = "--source source.pt --target target --device cpu --steps 2 --batch 2 --f-width 4 --f-warmup 1 --shift 0"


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
    return pir.digest(torch.load(f"{out}/state.pt", weights_only=True)["weights"].values())


def contents(out):
    return {path.name: path.read_bytes() for path in Path(out).glob("[!.]*")}


# ======================================================================================================================
# The method
# ======================================================================================================================


def trainer_for(recipe="fast", **changes):
    small = dict(device="cpu", precision="float32", batch=2, f_width=4, f_warmup=1, shift=0)
    images = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return pir.Trainer(*tiny_networks(), images, pir.recipe(recipe, source="", target="", **small | changes))


@pytest.fixture(scope="module")
def official_lpips():
    """The lpips package's own forward pass, on the same VGG16 weights."""
    with warnings.catch_warnings(action="ignore"):
        model = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    trunk = pir.pretrained(**pir.VGG16, prefix="features.")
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

    S, T = (pir.encode(F, trainer.as_batch(x)) for x in (x_S, x_T))
    for function, equation in ((pir.L_rec, eq_1_2), (pir.L_rec_prime, eq_5_8)):
        loss = function(F, trainer.lpips, S, T)
        assert_near(loss, equation, 1e-5)
        for ours, literal in zip(gradients(loss), gradients(equation), strict=True):
            assert_near(ours, literal, 1e-2)  # a few ReLUs fall on the other side
    with pytest.raises(AssertionError):
        assert_near(gradients(swapped)[0], gradients(eq_1_2)[0], 0.1)


@pytest.mark.parametrize("recipe", pir.RECIPES)
def test_what_large_images_take_changes_no_loss_or_gradient(recipe, monkeypatch):
    """Weights scaled for each sample, and reconstructions a few pairs at a time."""
    results = []
    for large in (False, True):
        if large:
            monkeypatch.setattr(pir.StyledConv, "LARGE", 0)
            monkeypatch.setattr(pir, "batch_size", lambda size, device: 2)
        trainer, gradients = trainer_for(recipe, batch=3, f_steps=1), []
        for optimiser in trainer.optimisers.values():
            weights = optimiser.param_groups[0]["params"]
            optimiser.step = lambda weights=weights, gradients=gradients: gradients.append(
                torch.cat([torch.ones(0), *(p.grad.flatten() for p in weights if p.grad is not None)])
            )
        trainer.iterate(pir.Plan(True, True, r1=True, path_length=recipe == "paper", reconstruct=True))
        results.append([*trainer.losses.values(), *gradients])
    for in_parts, whole in zip(*results, strict=True):
        assert_near(in_parts, whole, 1e-2)  # a few ReLUs fall on the other side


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


def test_adversarial_losses_equal_the_logistic_loss():
    real, fake = torch.randn(2, 4, 9)
    assert_near(pir.L_G(fake), -fake.sigmoid().log().mean(), 1e-6)
    assert_near(pir.L_D(real, True), -real.sigmoid().log().mean(), 1e-6)
    assert_near(pir.L_D(fake, False), -(1 - fake.sigmoid()).log().mean(), 1e-6)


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


@pytest.mark.parametrize("recipe", pir.RECIPES)
def test_each_step_changes_its_own_network_alone(recipe):
    trainer, plan = trainer_for(recipe), pir.Plan(True, True, r1=False, path_length=False, reconstruct=True)
    for action, expected in (
        (lambda: trainer.step_D(plan, trainer.fakes(plan)[1].detach()), {"D", "patches"}),
        (lambda: trainer.step_G(plan, trainer.fakes(plan)[1], trainer.pair()), {"G_T", "G_ema"}),
        (lambda: trainer.step_F(*(batch.detach() for batch in trainer.pair())), {"F"}),
    ):
        assert networks_in(changes(trainer, action)) == expected
        assert all(p.grad is None for p in trainer.parameters())
    whole_run = changes(trainer, lambda: [trainer.prepare(), *(trainer.iterate(trainer.plan(i)) for i in range(4))])
    assert {"G_T", "D", "F"} <= networks_in(whole_run) and not {"G_S", "lpips"} & networks_in(whole_run)


@pytest.mark.parametrize(("term", "network"), [("r1", "D"), ("path_length", "G_T"), ("lambda1", "G_T")])
def test_each_term_alone_moves_its_network(monkeypatch, term, network):
    monkeypatch.setattr(pir, "L_D", lambda logits, real: 0 * logits.sum())
    monkeypatch.setattr(pir, "L_G", lambda fake: 0 * fake.sum())
    for weight in (0, 1):
        trainer = trainer_for("paper", f_steps=1, **{"r1": 0, "path_length": 0, "lambda1": 0, term: weight})
        moved = networks_in(changes(trainer, partial(trainer.iterate, trainer.plan(0))))
        assert moved & {"D", "G_T"} == ({network} if weight else set())


@pytest.mark.parametrize("recipe", pir.RECIPES)
def test_a_pair_shares_its_latents(recipe):
    trainer, pairs = trainer_for(recipe, lr_g=0), []
    trainer.prepare()
    trainer.eval()  # the stored noise maps, so that equal latents give equal images
    trainer.step_F = lambda *pair: pairs.append(pair)
    trainer.iterate(trainer.plan(3))
    assert len(pairs) == trainer.settings.f_steps
    for source, target in pairs:
        assert_near(target.images, source.images, 1e-4)
    assert len({pir.digest([source.images]) for source, _ in pairs}) == len(pairs)


def test_the_papers_schedule_and_anchors():
    trainer = trainer_for("paper", batch=8)
    plans = [trainer.plan(step) for step in range(16)]
    assert [sum(column) for column in zip(*plans, strict=True)] == [4, 12, 1, 4, 16]
    anchored, free = (torch.cdist(trainer.fakes(plan)[0], trainer.anchors).amin(1) for plan in plans[:2])
    assert 0 < anchored.min() < anchored.max() < 1 < free.min()


def bundled_trainer(pictures):
    G, D = pir.load_networks(Path(pir.__file__).with_name("ffhq.pt"))
    return pir.Trainer(G, D, pictures(G), pir.recipe(source="", target="", device="cpu", f_warmup=0))


def bright_faces(G, count):
    """A near domain: the brightest twentieth of the source's own faces."""
    with torch.no_grad():
        images = G(pir.fixed_latents(G, 20 * count, seed=1))
    return pir.to_bytes(images[images.mean((1, 2, 3)).topk(count).indices])


def test_a_near_domain_is_shifted_to_with_its_variety_and_then_trained_gently():
    trainer = bundled_trainer(partial(bright_faces, count=10))
    assert networks_in(changes(trainer, trainer.prepare)) == {"G_T", "G_ema"}
    z = pir.fixed_latents(trainer.G_S, 32)
    before, after, wanted = trainer.G_S.eval()(z), trainer.G_ema(z), pir.to_float(trainer.images)
    assert abs(after.mean() - wanted.mean()) < 0.5 * abs(before.mean() - wanted.mean())
    assert after.std(0).mean() > 0.7 * before.std(0).mean()
    assert float(trainer.lambda1) == pytest.approx(trainer.settings.lambda1 / 100)


def drawings(G):
    return pir.read_images(pir.find_images(Path(pir.__file__).parent / "data/sketches"), G.size)


@pytest.mark.parametrize("pictures", [drawings, partial(bright_faces, count=1)], ids=["far", "too few to tell"])
def test_other_domains_are_not_shifted_to(pictures):
    trainer = bundled_trainer(pictures)
    assert trainer.settings.shift and not changes(trainer, trainer.prepare)


def test_a_shift_leaves_a_fixed_lambda1_alone(monkeypatch):
    monkeypatch.setattr(pir, "fit_shift", lambda *arguments: torch.ones(12))
    trainer = trainer_for(shift=1, keep=0)
    changed = changes(trainer, trainer.prepare)
    assert "G_T" in networks_in(changed) and "lambda1" not in changed


def test_the_shift_replaces_the_part_of_z_along_it():
    (G, _), z, move = tiny_networks(), fn.normalize(torch.randn(5, 12)) * 12**0.5, torch.randn(12)
    expected = G.mapping(z + (1 - z @ move / (move @ move))[:, None] * move)
    assert not torch.allclose(G.styles(z)[:, 0], expected, atol=0.01)
    pir.shift_latents(G, move)
    assert_near(G.styles(z)[:, 0], expected, 1e-5)


def test_likeness_is_blind_to_a_common_style_and_not_to_content():
    s, other, style = torch.randn(4, 5000), torch.randn(4, 5000), torch.randn(5000)
    source, restyled, mixed = (pir.Batch(None, list(x.chunk(2, 1))) for x in (s, 2 * s + style, s + other))
    assert float(pir.likeness(source, restyled)) == pytest.approx(1)
    assert float(pir.likeness(source, mixed)) == pytest.approx(0.5**0.5, abs=0.02)


@pytest.mark.parametrize(("changed", "direction"), [({}, -1), ({"keep": 1}, 1), ({"keep": 0}, 0), ({"batch": 1}, 0)])
def test_lambda1_rises_while_content_slips(changed, direction):
    trainer = trainer_for(**changed)
    trainer.iterate(trainer.plan(3))
    assert (trainer.lambda1 - trainer.settings.lambda1).sign() == direction


@pytest.mark.parametrize(("share", "settle", "expected"), [(1 / 16, 0.5, 0.25), (1 / 16, 0, 1), (4, 0.5, 1)])
def test_the_generators_steps_shrink_with_lambda1_and_never_grow(share, settle, expected):
    trainer = trainer_for(settle=settle)
    trainer.lambda1 *= share
    before = trainer.G_T.const.detach().clone()
    trainer.iterate(trainer.plan(1))
    moved = (trainer.G_T.const.detach() - before).abs().median()  # Adam's first step is as long as its rate
    assert float(moved) == pytest.approx(expected * trainer.settings.lr_g, rel=0.01)


@pytest.mark.parametrize("recipe", pir.RECIPES)
def test_an_iteration_could_be_replayed(recipe):
    """What a CUDA graph needs: the same calls with the same constants each time, and no look at a tensor's values."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            leaves = tree_leaves((args, kwargs))
            calls[-1].append((str(function), [x.shape if isinstance(x, torch.Tensor) else x for x in leaves]))
            return function(*args, **kwargs or {})

    trainer, calls = trainer_for(recipe, f_steps=1), []
    for _ in range(3):  # the first creates Adam's state
        calls.append([])
        with Recorder():
            trainer.iterate(pir.Plan(True, True, True, True, True))
        calls[-1] = [call for call in calls[-1] if call[0].startswith("aten")]
    assert len(calls[1]) > 1000 and calls[1] == calls[2]
    assert not any(re.search("local_scalar|nonzero", name) for name, _ in calls[1])


def test_above_256_px_the_translator_and_lpips_work_at_256():
    trainer = trainer_for()
    encoded = pir.encode(trainer.F, trainer.as_batch(torch.rand(1, 3, 512, 512)))
    assert encoded.features[0].shape[1:3] == (256, 256) and encoded.content.shape[2:] == (64, 64)


@needs_gpu
@pytest.mark.parametrize("recipe", pir.RECIPES)
def test_cuda_graphs_train_as_plain_calls_do(recipe):
    moves = []
    for graphs in (False, True):
        trainer = trainer_for(recipe, device="cuda", lr_g=1e-5, lr_d=1e-5, f_steps=1, lambda1=0)
        start = trainer.G_T.convs[-1].weight.detach().clone()
        stepper = pir.Stepper(trainer.plan, trainer.iterate, 0, trainer.device)
        stepper.stream = stepper.stream if graphs else None
        for step in range(48):
            stepper(step)
        assert bool(stepper.graphs) == graphs
        moves.append(trainer.G_T.convs[-1].weight - start)
    assert_near(*moves, 0.05)


# ======================================================================================================================
# Checkpoints
# ======================================================================================================================


def test_a_full_size_network_computes_what_rosinalitys_code_does():
    """The pinned keys, shapes and numbers come from rosinality/stylegan2-pytorch bef283a on these weights."""
    channels = [512, 512, 512, 512, 512, 256, 128]
    content = pir.export_networks(pir.Generator([512] * 9, channels), pir.Discriminator(channels))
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


def pickled(content):
    file = io.BytesIO()
    CallPickler(file, 4).dump(content)
    return file.getvalue()


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def nvidia_names(G, D, column):
    for net, table in ((G, pir.generator_names()), (D, pir.discriminator_names(G.size))):
        weights = net.state_dict()
        yield {row[column]: weights[row[0]] for row in table if row[0] in weights}


def nvidia_torch_file(G, D, extra=None, without="?"):
    def module(tensors, **options):
        children = {key.split(".")[0] for key in tensors if "." in key}
        state = {
            "_parameters": {k: torch.nn.Parameter(x) for k, x in tensors.items() if k == "weight"},
            "_buffers": {k: x.squeeze() for k, x in tensors.items() if "." not in k and k != "weight"},
            "_modules": {
                name: module({k.partition(".")[2]: x for k, x in tensors.items() if k.startswith(f"{name}.")})
                for name in sorted(children)
            },
        }
        record = {"module_src": "raise SystemExit", "state": state | options}
        return Call("torch_utils.persistence._reconstruct_persistent_obj", record)

    g, d = nvidia_names(G, D, 2)
    d = {key: x for key, x in d.items() if without not in key}
    clamp = G.clamp if G.clamp < math.inf else None
    g, d = module(g | (extra or {}), conv_clamp=clamp), module(d, conv_clamp=clamp, group_size=D.group)
    return pickled({"G_ema": g, "D": d, "training_set_kwargs": Call("dnnlib.util.EasyDict"), "gain": np.float64(1)})


def nvidia_tf_file(G, D):
    def network(tensors):
        variables = [("lod", np.float32(0))]
        for key, x in tensors.items():
            x = x.numpy()[..., ::-1, ::-1] if key.endswith("up/weight") else x.numpy()
            if key.endswith("weight"):
                x = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T
            variables.append((key, x[0] if key.endswith("strength") else x - key.endswith("mod_bias")))
        state = {"variables": variables, "components": {}, "static_kwargs": {"mbstd_group_size": 4}}
        return Call("dnnlib.tflib.network.Network", state=state)

    g, d = map(network, nvidia_names(G, D, 3))
    return pickled((None, d, g))


def file_of(kind, G, D):
    content = pir.export_networks(G, D)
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
            return nvidia_torch_file(G, D)
        case "nvidia tf":
            return nvidia_tf_file(G, D)


FORMATS = ["rosinality", "old container", "nvidia torch", "nvidia tf", "no kernels", "module prefix", "e4e"]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_loads_under_any_name(tmp_path, kind):
    G, D = tiny_networks()
    (tmp_path / "550000").write_bytes(file_of(kind, G, D))
    loaded_G, loaded_D = pir.load_networks(tmp_path / "550000")
    z = pir.fixed_latents(G, 8)
    assert_near(loaded_G(z), G(z), 1e-6)
    if kind in FORMATS[:4]:
        assert_near(loaded_D(G(z)), D(G(z)), 1e-6)
    else:
        assert loaded_D is None


def test_nvidias_clamp_and_group_survive_loading_and_saving(tmp_path):
    G, D = tiny_networks(clamp=0.5, group=8)
    (tmp_path / "a").write_bytes(nvidia_torch_file(G, D))
    G2, D2 = pir.build_networks(pir.export_networks(*pir.load_networks(tmp_path / "a")))
    z = pir.fixed_latents(G, 8)
    assert torch.equal(D2(G2(z)), D(G(z)))
    assert not torch.allclose(G(z), tiny_networks()[0](z))


def test_missing_noise_maps_are_the_same_each_time():
    g = {k: x for k, x in pir.export_networks(*tiny_networks())["g_ema"].items() if not k.startswith("noises")}
    first, second = (pir.build_networks({"g_ema": g})[0] for _ in range(2))
    assert torch.equal(first(torch.ones(1, 12)), second(torch.ones(1, 12)))


def changed(key, value=None):
    g = pir.export_networks(*tiny_networks())["g_ema"] | {key: value}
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
    "checksum": lambda: flipped_bit(file_of("rosinality", *tiny_networks())),
    "no StyleGAN2 generator": lambda: saved({"fc.weight": torch.ones(2)}),
    "is missing": lambda: changed("convs.1.conv.modulation.bias"),
    "no part of a standard": lambda: changed("convs.1.attention.weight", torch.ones(2)),
    "has shape": lambda: changed("to_rgb1.bias", torch.ones(1, 4, 1, 1)),
    "not finite": lambda: changed("to_rgb1.bias", torch.full((1, 3, 1, 1), math.nan)),
    "blur filter": lambda: changed("convs.0.conv.blur.kernel", torch.ones(4, 4)),
    "newer version": lambda: saved({"pir_format": pir.FORMAT + 1}),
    "StyleGAN3": lambda: nvidia_torch_file(*tiny_networks(), {"synthesis.input.freqs": torch.ones(2)}),
    "conditional": lambda: nvidia_torch_file(*tiny_networks(), {"mapping.embed.weight": torch.ones(2)}),
    "skip branches": lambda: nvidia_torch_file(*tiny_networks(), without="skip"),
    "asks to run": lambda: pickle.dumps(MakesAFolder()),
    "never run": lambda: saved({"g_ema": MakesAFolder()}),
    "bad.pt": lambda: pickled(Call("torch.storage._load_from_bytes", saved(MakesAFolder()))),
}


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_refused_with_its_name_and_cause(folder, cause):
    Path("bad.pt").write_bytes(BAD_CHECKPOINTS[cause]())
    message = refusal(command, "sample --source bad.pt --out out")
    assert "bad.pt" in message and cause in message
    assert not Path("was-run").exists()


@pytest.mark.parametrize("kind", FORMATS)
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
    data, requests = Path("source.pt").read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write({"/whole": data, "/cut": data[:5000]}.get(self.path, b"<html>"))

    monkeypatch.setenv("TORCH_HOME", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("cut", "page", "missing"):
            assert f"{url}/{name}" in refusal(command, f"sample --source {url}/{name} --out out")
            assert not list(Path("cache/hub/checkpoints").iterdir())
        monkeypatch.setitem(pir.PUBLISHED, "ffhq256", f"{url}/whole")
        assert pir.load_networks("ffhq256")[0].size == pir.load_networks(f"{url}/whole")[0].size == 16
        server.shutdown()
    assert requests.count("/whole") == 1


def test_a_failed_vgg_download_is_a_clear_error(folder):
    environment = os.environ | {"HF_HUB_CACHE": "empty", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([*SCRIPT, *QUICK.split()], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"pir: could not get timm/vgg16\S+ from huggingface.co: .*\n", result.stderr)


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
    assert pir.read_image(tmp_path / "a.png", 16)[:, 0, 0].tolist() == pytest.approx([0, 0, 255], abs=2)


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
    monkeypatch.setattr(pir, "MAX_PIXELS", 500)
    assert "24 x 24 is more than 500 pixels" in refusal(adapt)
    monkeypatch.setattr(pir, "MAX_IMAGES", 2)
    assert "more than 2 pictures" in refusal(adapt)


@pytest.mark.parametrize(("count", "batch"), [(1, 6), (9, 1), (200, 3)])
def test_any_number_of_images_and_any_batch(folder, capsys, count, batch):
    Path("many").mkdir()
    for i in range(count):
        noise_picture(i).save(f"many/{i}.png")
    adapt(f"--target {'many/0.png' if count == 1 else 'many'} --batch {batch} --path-length 2 --out out")
    assert capsys.readouterr().out.startswith(f"{count} image")
    assert torch.load("out/generator.pt", weights_only=True)["step"] == 2


# ======================================================================================================================
# Runs and commands
# ======================================================================================================================


def test_the_script_and_its_ops_work_alone_in_an_empty_folder(folder):
    shutil.copy(pir.__file__, folder)
    shutil.copytree(Path(stylegan2_ops.__file__).parent, "stylegan2_ops")
    subprocess.run([sys.executable, "-E", "pir.py", *QUICK.split()], check=True)
    assert set(contents("runs/target")) == {"state.pt", "generator.pt", "samples.png", "log.csv"}
    assert Image.open("runs/target/samples.png").size == (10 * 16, 4 * 16)
    header, *rows = Path("runs/target/log.csv").read_text().splitlines()
    assert header.startswith("step,seconds,D,") and rows[-1].startswith("2,")
    z = torch.ones(1, 12)
    assert not torch.allclose(pir.load_networks("runs/target/generator.pt")[0](z), tiny_networks()[0](z))


def test_a_result_is_a_source_and_a_source_needs_no_discriminator(folder, capsys):
    Path("source.pt").write_bytes(file_of("module prefix", *tiny_networks()))
    adapt("--out first")
    assert "no discriminator" in capsys.readouterr().out
    adapt("--source first/generator.pt --out second --lr-g 0")
    assert "no discriminator" not in capsys.readouterr().out
    first, second = (pir.load_networks(f"{out}/generator.pt")[0](torch.ones(1, 12)) for out in ("first", "second"))
    assert torch.equal(first, second)


@pytest.mark.parametrize("flags", ["", "--recipe paper --f-steps 1"])
def test_an_extended_run_equals_an_unbroken_one(folder, flags):
    adapt(f"{flags} --out whole --steps 6")
    adapt(f"{flags} --out parts --steps 3")
    assert weights_of("parts") != weights_of("whole")
    adapt(f"{flags} --out parts --steps 6")
    assert weights_of("parts") == weights_of("whole")


def test_the_seed_matters(folder):
    adapt("--out a")
    adapt("--out b --seed 1")
    assert weights_of("a") != weights_of("b")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_continues_exactly(folder, stop):
    process = subprocess.Popen([*SCRIPT, *QUICK.split(), "--steps", "9999", "--save-every", "0"])
    try:
        while not Path("runs/target/log.csv").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.wait(60) == (-stop if stop == signal.SIGKILL else 128 + stop)
    finally:
        process.kill()
    steps = torch.load("runs/target/state.pt", weights_only=True)["step"] + 2
    adapt(f"--steps {steps}")
    adapt(f"--steps {steps} --out whole")
    assert weights_of("runs/target") == weights_of("whole")


def test_ctrl_c_saves_the_step_in_hand(folder, monkeypatch):
    iterate = pir.Trainer.iterate
    monkeypatch.setattr(pir.Trainer, "iterate", lambda *a: (signal.raise_signal(signal.SIGINT), iterate(*a)))
    with pytest.raises(SystemExit):
        adapt()
    assert torch.load("runs/target/state.pt", weights_only=True)["step"] == 1


def test_a_full_disk_leaves_the_last_save_whole(folder):
    adapt()
    before, limits = contents("runs/target"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["state.pt"]) // 2, limits[1]))
    try:
        message = refusal(adapt, "--steps 3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "state.pt could not be written" in message
    assert contents("runs/target") == before and not list(Path("runs/target").glob(".partial*"))


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(folder, monkeypatch):
    adapt()
    before = contents("runs/target")
    monkeypatch.setattr(pir, "L_G", lambda logits: logits.mean() * math.nan)
    assert "no longer finite" in refusal(adapt, "--steps 4")
    assert contents("runs/target") == before


def test_running_out_of_memory_names_the_setting(folder, monkeypatch):
    monkeypatch.setattr(pir, "L_G", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "lower --batch" in refusal(adapt)


def test_another_runs_folder_is_refused(folder):
    adapt("--out out")
    before = contents("out")
    torch.save(pir.export_networks(*tiny_networks(seed=1)), "other.pt")
    for flag, value in (("--source", "other.pt"), ("--target", "target/0.png"), ("--lambda1", "9"), ("--seed", "1")):
        assert f"another {flag}" in refusal(adapt, f"--out out {flag} {value}")
    assert "its own input" in refusal(adapt, "--out out --source out/generator.pt")
    with pir.claimed(Path("out")):
        assert "another run is using it" in refusal(adapt, "--out out")
    assert contents("out") == before
    Path("out/state.pt").unlink()
    assert "choose a new --out" in refusal(adapt, "--out out")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch 0", "--batch must be"),
        ("--lr-g nan", "--lr-g must be"),
        ("--steps many", "--steps"),
        ("--f-kernel 4", "--f-kernel must be"),
        ("--recipe slow", "--recipe must be"),
        ("--device cuda:99", "not available"),
        ("--colour red", "--colour"),
        ("--target nowhere", "nowhere"),
        ("--out source.pt/run", "cannot write"),
        ("--out target/run", "inside --target"),
    ],
)
def test_mistakes_are_caught_before_anything_is_loaded(folder, monkeypatch, flags, cause):
    monkeypatch.setattr(pir, "locate", lambda _: pytest.fail("the source was looked for"))
    assert cause in refusal(adapt, flags)


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/your-pictures.md", "pir.py"])
def test_the_documented_commands_work(folder, page):
    root = Path(pir.__file__).parent
    shutil.copy(root / "ffhq.pt", ".")
    shutil.copytree(root / "data", "data")
    Path("source.pt").rename("ffhq256")  # a file of that name is taken before the download
    Path("target").rename("my-pictures")
    text = (root / page).read_text()
    commands = re.findall(r"^ *(?:pip install .* && )?python pir\.py (.*?)(?: +#.*)?$", text, re.M)
    assert commands
    for line in commands:
        command(f"{line} --steps 1 --batch 2 --f-warmup 1 --f-steps 1" if "--target" in line else line)
        out = re.search(r"--out (\S+)", line)
        assert any(Path(out[1] if out else "runs").rglob("*.[pg][ni][gf]"))
    for snippet in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(snippet)


def stored_layout(out):
    state, result = (torch.load(f"{out}/{name}.pt", weights_only=True) for name in ("state", "generator"))
    tensors = [state["weights"], result["translator"], result["g_ema"], result["d"]]
    layout = [sorted(state), sorted(result), sorted(state["identity"]), len(state["log"][0])]
    layout += [[(key, tuple(x.shape)) for key, x in weights.items()] for weights in tensors]
    return result["pir_format"], zlib.crc32(repr(layout).encode())


def test_the_stored_format_changes_only_with_its_version(folder):
    """Users' files must open in every later release: a new layout needs a new version and a migration."""
    adapt("--steps 4")
    assert stored_layout("runs/target") == (3, 696049408)


@pytest.mark.parametrize(("layout", "later"), [((1, 470290121), ["shift", "settle"]), ((2, 1804320085), ["settle"])])
def test_a_run_in_an_older_format_opens_and_continues(folder, layout, later):
    adapt("--out old --settle 0")
    for name, settings in (("state", "identity"), ("generator", "settings")):
        content = torch.load(f"old/{name}.pt", weights_only=True)
        content[settings] = {key: x for key, x in content[settings].items() if key not in later}
        torch.save(content | {"pir_format": layout[0]}, f"old/{name}.pt")
    assert stored_layout("old") == layout
    command("translate --source old/generator.pt --out drawn target")
    assert "another --shift (0.0), --settle (0.0)" in refusal(adapt, "--out old --shift 1")
    adapt("--out old --steps 6 --settle 0")
    adapt("--out new --steps 6 --settle 0")
    assert weights_of("old") == weights_of("new")


def test_sample(folder):
    G, _ = tiny_networks()
    command("sample --source source.pt --out few --count 2 --device cpu")
    command("sample --source source.pt --out more --count 3 --device cpu")
    assert sorted(contents("more")) == ["00000.png", "00001.png", "00002.png"]
    few, more = (pir.read_images(pir.find_images(out), 16).int() for out in ("few", "more"))
    assert (few - more[:2]).abs().max() <= 1
    assert "would be overwritten" in refusal(command, "sample --source source.pt --out few --seed 1")

    np.save("z.npy", z := np.random.default_rng(1).normal(size=(2, 12)))
    command("sample --source source.pt --out given --latents z.npy --truncation 0.5 --device cpu")
    expected = G.synthesise((G.styles(torch.tensor(z).float()) + G.mean_w()) / 2).clamp(-1, 1)
    assert (pir.to_float(pir.read_images(pir.find_images("given"), 16)) - expected).abs().max() < 1 / 127
    np.save("z.npy", z[:, :5])
    assert "rows of 12" in refusal(command, "sample --source source.pt --out wrong --latents z.npy")

    command("sample --source source.pt --beside source.pt --out film --count 3 --interpolate")
    with Image.open("film/interpolation.gif") as film:
        assert (film.size, film.n_frames) == ((32, 16), 60)


def test_translate(folder):
    adapt()
    before = contents("target")
    command("translate --source runs/target/generator.pt --out drawn target --device cpu")
    F, size = pir.load_translator("runs/target/generator.pt")
    photos, drawn = (pir.to_float(pir.read_images(pir.find_images(name), size)) for name in ("target", "drawn"))
    assert F.target_style.any() and (drawn - F(photos)).abs().max() < 1 / 127
    assert "overwritten" in refusal(command, "translate --source runs/target/generator.pt --out target target/0.png")
    assert "both become" in refusal(command, "translate --source runs/target/generator.pt --out x target drawn")
    assert "no translator" in refusal(command, "translate --source source.pt --out x target")
    assert contents("target") == before
