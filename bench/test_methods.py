"""Tests of the rivals and the ablations."""

import copy
from functools import partial

import pytest
import torch

import pir
from bench import ada, baselines, jobs, methods
from stylegan2_ops import checkpoints
from test_pir import assert_replayable, changes, networks_in, seeded  # noqa: F401

OWN_TEST = ("RICK", "WeditGAN", "AdaIN", "FUNIT")
VARIATIONS = [name for name, m in methods.METHODS.items() if m.trainer is not pir.Trainer and name not in OWN_TEST]


def trainer_of(method, size=32, **attributes):
    small = dict(device="cpu", precision="float32", f_width=4, shift=0, settle=0, batch=3)
    channels = [8] * (size.bit_length() - 2)
    images = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    settings, _ = method.configure(size, 25_000, **small)
    trainer = method.trainer(pir.Generator([8, 8], channels), pir.Discriminator(channels), images, settings)
    vars(trainer).update(inversion_steps=1, **attributes)
    trainer.prepare()
    return trainer


def moved_in(trainer, *steps):
    return changes(trainer, lambda: [trainer.iterate(trainer.plan(step)) for step in steps])


@pytest.mark.parametrize("name", VARIATIONS)
def test_each_variation_trains_what_it_should(name):
    trainer = trainer_of(methods.METHODS[name], 64 if name == "FreezeD" else 32)
    moved = moved_in(trainer, 0, 3)
    assert checkpoints.all_finite(trainer.parameters()) and "G_S" not in networks_in(moved)
    assert ("D.from_rgb.weight" in moved) == (name != "FreezeD") and "D.conv.weight" in moved
    assert ("G_T.convs.5.weight" in moved) == (name != "MineGAN")
    assert (trainer.losses["rec"] > 0) == (name not in ("Fine-tuning", "FreezeD", "MineGAN"))
    if name == "MineGAN":
        assert "miner.0.weight" in moved
        assert "G_T.convs.5.weight" in moved_in(trainer, 101)


@pytest.mark.parametrize("name", methods.RIVALS)
def test_each_rivals_iteration_could_be_replayed(name):
    trainer = trainer_of(methods.RIVALS[name], 64)
    assert_replayable(trainer, trainer.plan(1200))  # a step with every periodic part


@pytest.mark.parametrize("name", [*methods.RIVALS, methods.DEFAULT, "Adversarial"])
def test_a_restored_job_goes_on_as_it_would_have(name):
    method = methods.METHODS[name]
    small = dict(device="cpu", precision="float32", f_width=4, shift=0, settle=0, batch=2)
    settings, channels = method.configure(32, 25_000, **small)[0], [8] * 4
    inputs = pir.Generator([8, 8], channels), pir.Discriminator(channels), torch.randint(256, (2, 3, 32, 32)).byte()
    hasty = type("Hasty", (method.trainer,), dict(inversion_steps=1, warmup=1, mining_steps=3, pruned_share=0.1))
    first, second = (jobs.Job(partial(hasty, *inputs), settings) for _ in range(2))
    getattr(first.trainer, "chance", torch.zeros(())).fill_(0.5)  # as if D had long been sure
    list(first.advance(2))
    second.restore(copy.deepcopy(first.state()))
    for job in (first, second):
        list(job.advance(4))
    assert not changes(first.trainer, lambda: first.trainer.load_state_dict(second.trainer.state_dict()))


def test_rick_warms_up_then_freezes_the_informative_filters_and_prunes_for_good():
    trainer = trainer_of(methods.RIVALS["RICK"], pruned_share=0.1)
    assert {key.rpartition(".")[0] for key in moved_in(trainer, 0, 249)} == {"D.conv", "D.dense", "D.out"}
    weights, fisher, found = [conv.weight for conv in trainer.G_T.convs[1:]], trainer.fisher, {}
    trainer.fisher = lambda plan: found.setdefault("information", fisher(plan))
    before = torch.cat(weights).flatten(1)
    moved = set(moved_in(trainer, 250, 251, 252))
    assert not {"G_T.mapping.0.weight", "G_T.to_rgbs.1.weight", "G_T.convs.0.weight", "D.from_rgb.weight"} & moved
    assert {"D.blocks.0.conv1.weight", "D.out.weight"} <= moved
    order = torch.cat([found["information"][p].mean((1, 2, 3)) for p in weights]).argsort()
    before, after = before[order], torch.cat(weights).flatten(1)[order]  # 48 filters, the least informative first
    assert not after[:5].any() and after[5:].all()
    learnt = (after != before).any(1)
    assert learnt[5:19].sum() >= 10 and not learnt[19:].any()  # a pruned style can cut a free filter off
    found.clear()
    moved_in(trainer, 300)
    assert not torch.cat(weights)[order[:5]].any()


def test_weditgan_learns_only_offsets_and_its_result_uses_them():
    trainer, z = trainer_of(methods.RIVALS["WeditGAN"]), torch.randn(2, 8)
    trainer.chance.fill_(0.5)
    moved = moved_in(trainer, 0)
    assert {key for key in moved if key.startswith("G_")} == {"G_T.offsets", "G_ema.offsets"} and trainer.chance != 0.5
    assert torch.equal(trainer.G_ema.styles(z), trainer.G_S.styles(z) + trainer.G_ema.offsets)


def test_ada_follows_overfitting_and_changes_as_many_images_as_it_should():
    x, p = torch.rand(400, 3, 8, 8), torch.tensor(0.5)
    shares = [((ada.augment(x, torch.tensor(p)) - x).abs().amax((1, 2, 3)) > 1e-4).float().mean() for p in (0, 0.05, 1)]
    assert shares[0] == 0 and 0.3 < shares[1] < 0.55 and shares[2] == 1  # a dozen transformations, each with p
    ada.adjust(p, torch.ones(1000))
    assert p == pytest.approx(0.51)
    ada.adjust(p, torch.tensor([1.0, 1, 1, -1]).repeat(500))
    assert p == pytest.approx(0.49)


@pytest.mark.parametrize(
    ("name", "learners"), [("AdaIN", {"decoder"}), ("FUNIT", {"F", "F_ema", "D", "trunk", "classes"})]
)
def test_the_translating_rivals_leave_the_generator_and_restyle_by_the_pictures(name, learners):
    trainer, z = trainer_of(methods.RIVALS[name]), torch.randn(2, 8)
    assert networks_in(moved_in(trainer, 0)) == learners
    images, trainer.images = trainer.G_ema(z), trainer.images // 4
    assert images.shape == (2, 3, 32, 32) and not torch.equal(images, trainer.G_ema(z))


@pytest.mark.parametrize("name", ["RSSA", "RICK", "WeditGAN"])
def test_a_rival_trains_with_our_discriminators(name):
    candidates = list(methods.with_our_discriminators(name).values())
    assert len({method.settings[method.search[0]] for method in candidates}) == 12
    trainer = trainer_of(candidates[5], warmup=0)
    assert {"patches", "D", "G_T"} <= networks_in(moved_in(trainer, 0)) and trainer.settings.r1 == 0.5


@pytest.mark.parametrize("name", ["CDC", "RICK"])
def test_a_trial_gives_the_generator_as_many_steps_as_the_default_does(name):
    trainer = trainer_of(methods.trial(next(iter(methods.with_our_discriminators(name).values()))))
    first = trainer.settings.steps - methods.FAST.steps
    assert first == 0 or "G_T" not in networks_in(moved_in(trainer, first - 1))
    assert "G_T" in networks_in(moved_in(trainer, first))


def test_rivals_run_their_published_length_with_r1_scaled_to_the_size():
    settings, stops = methods.RIVALS["RICK"].configure(128, 25_000)
    assert stops == [200, 300, 400, 500, 600, 800, 1000, 1250, 1500, 1750]
    assert (settings.r1, settings.average) == (2.5, 0.99778)
    settings, stops = methods.RIVALS["CDC"].configure(256, 500)
    assert (stops, settings.r1) == ([200, 300, 400, 500], 10) and settings.average == pytest.approx(0.978, abs=1e-3)
    assert methods.METHODS[methods.DEFAULT].configure(256, 25_000)[1] == [300]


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
