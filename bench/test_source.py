"""Tests of the bundled source's training, and of its drawings."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pir
from bench import draw_sketches, grow_source, metrics, source_parts, train_source
from stylegan2_ops import checkpoints, pictures, runs
from test_pir import folder, noise_picture, seeded, tiny_networks  # noqa: F401


def test_deblocking_brings_a_jpeg_nearer_its_original_and_leaves_other_files(tmp_path):
    across = np.linspace(0, 6, 64)
    smooth = Image.fromarray((128 + 90 * np.sin(across + across[:, None] ** 1.3)).astype(np.uint8)).convert("RGB")
    smooth.save(tmp_path / "a.png")
    smooth.save(tmp_path / "a.jpg", quality=15)
    original, blocky = pictures.read_images([tmp_path / "a.png", tmp_path / "a.jpg"], 64).float()
    assert torch.equal(source_parts.deblocked(tmp_path / "a.png", 64).float(), original)
    assert (source_parts.deblocked(tmp_path / "a.jpg", 64) - original).norm() < 0.9 * (blocky - original).norm()


def test_a_grown_source_has_twice_the_size_and_a_discriminator(folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(train_source, "CODE", 3)
    monkeypatch.setattr(grow_source, "STAGES", (grow_source.STAGES[0]._replace(until=0.5), grow_source.STAGES[-1]))
    options = dict(source="target", out="grown", steps=2, batch=2, device="cpu")
    with pytest.raises(pir.UserError, match="64 px or more"):
        train_source.main(train_source.Options(grow="source.pt", **options))
    small = pir.Generator([8, 8], [8] * 5)
    torch.save(checkpoints.export(small), "small.pt")
    train_source.main(train_source.Options(grow="small.pt", **options))
    (G, D), z = pir.load_networks("grown/generator.pt"), torch.randn(2, 8)
    before, after = small.eval()(z), pir.shrink(G(z), 64)
    assert G.size == D.size == 128 and torch.cosine_similarity(before.flatten(), after.flatten(), 0) > 0.8
    assert np.loadtxt("grown/log.csv", delimiter=",", skiprows=1).all()  # every loss took part


def test_codes_look_like_latents_and_keep_their_order():
    skewed = torch.rand(2000, 4).square()
    codes = train_source.gaussianise((skewed - skewed.mean(0)) / skewed.std(0))
    along = codes @ torch.nn.functional.normalize(torch.randn(4, 50), dim=0)
    assert ((along**4).mean(0) - 3).abs().mean() < 0.25 and (codes**3).mean(0).abs().max() < 0.3  # from 0.64
    assert torch.corrcoef(torch.cat([skewed, codes], 1).T).diagonal(4).min() > 0.9


def test_source_training_continues_exactly_and_its_result_loads(folder, monkeypatch):  # noqa: F811
    def train(out):
        train_source.main(train_source.Options(source="target", out=out, steps=4, batch=2, device="cpu"))
        return runs.digest(p for network in pir.load_networks(f"{out}/generator.pt") for p in network.parameters())

    with pytest.raises(pir.UserError, match="pictures or more"):
        train("whole")
    monkeypatch.setattr(train_source, "CODE", 3)
    monkeypatch.setattr(train_source, "CHANNELS", [8] * 5)
    whole, iterate = train("whole"), train_source.SourceTrainer.iterate
    with monkeypatch.context() as patch:
        patch.setattr(
            train_source.SourceTrainer, "iterate", lambda *a: (iterate(*a), signal.raise_signal(signal.SIGINT))
        )
        with pytest.raises(KeyboardInterrupt):
            train("parts")
    assert torch.load("parts/state.pt", weights_only=True)["step"] == 1
    assert train("parts") == whole


def test_the_bundled_sketches_are_what_the_script_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(draw_sketches, "SITTERS", draw_sketches.SITTERS[:2])
    root = Path(pir.__file__).parent
    draw_sketches.main(draw_sketches.Options(source=str(root / "ffhq.pt"), out=str(tmp_path)))
    drawn, bundled = (metrics.load_folder(str(path), 64).float() for path in (tmp_path, root / "data/sketches"))
    assert len(bundled) == 10 and (drawn - bundled[:2]).abs().mean() < 1
    assert (root / "ffhq.pt").stat().st_size < 15e6
