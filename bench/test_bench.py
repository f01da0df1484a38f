"""Tests of the measurements."""

import json
import signal
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_fid import fid_score, inception

import pir
from bench import baselines, draw_sketches, metrics, speed, tables, train_source
from stylegan2_ops import checkpoints, pictures, runs
from test_pir import changes, folder, networks_in, noise_picture, official_lpips, seeded, tiny_networks  # noqa: F401


def test_fid_has_its_closed_form():
    a = torch.randn(40, 6, dtype=torch.float64)
    expected = (2 * a.mean(0) + 1).square().sum() + 4 * a.var(0).sum()  # 3a + 1 has 9 times the covariance
    assert metrics.frechet_distance(a, 3 * a + 1) == pytest.approx(expected)


def test_fid_asks_no_float64_of_the_device():
    class OnAMac(torch.Tensor):
        def double(self):
            raise TypeError("MPS has no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    a = torch.randn(9, 3).as_subclass(OnAMac)
    assert metrics.frechet_distance(a, a + 1) == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize(("rows", "tolerance"), [(200, 1e-6), (12, 1e-3)])
def test_fid_equals_pytorch_fids(rows, tolerance):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(300, 32)) @ rng.normal(size=(32, 32)), rng.normal(1, 2, size=(rows, 32))
    expected = fid_score.calculate_frechet_distance(a.mean(0), np.cov(a.T), b.mean(0), np.cov(b.T))
    assert metrics.frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected, rel=tolerance)


def test_pytorch_fids_weights_file_gives_its_features(tmp_path, monkeypatch):
    weights = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    torch.save(weights, tmp_path / "fid.pth")
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    ours = metrics.Scorer(images, None, torch.device("cpu"), str(tmp_path / "fid.pth")).real
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: weights)
    theirs = inception.InceptionV3().eval()(images / 255)[0].flatten(1)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_intra_lpips_equals_loops_over_the_lpips_package(official_lpips):  # noqa: F811
    shots = torch.tensor([20, 230, 128]).view(3, 1, 1, 1) + torch.randint(-20, 20, (3, 3, 32, 32))
    samples = (shots[[0, 0, 0, 1, 1, 2]] + torch.randint(-5, 5, (6, 3, 32, 32))).byte()

    def distance(a, b):
        return official_lpips(pictures.to_float(a[None]), pictures.to_float(b[None])).item()

    nearest = [np.argmin([distance(x, shot) for shot in shots]) for x in samples]
    assert nearest == [0, 0, 0, 1, 1, 2]  # and a cluster of one does not count
    means = [np.mean([distance(*pair) for pair in combinations(members, 2)]) for members in (samples[:3], samples[3:5])]
    expected = np.mean(means), np.std(means)
    assert metrics.intra_lpips(pir.LPIPS(), samples, shots.byte()) == pytest.approx(expected, abs=1e-5)


def test_pairing_survives_a_change_of_style_but_not_of_order():
    source = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    grey, lpips = source.float().mean(1, keepdim=True).expand(-1, 3, -1, -1).byte(), pir.LPIPS()
    assert metrics.pairing(lpips, grey, source) == 1
    assert metrics.pairing(lpips, grey[[1, 0, 2, 3, 4, 5, 6, 7]], source) == 0.75


def test_the_probe_is_not_swayed_by_the_sizes_of_the_classes():
    torch.manual_seed(0)
    probe = metrics.fit_probe(torch.randn(100, 2) + 1, torch.randn(3000, 2) - 1)
    assert probe(torch.tensor([[0.3, 0.3], [-0.3, -0.3]])).tolist() == [True, False]


def test_cdcs_loss_equals_its_definition():
    source, target = torch.randn(2, 3, 4, 2, 2, 2)  # 3 layers of 4 samples
    layers, total = torch.tensor([2, 0, 1, 2]), 0
    for i, layer in enumerate(layers):
        p, q = (
            torch.stack(
                [torch.cosine_similarity(x[i].flatten(), x[j].flatten(), 0) for j in range(4) if j != i]
            ).softmax(0)
            for x in (source[layer], target[layer])
        )
        total += (p * (p / q).log()).sum() / 12
    assert baselines.distance_consistency(list(source), list(target), layers) == pytest.approx(float(total), rel=1e-4)


def test_rssas_losses_see_structure_and_not_channel_order():
    x = torch.randn(3, 6, 16, 16)
    for loss in (baselines.self_correlation, lambda s, t: baselines.disturbance_correlation(s, t, 4)):
        assert loss(x, x.roll(1, 1)) < 1e-6 and loss(x, x.roll(2, 3)) > 1e-3


def trainer_of(name):
    method = tables.METHODS[name]
    small = dict(device="cpu", precision="float32", f_width=4, shift=0, settle=0, batch=3)
    settings = pir.Settings(source="", target="", **method.settings | small)
    size = 64 if name == "FreezeD" else 32
    G, D = pir.Generator([8, 8], [8] * (size.bit_length() - 2)), pir.Discriminator([8] * (size.bit_length() - 2))
    trainer = method.trainer(G, D, torch.randint(256, (2, 3, size, size), dtype=torch.uint8), settings)
    trainer.inversion_steps = 1
    trainer.prepare()
    return trainer


@pytest.mark.parametrize("name", [name for name, method in tables.METHODS.items() if method.trainer is not pir.Trainer])
def test_each_variation_trains_what_it_should(name):
    trainer = trainer_of(name)
    moved = changes(trainer, lambda: [trainer.iterate(trainer.plan(step)) for step in (0, 3)])
    assert checkpoints.all_finite(trainer.parameters()) and "G_S" not in networks_in(moved)
    assert ("D.from_rgb.weight" in moved) == (name != "FreezeD") and "D.conv.weight" in moved
    assert ("G_T.convs.5.weight" in moved) == (name != "MineGAN")
    assert (trainer.losses["rec"] > 0) == (name not in ("Fine-tuning", "FreezeD", "MineGAN"))
    if name == "MineGAN":
        assert "miner.0.weight" in moved
        assert "G_T.convs.5.weight" in changes(trainer, lambda: trainer.iterate(trainer.plan(101)))


def test_a_rival_is_taken_at_its_best_and_at_its_best_that_pairs_in_time():
    stops = [(90, 1.0, 1), (80, 0.9, 2), (70, 0.5, 3), (60, 0.95, 9), (65, 0.1, 10)]
    curve = [[{"fid": fid, "pairing": pairing, "seconds": seconds}] for fid, pairing, seconds in stops]
    assert [stop[0]["fid"] for _, stop in tables.chosen("CDC", curve, budget=5)] == [60, 80]


def test_the_metrics_command_and_a_study_that_continues(folder, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(metrics, "inception", lambda _: torch.nn.Sequential(torch.nn.AvgPool2d(99), torch.nn.Flatten()))
    common = dict(source="source.pt", real="target", target="target", samples=12, device="cpu")
    metrics.main(metrics.Options(**common, original="source.pt"))
    scores = json.loads(capsys.readouterr().out)
    assert scores["pairing"] == 1 and scores["balance"] == pytest.approx(
        1000 * scores["intra"] / scores["fid"], rel=0.01
    )

    monkeypatch.setattr(speed, "CYCLE", 1)
    monkeypatch.setitem(tables.METHODS, "PIR, default", tables.Method("methods", settings=dict(shift=0, settle=0)))
    options = tables.Options(**common, out="study", max_steps=1, only="default")
    tables.main(options)
    written = Path("study/pir-default-seed0.json").stat().st_mtime_ns
    options.only = "default|^cdc-seed[01]"
    tables.main(options)
    assert Path("study/pir-default-seed0.json").stat().st_mtime_ns == written
    assert "| CDC | 2 | 1 |" in Path("study/tables.md").read_text()
    assert Image.open("study/table-methods.png").height == 3 * 16
    for change in (dict(real="target/0.png"), dict(others="target"), dict(max_steps=2)):
        with pytest.raises(pir.UserError, match="other than this study"):
            tables.Study(replace(options, **change))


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


def test_the_bundled_sketches_are_what_the_script_draws(tmp_path):
    root = Path(pir.__file__).parent
    draw_sketches.main(draw_sketches.Options(source=str(root / "ffhq.pt"), out=str(tmp_path)))
    drawn, bundled = (metrics.load_folder(str(path), 64).float() for path in (tmp_path, root / "data/sketches"))
    assert len(bundled) == 10 and (drawn - bundled).abs().mean() < 1
    assert (root / "ffhq.pt").stat().st_size < 15e6


def test_speed_counts_the_work_of_each_recipe(folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(speed, "WORK", {name: work | dict(batch=1, f_width=4) for name, work in speed.WORK.items()})
    options = speed.Options(device="cpu", iterations=1)
    fast, release, paper = (
        float(speed.iteration_row(options, "source.pt", w, "float32")[4]) for w in ("fast", "release", "paper")
    )
    assert 1.5 < paper / release < 2 and 0 < fast < release / 2  # the steps of F are most of the work
