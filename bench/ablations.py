"""The paper's ablations of the reconstruction (section IV-B), each as a variation on pir.Trainer."""

import copy

from torch import Tensor
from torch.nn import functional as fn

import pir


class PlainLPIPS(pir.Trainer):
    """No translator: LPIPS between G_S(z) and G_T(z), once for each of eq. 1 and 2."""

    def content_loss(self, S: pir.Batch, T: pir.Batch) -> Tensor:
        return 2 * self.lpips(S.features, T.features)


class SourceOnly(pir.Trainer):
    """Eq. 1 without eq. 2."""

    def content_loss(self, S: pir.Batch, T: pir.Batch) -> Tensor:
        return pir.reconstruction(self.F, self.lpips, S, T, "TS")


class TargetOnly(pir.Trainer):
    """Eq. 2 without eq. 1."""

    def content_loss(self, S: pir.Batch, T: pir.Batch) -> Tensor:
        return pir.reconstruction(self.F, self.lpips, S, T, "ST")


class L1Images(pir.Trainer):
    """`error` takes LPIPS's place in eq. 1-2 and 5-8."""

    def error(self, rebuilt: Tensor, wanted: Tensor, is_source: bool) -> Tensor:
        return fn.l1_loss(rebuilt, wanted)

    def term(self, pair: tuple[pir.Batch, pir.Batch], content: int, style: int) -> Tensor:
        x, y = pair[content].images, pair[style].images
        return self.error(self.F(x, y), y, style == 0)

    def content_loss(self, S: pir.Batch, T: pir.Batch) -> Tensor:
        return self.term((S, T), 1, 0) + self.term((S, T), 0, 1)

    def translator_loss(self, S: pir.Batch, T: pir.Batch) -> Tensor:
        return self.content_loss(S, T) + self.term((S, T), 0, 0) + self.term((S, T), 1, 1)


class L1Codes(L1Images):
    def error(self, rebuilt: Tensor, wanted: Tensor, is_source: bool) -> Tensor:
        content, style = (fn.l1_loss(E(rebuilt).float(), E(wanted).float()) for E in (self.F.E_C, self.F.E_S))
        return content + style


class Adversarial(L1Images):
    """A rebuilt image has only to convince the discriminator of its domain."""

    def prepare(self) -> None:
        super().prepare()
        self.D_S = copy.deepcopy(self.D)

    def error(self, rebuilt: Tensor, wanted: Tensor, is_source: bool) -> Tensor:
        return pir.L_G([(self.D_S if is_source else self.D)(fn.interpolate(rebuilt, self.D.size))])
