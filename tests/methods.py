"""Tasks, models and samplers as a forker would first write them."""

import copy
import random
from collections import Counter, defaultdict, deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Sampler

import feedline
from feedline.tasks import head_inputs
from feedline.tasks.classification import Classification


class Base(Classification):
    def __init__(self, dataset, label_smoothing):
        super().__init__(len(dataset.classes))
        self.steps = 0
        self.begin(dataset)

    def begin(self, dataset):
        pass

    def step(self, model, batch):
        self.steps += 1
        return {"loss": self.own_loss(model, batch)}

    def own_loss(self, model, batch):
        return self.loss(model(batch.images), batch.targets)


class MeanTeacher(Base):
    def setup(self, network):
        self.teacher = copy.deepcopy(network).requires_grad_(False)

    def own_loss(self, model, batch):
        outputs = model(batch.images)
        return self.loss(outputs, batch.targets) + F.mse_loss(outputs, self.teacher(batch.images))

    def after_step(self, network, step):
        for own, student in zip(self.teacher.parameters(), network.parameters()):
            own.lerp_(student, 1 / (1 + step))

    def forward(self, model, batch):
        return self.teacher(batch.images)


class LateTeacher(MeanTeacher):
    def setup(self, network):
        self.teacher = None

    def own_loss(self, model, batch):
        if self.teacher is None:
            MeanTeacher.setup(self, model)
        return super().own_loss(model, batch)


class Scored(Base):
    """Has scores of its own: one that falls as it trains, and one of the whole split."""

    def scores(self, outputs, targets):
        error = torch.full((len(outputs),), 1 / (1 + self.steps))
        return super().scores(outputs, targets) | {"error": error}

    def totals(self, kept):
        return super().totals(kept) | {"kappa": -abs(self.steps - 8)}


class NoLoss(Base):
    def scores(self, outputs, targets):
        return {"top1": super().scores(outputs, targets)["top1"]}


class OneNumber(Base):
    def scores(self, outputs, targets):
        return {"loss": F.cross_entropy(outputs, targets)}


class ARow(Base):
    def scores(self, outputs, targets):
        return {"loss": F.cross_entropy(outputs, targets, reduction="none"), "row": outputs}


class Pairs(nn.Module):
    """Returns what no built-in task could score."""

    def __init__(self, channels, outputs, **_):
        super().__init__()
        self.layer = nn.Conv2d(channels, channels, 1)

    def forward(self, images):
        return {"again": self.layer(images), "note": "text"}


class Autoencoder:
    def __init__(self, dataset, label_smoothing):
        self.outputs = 1

    def step(self, model, batch):
        again = model(batch.images)["again"]
        return {"loss": F.mse_loss(again, batch.images), "again": again}

    def evaluate(self, model, batch):
        again = model(batch.images)["again"]
        errors = (again - batch.images).square().mean(dim=(1, 2, 3))
        ragged = [{"ones": torch.ones(target + 1)} for target in batch.targets.tolist()]
        return {"loss": errors, "again": again, "_ragged": ragged}

    def totals(self, kept):
        return {"weighed": sum(k * len(each["ones"]) for k, each in enumerate(kept["_ragged"]))}


class Denoiser(Autoencoder):
    def evaluate(self, model, batch):
        again = model(batch.images + torch.randn_like(batch.images))["again"]
        return {"loss": (again - batch.images).square().mean(dim=(1, 2, 3))}

    def predictions(self, outputs):
        return {"again": outputs}


class DenoiserWithForward(Denoiser):
    def forward(self, model, batch):
        return model(batch.images)["again"]


class Hoarder(Base):
    """Its loss depends on every kind of thing that it keeps."""

    def begin(self, dataset):
        self.seen, self.names, self.sums = Counter(), set(), defaultdict(float)
        self.recent, self.hidden = deque(maxlen=3), [nn.BatchNorm1d(3, affine=False)]
        self.rngs = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]

    def own_loss(self, model, batch):
        outputs = model(batch.images)
        self.seen.update(batch.targets.numpy())
        self.names.add(np.str_(self.steps))
        self.sums[np.int64(self.steps % 2)] += 1
        self.recent.append(outputs.detach().mean())
        self.hidden[0](outputs.detach())
        factor = self.seen[0] + len(self.names) + self.sums[0] + sum(self.recent)
        factor += self.hidden[0].running_mean.sum() + sum(each.random() for each in self.rngs)
        return self.loss(outputs, batch.targets) * factor / 20


class OwnOptimiser(Base):
    def begin(self, dataset):
        self.critic = nn.Linear(3, 1)
        self.optimisers = [torch.optim.SGD(self.critic.parameters(), lr=0)]


class InAList(Base):
    def begin(self, dataset):
        self.heads = [nn.Linear(3, 3)]

    def own_loss(self, model, batch):
        return self.loss(self.heads[0](model(batch.images)), batch.targets)


class HeadInEvalMode(Base):
    def begin(self, dataset):
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(3, 3)).eval()

    def own_loss(self, model, batch):
        return self.loss(self.head(model(batch.images)), batch.targets)


class LateHead(Base):
    def own_loss(self, model, batch):
        if self.steps == 3:
            self.late = nn.Linear(3, 3)
        return self.loss(getattr(self, "late", nn.Identity())(model(batch.images)), batch.targets)


class OwnDataLoader(Base):
    def begin(self, dataset):
        self.more = iter(DataLoader(range(100)))


class SecondLoader(Base):
    def begin(self, dataset):
        self.loader = feedline.Loader(dataset.sources["train"], 16, image_size=8, workers=0)
        self.more = iter(self.loader)

    def own_loss(self, model, batch):
        if (pair := next(self.more, None)) is None:
            pair = next(more := iter(self.loader))
            self.more = more
        return super().own_loss(model, batch) + self.loss(model(pair[0]), pair[1])


class Thawing(Base):
    """The first block trains from step 3, and the second only until step 5."""

    def setup(self, network):
        network.features[0].requires_grad_(False)

    def after_step(self, network, step):
        if step == 2:
            network.features[0].requires_grad_(True)
        if step == 5:
            network.features[1].requires_grad_(False)


class Unwrapped(Base):
    def own_loss(self, model, batch):
        return self.loss(getattr(model, "module", model)(batch.images), batch.targets)


class ThawingFeatures(Thawing):
    def own_loss(self, model, batch):
        with head_inputs(model) as features:
            outputs = model(batch.images)
        return self.loss(outputs, batch.targets) + features[0].square().mean()


class LateHook(Base):
    def step(self, model, batch):
        self.steps += 1
        if self.steps == 3:
            [*model.modules()][-1].register_forward_hook(lambda *call: call[2] * 0 + 5)
        outputs = model(batch.images)
        return {"loss": self.loss(outputs, batch.targets), "mean": outputs.mean()}


class ThreeCalls(Base):
    def own_loss(self, model, batch):
        anchor, near, far = (model(x) for x in (batch.images, batch.images.flip(3), -batch.images))
        return F.triplet_margin_loss(anchor.float(), near.float(), far.float(), margin=10)


class GradientPenalty(Base):
    def own_loss(self, model, batch):
        images = batch.images.clone().requires_grad_()
        loss = self.loss(model(images), batch.targets)
        return loss + torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()


class WeightPenalty(Base):
    def own_loss(self, model, batch):
        loss = super().own_loss(model, batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(each.square().sum() for each in gradients)


class BackwardTwice(Base):
    def own_loss(self, model, batch):
        loss = super().own_loss(model, batch)
        loss.backward(retain_graph=True)
        return loss


class Features(Base):
    def own_loss(self, model, batch):
        with head_inputs(model) as features:
            return super().own_loss(model, batch) + features[0].square().mean()


class Checkpointed(Base):
    def own_loss(self, model, batch):
        return self.loss(checkpoint(model, batch.images, use_reentrant=False), batch.targets)


def arrives_in_eval_mode(channels, outputs, **_):
    """A wrapper round a part in eval mode, and round a batch norm that is frozen on purpose."""
    loaded = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4)).eval()
    frozen = nn.BatchNorm2d(4).eval().requires_grad_(False)
    return nn.Sequential(
        loaded, frozen, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs)
    )


class Restless(Sampler):
    """Shuffles its own list in place, draws from every generator, and gives each index thrice."""

    def __init__(self, data_source):
        self.indices, self.rng = list(range(len(data_source))), np.random.default_rng()

    def __iter__(self):
        random.shuffle(self.indices)
        np.random.shuffle(self.indices)
        self.rng.shuffle(self.indices)
        for place in torch.randperm(len(self.indices))[:12]:
            yield from [self.indices[place]] * 3
