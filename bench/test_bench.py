"""Tests of the measurements."""

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_fid import fid_score, inception

import pir
from bench import baselines, jobs, methods, metrics, report, speed, tables
from stylegan2_ops import pictures
from test_pir import assert_near, folder, large_networks, needs_gpu, official_lpips, seeded  # noqa: F401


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
    ours = metrics.inception(torch.device("cpu"), str(tmp_path / "fid.pth"))(pictures.to_float(images))
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: weights)
    theirs = inception.InceptionV3().eval()(images / 255)[0].flatten(1)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_dinov2_gives_the_features_of_its_published_preprocessing():
    from transformers import AutoImageProcessor, AutoModel

    name, revision = metrics.DINOV2
    photo = pictures.square(pictures.open_picture(Path(pir.__file__).parent / "docs/photo.jpg"), 224)
    processor = AutoImageProcessor.from_pretrained(name, revision=revision, size={"shortest_edge": 224})
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(name, revision=revision)(**processor(photo, return_tensors="pt"))
        ours = metrics.dinov2(torch.device("cpu"))(pictures.to_float(photo[None]))
    assert (ours - theirs.last_hidden_state[:, 0]).norm() < 1e-3 * ours.norm()


def test_intra_lpips_equals_loops_over_the_lpips_package(official_lpips):  # noqa: F811
    shots = torch.tensor([20, 230, 128]).view(3, 1, 1, 1) + torch.randint(-20, 20, (3, 3, 32, 32))
    samples = (shots[[0, 0, 0, 1, 1, 2]] + torch.randint(-5, 5, (6, 3, 32, 32))).byte()

    def distance(a, b):
        return official_lpips(pictures.to_float(a[None]), pictures.to_float(b[None])).item()

    nearest = [np.argmin([distance(x, shot) for shot in shots]) for x in samples]
    assert nearest == [0, 0, 0, 1, 1, 2]  # and a cluster of one does not count
    means = [np.mean([distance(*pair) for pair in combinations(members, 2)]) for members in (samples[:3], samples[3:5])]
    to_nearest = np.mean([distance(x, shots[i]) for x, i in zip(samples, nearest, strict=True)])
    expected = {"intra": np.mean(means), "intra_std": np.std(means), "nearest": to_nearest}
    assert metrics.variety(pir.LPIPS(), samples, shots.byte()) == pytest.approx(expected, abs=1e-5)


def test_pairing_survives_a_change_of_style_but_not_of_order():
    source = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    grey, lpips = source.float().mean(1, keepdim=True).expand(-1, 3, -1, -1).byte(), pir.LPIPS()
    assert metrics.pairing(lpips, grey, source) == 1
    assert metrics.pairing(lpips, grey[[1, 0, 2, 3, 4, 5, 6, 7]], source) == 0.75


def test_the_probe_is_not_swayed_by_the_sizes_of_the_classes():
    torch.manual_seed(0)
    probe = metrics.fit_probe(torch.randn(100, 2) + 1, torch.randn(3000, 2) - 1)
    assert probe(torch.tensor([[0.3, 0.3], [-0.3, -0.3]])).tolist() == [True, False]


def test_a_rival_is_shown_at_its_best_and_the_margins_are_over_its_best_that_pairs():
    def curve(*stops):
        return [[dict(zip(("steps", "seconds", "fid", "dinov2", "pairing"), stop, strict=True))] for stop in stops]

    a, b = curve((1, 10, 90, 500, 1), (2, 20, 80, 600, 0.9), (3, 30, 50, 100, 0.5)), curve((7, 50, 85, 200, 0.95))
    assert [stop[0]["fid"] for _, stop in report.chosen(a)] == [50, 80] and len(list(report.chosen(b))) == 1
    assert list(report.margins(curve((5, 5, 60, 300, 1))[0], {"A": a, "B": b})) == [
        "- FID: 25% below A at step 2, in 0.25 times its time.",
        "- DINOv2: 50% ABOVE B at step 7, in 0.10 times its time.",
    ]


@pytest.fixture
def small_judges(monkeypatch):
    monkeypatch.setattr(metrics, "inception", lambda *_: lambda x: x.mean((2, 3)))
    monkeypatch.setattr(metrics, "dinov2", lambda _: lambda x: x.std((2, 3)))


def test_the_metrics_command_gives_what_its_inputs_allow(folder, capsys, small_judges):  # noqa: F811
    def scores(source="source.pt", **given):
        metrics.main(metrics.Options(source=source, samples=12, device="cpu", **given))
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    full = scores(real="target", target="target", original="source.pt")
    assert full["pairing"] == 1 and full["balance"] == pytest.approx(1000 * full["intra"] / full["fid"], rel=0.01)
    assert full["dinov2"] != full["fid"] and scores(real="target", size=8)["dinov2"] != full["dinov2"]
    pir.adapt("source.pt", "target", out="run", steps=1, shift=0, settle=0, frame="centre", device="cpu")
    assert scores("run/generator.pt", target="target").keys() == {"intra", "intra_std", "nearest", "pairing"}
    with pytest.raises(pir.UserError, match="nothing to measure"):
        scores()


def test_a_study_tunes_the_strongest_rival_and_continues(folder, monkeypatch, small_judges):  # noqa: F811
    monkeypatch.setitem(methods.METHODS, methods.DEFAULT, methods.Method("methods", settings=dict(shift=0, settle=0)))
    common = dict(source="source.pt", real="target", target="target", samples=4, device="cpu")
    options = tables.Options(**common, out="study", max_steps=1, only="default")
    tables.main(options)
    written = Path("study/pir-default-seed0.json").stat().st_mtime_ns
    options.only = r"default|clock|^cdc-seed[01]|^cdc.*lambda1-(0\.01|30\.0)-(trial|seed0)"
    tables.main(options)
    assert Path("study/pir-default-seed0.json").stat().st_mtime_ns == written
    text = Path("study/tables.md").read_text(encoding="utf-8")
    assert "| CDC | 2 | 1 |" in text and text.count("\n- FID: ") == 2 and text.count("times its time") == 4
    assert len(list(Path("study").glob("cdc-with-*-trial-seed0.json"))) == 2
    assert Image.open("study/table-methods.png").height == 4 * 16  # the source, the default, CDC, and CDC tuned
    for change in (dict(real="target/0.png"), dict(others="target"), dict(max_steps=2)):
        with pytest.raises(pir.UserError, match="other than this study"):
            tables.Study(replace(options, **change))


def test_a_stopped_run_continues_from_its_last_save(folder, monkeypatch, small_judges):  # noqa: F811
    monkeypatch.setattr(methods, "STOPS", (2,))
    monkeypatch.setattr(tables, "STRETCH", 1)
    common = dict(source="source.pt", real="target", target="target", samples=4, device="cpu", max_steps=5)
    steps, plan = [], baselines.FineTuning.plan

    def study(out):
        tables.main(tables.Options(**common, out=out, only="^fine-tuning-seed0", save_every=0))
        return Path(out, "fine-tuning-seed0.json").read_text()

    def stopping_once(trainer, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return plan(trainer, step)

    whole = study("whole")
    monkeypatch.setattr(baselines.FineTuning, "plan", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        study("parts")
    assert study("parts") == whole and steps == [0, 1, 2, 3, 3, 4] and not list(Path("parts").glob("*.pt"))
    monkeypatch.setattr(methods, "STOPS", (3,))  # its scores would no longer line up with a new seed's
    with pytest.raises(pir.UserError, match="other than this study"):
        study("parts")


def test_each_domain_gets_its_own_study_and_one_clock(folder, monkeypatch, small_judges):  # noqa: F811
    monkeypatch.setitem(methods.METHODS, methods.DEFAULT, methods.Method("methods", settings=dict(shift=0, settle=0)))
    shutil.copytree("target", "fewer", ignore=shutil.ignore_patterns("0.png"))
    common = dict(source="source.pt", samples=4, device="cpu", max_steps=2, only="default", ablations=False)
    tables.main(tables.Options(**common, target="{}", real="{}", each="target,fewer", out="both", together=2))
    tables.main(tables.Options(**common, target="fewer", real="fewer", out="alone"))

    def read(study, job):
        return Path(study, f"pir-default-{job}.json").read_text()

    assert read("alone", "seed0") == read("both/fewer", "seed0") != read("both/target", "seed0")
    assert read("both/fewer", "clock") == read("both/target", "clock")
    with pytest.raises(pir.UserError, match="--each needs"):
        tables.main(tables.Options(**common, target="{}", real="target", each="target", out="neither"))


def test_steps_beyond_a_clock_count_at_its_last_rate():
    clock = [(200, 9.0), (300, 10.0), (500, 14.0)]
    assert [report.timed(clock, steps)["seconds"] for steps in (200, 500, 1000)] == [9, 14, 24]


def test_tasks_take_turns_and_the_next_begins_when_one_ends():
    left, turns = {"a": 3, "b": 1, "c": 1}, []

    def task(name):
        for _ in range(left[name]):
            turns.append(name)
            yield
        del left[name]

    jobs.side_by_side(lambda: {name: task(name) for name in left}, 2)
    assert "".join(turns) == "abaac"


@needs_gpu
def test_jobs_train_side_by_side_as_they_do_alone():
    G, D = large_networks(128)
    images = torch.randint(256, (3, 3, 128, 128), dtype=torch.uint8)

    def moves(together):
        settings = dict(source="", target="", device="cuda", shift=0, settle=0, lr_g=1e-5, lr_d=1e-5)
        begun = [jobs.Job(partial(pir.Trainer, G, D, images), pir.Settings(**settings, seed=seed)) for seed in (0, 1)]
        tasks = {str(i): job.advance(48) for i, job in enumerate(begun)}
        jobs.side_by_side(lambda: {name: task for name, task in tasks.items() if task.gi_frame}, together)
        return [job.trainer.G_T.convs[-1].weight.cpu() - G.convs[-1].weight for job in begun]

    for together, alone in zip(moves(2), moves(1), strict=True):
        assert_near(together, alone, 0.1)


def test_speed_counts_the_work_of_each_recipe(folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(speed, "WORK", {name: work | dict(batch=1, f_width=4) for name, work in speed.WORK.items()})
    options = speed.Options(device="cpu", iterations=1)
    fast, release, paper = (
        float(speed.iteration_row(options, "source.pt", w, "float32")[4]) for w in ("fast", "release", "paper")
    )
    assert 1.5 < paper / release < 2 and 0 < fast < release / 2  # the steps of F are most of the work
