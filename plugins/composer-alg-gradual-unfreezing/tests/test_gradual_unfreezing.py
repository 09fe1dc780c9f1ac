import copy
import functools

import pytest
import timm
import torch
import transformers
from torch import nn

from composer import Trainer
from composer.algorithms import GradualUnfreezing
from composer.functional import parameter_levels
from composer.models import ComposerClassifier
from composer.testing import algorithm_suite

test_conformance = algorithm_suite(
    functools.partial(GradualUnfreezing, depth=0.6, unfreeze_until=0.6), invalid=[{"depth": 2}, {"lr_decay": -1}]
)


def first_names(model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[level[0]].rsplit(".", 1)[0] for level in parameter_levels(model)]


def test_levels_are_the_stem_the_blocks_and_the_head():
    with torch.device("meta"):
        resnet, vit = timm.create_model("resnet18"), timm.models.VisionTransformer(depth=2)
        bert = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=2))
    assert first_names(resnet) == ["conv1", *(f"layer{s}.{b}.conv1" for s in range(1, 5) for b in range(2)), "fc"]
    assert first_names(vit) == ["cls_token", "blocks.0.norm1", "blocks.1.norm1", "norm"]
    blocks = [f"bert.encoder.layer.{number}.attention.self.query" for number in range(2)]
    assert first_names(bert) == ["bert.embeddings.word_embeddings", *blocks, "bert.pooler.dense"]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_it_equals_a_plain_loop_with_a_group_for_each_layer(kind):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    plain, batches = copy.deepcopy(network), [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(8)]

    plain[:2].requires_grad_(False).eval()
    optimizer = kind([{"params": plain[4 - down].parameters(), "lr": 0.125 / 2**down} for down in range(3)])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step, (inputs, labels) in enumerate(batches):
        plain[3].requires_grad_(step >= 2), plain[2].requires_grad_(step >= 4)
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(inputs), labels).backward()
        optimizer.step()
        scheduler.step()

    ours = kind(network.parameters(), lr=0.125)
    Trainer(
        model=ComposerClassifier(network, train_metrics=[]),
        train_dataloader=batches,
        optimizers=ours,
        schedulers=torch.optim.lr_scheduler.ExponentialLR(ours, 0.5),
        step_schedulers_every_batch=True,
        algorithms=[GradualUnfreezing(depth=0.5, unfreeze_until=0.5, lr_decay=0.5)],
        max_duration="1ep",
        device="cpu",
        progress_bar=False,
    ).fit()
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(ours.param_groups) == 1 and network[1].training
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_an_optimizer_with_state_in_its_groups_is_refused():
    class Counting(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                group["steps"] = group.get("steps", 0) + 1

    model = ComposerClassifier(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), train_metrics=[])
    batches, optimizer = [(torch.randn(8, 4), torch.randint(3, (8,)))], Counting(model.parameters())
    trainer = Trainer(model=model, train_dataloader=batches, optimizers=optimizer, algorithms=GradualUnfreezing())
    with pytest.raises(ValueError, match="lr_decay=1"):
        trainer.fit(duration="1ep")
