"""Tests of pir.py and stylegan2_ops. With a GPU, the kernels' tests run on it; without, on the host."""

import ctypes
import math
import shutil
import subprocess

import pytest
import torch
from torch.nn import functional as fn

import pir
import stylegan2_ops
from stylegan2_ops import conv2d, fused_bias_act, kernels, launcher, upfirdn2d

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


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
