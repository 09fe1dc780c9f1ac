import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

from composer import Algorithm, Callback, ComposerModel, Event, Trainer
from composer.algorithms import AlternatingUpdates
from composer.testing import Task, algorithm_suite, assert_same_weights, on_ranks
from composer.utils import dist

FIVE_TO_ONE = {"every": {"generator": 5}}


def samples():
    real, noise = torch.randn(2, 44, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(real, noise)


class Simple(ComposerModel):
    """Both losses come from loss(). With `random` it draws its noise, and else it takes the batch's."""

    def __init__(self, random=True):
        super().__init__()
        torch.manual_seed(0)
        extras = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if random else []
        self.discriminator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.generator = nn.Sequential(nn.Linear(3, 8), *extras, nn.Tanh(), nn.Linear(8, 3)).double()
        self.random = random

    def forward(self, batch):
        return self.generator(torch.randn_like(batch[1]) if self.random else batch[1])

    def loss(self, fake, batch):
        judged = softplus(-self.discriminator(batch[0])) + softplus(self.discriminator(fake.detach()))
        return {"discriminator": judged.mean(), "generator": softplus(-self.discriminator(fake)).mean()}


class GAN(Simple):
    def discriminator_loss(self, batch):
        return (softplus(-self.discriminator(batch[0])) + softplus(self.discriminator(self(batch).detach()))).mean()

    def generator_loss(self, batch):
        return softplus(-self.discriminator(self(batch))).mean()

    def loss(self, fake, batch):
        raise AssertionError("Each turn has a method of its own.")


def optimizers(gan):
    return {name: torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for name, net in gan.named_children()}


test_conformance = algorithm_suite(
    AlternatingUpdates,
    task=Task(
        lambda: Simple(random=False).float(),
        lambda: list(zip(*torch.randn(2, 24, 3), strict=True)),
        make_optimizers=optimizers,
    ),
    invalid=[{"order": "generator"}, {"order": ["critic"]}, {"every": {"generator": 0}}],
)


def trainer(gan, settings, others=(), **arguments):
    defaults = {"max_duration": "2ep", "seed": 3, "device": "cpu", "progress_bar": False, "optimizers": optimizers(gan)}
    loader = DataLoader(samples(), 8 // dist.get_world_size())
    algorithms = [AlternatingUpdates(**settings), *others]
    return Trainer(model=gan, train_dataloader=loader, algorithms=algorithms, **defaults | arguments)


def fit(*args, **kwargs):
    (run := trainer(*args, **kwargs)).fit()
    return run


def plain_loop(gan, critic_steps=1, generator_every=1):
    steps, batches = optimizers(gan), list(DataLoader(samples(), 8)) * 2
    torch.manual_seed(3)
    for number, batch in enumerate(batches, start=1):
        for _ in range(critic_steps):
            steps["discriminator"].zero_grad()
            gan.discriminator_loss(batch).backward()
            steps["discriminator"].step()
        if number % generator_every == 0:
            steps["generator"].zero_grad()
            gan.generator_loss(batch).backward()
            steps["generator"].step()
    return gan.state_dict()


@pytest.mark.parametrize("kind", [GAN, Simple])
@pytest.mark.parametrize(
    ("settings", "loop"),
    [
        ({}, {}),
        (FIVE_TO_ONE, {"generator_every": 5}),
        ({"order": ["discriminator"] * 5 + ["generator"]}, {"critic_steps": 5}),
    ],
)
def test_it_equals_a_plain_loop_bit_for_bit(kind, settings, loop):
    state = fit(kind(), settings).state
    torch.testing.assert_close(state.model.state_dict(), plain_loop(GAN(), **loop), rtol=0, atol=0)
    assert (state.timestamp.batch, state.timestamp.sample) == (12, 88)


def test_it_resumes_exactly_from_every_batch(tmp_path):
    unbroken = fit(GAN(), FIVE_TO_ONE, save_folder=tmp_path, save_interval="1ba")
    assert len(unbroken.saved_checkpoints) == 12
    for checkpoint in unbroken.saved_checkpoints[:-1]:
        assert_same_weights(fit(GAN(), FIVE_TO_ONE, load_path=checkpoint), unbroken)


def without_noise(microbatch_size):
    return fit(GAN(random=False), FIVE_TO_ONE, device_train_microbatch_size=microbatch_size).state.model.state_dict()


def test_microbatches_and_two_ranks_change_only_the_rounding():
    expected = plain_loop(GAN(random=False), generator_every=5)
    for weights in [without_noise(3), *on_ranks(without_noise, 3)]:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-10)


def test_a_turn_has_only_its_own_gradients_and_a_batch_reports_the_losses_that_had_one():
    with_gradient, losses = [], []

    class Watch(Callback):
        def after_train_batch(self, state, logger):
            with_gradient.append({n.split(".")[0] for n, p in state.model.named_parameters() if p.grad is not None})

        def batch_end(self, state, logger):
            losses.append(set(state.losses) - {"total"})

    fit(GAN(), {"every": {"generator": 2}}, callbacks=Watch(), max_duration="2ba")
    assert with_gradient == [{"discriminator"}, {"discriminator"}, {"generator"}]
    assert losses == [{"discriminator"}, {"discriminator", "generator"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": "generator"}, "order is a list"),
        ({"order": ["critic", "generator"]}, "no optimizer named 'critic'"),
        ({"order": ["generator"]}, "'discriminator' would never step"),
        ({"every": {"critic": 2}}, "no optimizer named 'critic'"),
        ({"every": {"generator": 0}}, "at least 1"),
        ({"every": {"generator": 2, "discriminator": 3}}, "no update"),
    ],
)
def test_bad_settings_are_refused_when_the_trainer_is_built(settings, message):
    with pytest.raises(ValueError, match=message):
        trainer(GAN(), settings)


def test_optimizers_without_names_are_refused():
    gan = GAN()
    with pytest.raises(ValueError, match="needs optimizers with names"):
        trainer(gan, {}, optimizers=list(optimizers(gan).values()))


def test_changed_labels_are_refused_where_the_loss_would_not_see_them():
    class Smooth(Algorithm):
        events = (Event.BEFORE_TRAIN_BATCH,)

        def apply(self, event, state, logger):
            state.targets = state.get_targets(1).smooth(0.1)

    with pytest.raises(ValueError, match="would not see the labels"):
        fit(GAN(), {}, [Smooth()])
