"""The paper's ablations of the reconstruction (section IV-B), each as a variation on pir.Trainer."""

import copy

from torch import Tensor
from torch.nn import functional as fn

import pir


class SourceOnly(pir.Trainer):
    """Eq. 1 without eq. 2."""

    order = 1

    def content_loss(self, source: pir.Batch, target: pir.Batch) -> Tensor:
        wanted, other = (pir.encode(self.F, batch) for batch in (source, target)[:: self.order])
        return pir.reconstruction(self.F, self.lpips, (other, wanted))


class TargetOnly(SourceOnly):
    """Eq. 2 without eq. 1."""

    order = -1


class L1Images(pir.Trainer):
    """`error` takes LPIPS's place in eq. 1-2 and 5-8."""

    def error(self, rebuilt: Tensor, wanted: Tensor, is_source: bool) -> Tensor:
        return fn.l1_loss(rebuilt, wanted)

    def term(self, pair: tuple[pir.Batch, pir.Batch], content: int, style: int) -> Tensor:
        x, y = pir.shrink(pair[content].images), pir.shrink(pair[style].images)
        return self.error(self.F(x, y), y, style == 0)

    def content_loss(self, source: pir.Batch, target: pir.Batch) -> Tensor:
        return self.term((source, target), 1, 0) + self.term((source, target), 0, 1)

    def translator_loss(self, source: pir.Batch, target: pir.Batch) -> Tensor:
        return self.content_loss(source, target) + self.term((source, target), 0, 0) + self.term((source, target), 1, 1)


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
        return pir.L_G((self.D_S if is_source else self.D)(fn.interpolate(rebuilt, self.G_S.size)))
