"""Double the size of a source: one more level for G, and a new D that is good to fine-tune from.

A D that only plays against G needs millions of images to learn what a face is made of. This one also has to predict
VGG's features from its own, which teaches it in thousands.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

import pir
from bench.baselines import recording
from bench.source_parts import Heads
from stylegan2_ops.devices import choose_precision

R1_GAMMA, R1_EVERY = 0.5, 16


class Stage(NamedTuple):
    """Learning rates and the weights of G's losses, until a share of the run is done."""

    until: float
    lr_fine: float  # of G's last two levels
    lr_coarse: float = 0  # of the rest
    lr_D: float = 0
    hold: float = 0  # l1 to the smaller generator's image
    crops: float = 0
    view: float = 0
    D: float = 0
    average: float = 0.99


STAGES = (
    Stage(0.06, lr_fine=0.02, hold=1, average=0),
    Stage(0.36, lr_fine=0.01, hold=20, crops=1),
    Stage(0.485, lr_fine=0.006, lr_coarse=0.001, lr_D=0.02, crops=1, view=2),
    Stage(0.84, lr_fine=0.005, lr_coarse=0.002, lr_D=0.025, crops=1, view=2, D=0.2),
    Stage(1.00, lr_fine=0.002, lr_coarse=0.001, lr_D=0.008, crops=1, view=2, D=0.5, average=0.996),
)


def imitation(guess: Tensor, wanted: Tensor) -> Tensor:
    """The share of the differences between a batch's images that is not predicted."""
    return (guess - wanted).var(0).mean() / (wanted.var(0).mean() + 1e-6)


class Grower(nn.Module):
    def __init__(self, small: pir.Generator, images: Tensor, options: Any) -> None:
        super().__init__()
        self.G_S, self.images, self.settings, self.device = small, images, options, images.device
        logged = ("hold", "crops", "view", "D", "imitation")
        self.losses = {name: torch.zeros((), device=self.device) for name in logged}
        widths = [small.z_dim, *(len(layer.get_parameter("bias")) for layer in small.mapping)]
        self.G = pir.Generator(widths, [*small.channels, small.channels[-1]])
        self.G.load_state_dict(small.state_dict(), strict=False)
        nn.init.zeros_(self.G.to_rgbs[-1].get_parameter("weight"))
        self.G_ema, self.lpips = copy.deepcopy(self.G).eval(), pir.LPIPS()
        self.D = pir.Discriminator([*small.channels, small.channels[-1] // 2])
        self.crops, self.view = Heads(self.lpips, pir.CROP_DEPTH), Heads(self.lpips)
        layers = zip(self.D.channels[3::-1], list(self.lpips.weights)[1:], strict=True)  # from 32 px to 4
        self.guesses = nn.ModuleList(nn.Conv2d(channels, len(weight), 1, bias=False) for channels, weight in layers)
        self.requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.G.precision = self.D.precision = choose_precision("auto", self.device)
        self.lpips.vgg.to(self.G.precision)

        fine = [*self.G.convs[-4:].parameters(), *self.G.to_rgbs[-2:].parameters()]
        coarse = [self.G.const, *self.G.convs[:-4].parameters(), *self.G.to_rgbs[:-2].parameters()]
        self.optimisers = {
            "fine": pir.adam(fine, 0.0, (0.5, 0.99)),
            "coarse": pir.adam(coarse, 0.0, (0.5, 0.99)),
            "mapping": pir.adam(self.G.mapping.parameters(), 0.0, (0.5, 0.99)),
            "crops": pir.adam(self.crops.parameters(), 0.001, (0.0, 0.99)),
            "view": pir.adam(self.view.parameters(), 0.001, (0.0, 0.99)),
            "D": pir.adam(self.D.parameters(), 0.0, (0.8, 0.99)),
            "guesses": pir.adam(self.guesses.parameters(), 0.002, (0.9, 0.99)),
        }

    def prepare(self) -> None:
        pass

    def plan(self, step: int) -> tuple[Stage, bool]:
        stage = next(stage for stage in STAGES if step < stage.until * self.settings.steps)
        return stage, stage.D > 0 and step % R1_EVERY == 0

    def iterate(self, plan: tuple[Stage, bool]) -> None:
        (stage, r1), opt, batch = plan, self.optimisers, self.settings.batch
        rates = {"fine": stage.lr_fine, "coarse": stage.lr_coarse, "mapping": 20 * stage.lr_coarse, "D": stage.lr_D}
        for name, rate in rates.items():
            opt[name].param_groups[0]["lr"] = rate
        real, z = pir.real_batch(self.images, batch), torch.randn(batch, self.G.z_dim, device=self.device)
        if r1:
            with pir.updating(opt["D"]):
                (R1_GAMMA / 2 * R1_EVERY * pir.R1(self.D, real)).backward()

        with pir.updating(*(opt[name] for name in ("fine", "coarse", "mapping") if rates[name])):
            terms = self.terms(stage, z, real, self.G(z))
            torch.stack([getattr(stage, name) * term for name, term in terms.items()]).sum().backward()
        for name, term in terms.items():
            self.losses[name].copy_(term.detach())
        pir.update_average(self.G_ema, self.G, stage.average)

    def terms(self, stage: Stage, z: Tensor, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        """G's losses. Each discriminator in use takes its own step first."""
        terms, opt, size = {}, self.optimisers, self.G.size
        if stage.hold:
            terms["hold"] = fn.l1_loss(pir.shrink(fake, self.G_S.size), self.G_S(z))
        if stage.crops:
            edge = size // 8 if stage.D else 0  # once D watches the border, the crops keep to the subject
            crop = pir.random_crop(size - 2 * edge, 64, len(z), self.device)
            reals, fakes = (self.lpips.features(crop(fn.pad(x, [-edge] * 4)), pir.CROP_DEPTH) for x in (real, fake))
            terms["crops"] = self.crops.contest(opt["crops"], reals, fakes)
        if stage.view:
            reals, fakes = (self.lpips.features(pir.shrink(x, 64)) for x in (real, fake))
            terms["view"] = self.view.contest(opt["view"], reals, fakes)
            with pir.updating(opt["D"], opt["guesses"]):
                self.D_loss(real, reals, True).backward()
                self.D_loss(fake.detach(), fakes, False).backward()
        if stage.D:
            terms["D"] = pir.L_G([self.D(fake)])
        return terms

    def D_loss(self, images: Tensor, features: list[Tensor], real: bool) -> Tensor:
        with recording(self.D.blocks[-4:]) as outputs:
            logits = self.D(images)
        wanted = (x.detach().permute(0, 3, 1, 2).float() * x[0].numel() ** 0.5 for x in features[1:])
        errors = [imitation(guess(x), y) for guess, x, y in zip(self.guesses, outputs, wanted, strict=True)]
        self.losses["imitation"].copy_((error := torch.stack(errors).mean()).detach())
        return error + 0.03 * pir.L_D([logits], real)
