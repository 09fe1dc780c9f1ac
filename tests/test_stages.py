"""The stages that a plugin can replace, against plain loops."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from composer import Algorithm, Callback, ComposerModel, Event, Trainer, hookimpl
from composer.algorithms import SAM, AlternatingUpdates, BatchSizeWarmup, GradientClipping
from composer.core import Phase, Update
from composer.testing import assert_same_weights, on_ranks
from composer.trainer import Parallelism
from composer.utils import dist
from composer.utils.checkpoint import read_checkpoint
from composer_core.weights import lent

INPUTS, LABELS = torch.arange(72, dtype=torch.float64).view(24, 3).sin(), torch.arange(24) % 2


class Samples(Dataset):
    def __init__(self):
        self.loads = torch.zeros(24, dtype=torch.long).share_memory_()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.loads[index] += 1
        return INPUTS[index], LABELS[index], index


class Net(ComposerModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 4).double(), nn.Linear(4, 2).double()

    def forward(self, batch):
        return self.head(self.body(batch[0]).tanh())

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch[1])


def trainer(*algorithms, model=None, **arguments):
    model = model or Net()
    defaults = {
        "train_dataloader": DataLoader(Samples(), 4 // dist.get_world_size()),
        "optimizers": torch.optim.SGD(model.parameters(), lr=0.5),
        "max_duration": "2ep",
    }
    return Trainer(model=model, algorithms=algorithms, seed=1, device="cpu", progress_bar=False, **defaults | arguments)


def fit(*algorithms, **arguments):
    (run := trainer(*algorithms, **arguments)).fit()
    return run


def plain_loop(batches, loss=lambda model, batch: model.loss(model(batch), batch)):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in batches:
        optimizer.zero_grad()
        loss(model, (INPUTS[rows], LABELS[rows])).backward()
        optimizer.step()
    return model.state_dict()


def assert_weights(run, expected, atol=0):
    torch.testing.assert_close(run.state.model.state_dict(), expected, rtol=0, atol=atol)


IN_ORDER = list(torch.arange(24).split(4)) * 2


class Seen(Callback):
    def __init__(self):
        self.batches, self.microbatches = [], []

    def batch_start(self, state, logger):
        self.batches.append(state.batch[2].tolist())

    def before_forward(self, state, logger):
        self.microbatches.append((state.microbatch.sample_indices, state.batch[2].tolist()))


class Uneven(Algorithm):
    """Plans half an epoch at a time, in batches of 2, 4 and 6 random samples."""

    @hookimpl
    def plan_batches(self, plan):
        return torch.randperm(24, generator=torch.Generator().manual_seed(plan.seed))[:12].split([2, 4, 6])


class Backwards(Algorithm):
    @hookimpl
    def plan_batches(self, plan, proceed):
        return list(proceed(plan))[::-1]


def test_planned_batches_are_the_ones_that_train_and_the_clock_counts_them():
    run = fit(Uneven(), Backwards(), callbacks=(seen := Seen()))
    assert [len(batch) for batch in seen.batches] == [6, 4, 2] * 4
    assert len(set(map(tuple, seen.batches))) == 12
    assert (run.state.timestamp.epoch, run.state.timestamp.sample) == (2, 48)
    assert_weights(run, plain_loop(seen.batches))


@pytest.mark.parametrize("method", [Uneven, Backwards])
def test_a_plan_resumes_exactly_from_every_batch(tmp_path, method):
    unbroken = fit(method(), save_folder=tmp_path, save_interval="1ba")
    for checkpoint in unbroken.saved_checkpoints[:-1]:
        assert_same_weights(fit(method(), load_path=checkpoint), unbroken)


def test_a_plan_of_more_batches_than_the_loader_has_keeps_its_epochs_over_a_stop():
    class Halves(Algorithm):
        @hookimpl
        def plan_batches(self, plan):
            return torch.arange(plan.start, 24).split(2)

    run = fit(Halves(), max_duration="6ba", callbacks=(seen := Seen()))
    run.fit(duration="6ba")
    assert seen.batches == torch.arange(24).view(12, 2).tolist()


@pytest.mark.parametrize(("planned", "message"), [([0, 1], "batches of sample indices"), ([[0, 24]], "outside")])
def test_a_plan_that_is_no_batches_of_the_dataset_is_refused(planned, message):
    class Wrong(Algorithm):
        @hookimpl
        def plan_batches(self):
            return planned

    with pytest.raises(ValueError, match=message):
        fit(Wrong())


def test_a_plan_is_refused_for_a_loader_without_indices():
    with pytest.raises(ValueError, match="Backwards chooses samples by index"):
        fit(Backwards(), train_dataloader=[(INPUTS, LABELS)])


class Cache(Algorithm):
    def __init__(self, keeps=lambda indices: True):
        self.batches, self.keeps = {}, keeps

    @hookimpl
    def shape_batch(self, microbatch, proceed):
        if (key := tuple(microbatch.sample_indices)) in self.batches:
            return microbatch.reshaped(self.batches[key])
        loaded = proceed(microbatch)
        self.batches |= {key: loaded.batch} if self.keeps(key) else {}
        return loaded


@pytest.mark.parametrize("workers", [0, 1])
def test_a_supplied_batch_is_not_loaded(workers):
    run = fit(Cache(), train_dataloader=DataLoader(samples := Samples(), 4, num_workers=workers))
    assert samples.loads.tolist() == [1] * 24
    assert_weights(run, plain_loop(IN_ORDER))


@pytest.mark.parametrize("supplied", [{0}, {4, 12}, {4, 8, 12, 16}])
def test_workers_give_the_right_batch_after_some_were_supplied(supplied):
    loader = DataLoader(Samples(), 4, num_workers=1, persistent_workers=True)
    assert_weights(fit(Cache(lambda key: key[0] in supplied), train_dataloader=loader), plain_loop(IN_ORDER))


def test_the_clock_counts_a_batch_as_it_was_shaped():
    class Pack(Algorithm):
        @hookimpl
        def shape_batch(self, microbatch, proceed):
            loaded = proceed(microbatch)
            return loaded.reshaped([field[None] for field in loaded.batch], tokens=7)

        @hookimpl
        def compute_loss(self, microbatch, proceed):
            assert (microbatch.samples, microbatch.tokens, len(microbatch.sample_indices)) == (4, 7, 4)
            return proceed(microbatch.reshaped([field[0] for field in microbatch.batch]))

    run = fit(Pack(), max_duration="84tok")
    assert (run.state.timestamp.batch, run.state.timestamp.sample) == (12, 48)
    assert_weights(run, plain_loop(IN_ORDER))


class Drop(Algorithm):
    events = (Event.AFTER_DATALOADER,)

    def __init__(self, selects):
        self.selects = selects

    def apply(self, event, state, logger):
        if self.selects:
            state.microbatch = state.microbatch.select(torch.tensor([3, 0, 1]))
        else:
            state.batch = [field[1:] for field in state.batch]


@pytest.mark.parametrize("selects", [True, False])
def test_sample_indices_follow_dropped_and_split_rows_or_are_unknown(selects):
    fit(Drop(selects), BatchSizeWarmup(1.0, 0.5), callbacks=(seen := Seen()), device_train_microbatch_size=1)
    assert len(seen.microbatches) == 36
    assert all(indices == (rows if selects else None) for indices, rows in seen.microbatches)


def even_labels_only(model, batch):
    return functional.cross_entropy(model(batch), batch[1].masked_fill(batch[1] == 1, -100))


class Fused(Algorithm):
    @hookimpl
    def compute_loss(self, state, microbatch):
        return even_labels_only(state.model, microbatch.batch)

    @hookimpl
    def weigh_loss(self, microbatch):
        return int((microbatch.batch[1] == 0).sum())


def test_a_replaced_loss_is_weighed_by_its_own_terms_over_microbatches():
    assert_weights(fit(Fused()), plain_loop(IN_ORDER, even_labels_only))
    assert_weights(fit(Fused(), device_train_microbatch_size=3), plain_loop(IN_ORDER, even_labels_only), 1e-12)


def test_wrappers_nest_in_the_declared_order_around_the_owner():
    class Double(Algorithm):
        phase = Phase.AUGMENT

        @hookimpl
        def compute_loss(self, microbatch, proceed):
            return 2 * proceed(microbatch)

    class Square:  # any object will do as a callback, and those come after the methods
        @hookimpl
        def compute_loss(self, microbatch, proceed):
            return proceed(microbatch) ** 2

    expected = plain_loop(IN_ORDER, lambda model, batch: 2 * even_labels_only(model, batch) ** 2)
    assert_weights(fit(Fused(), Double(), callbacks=Square()), expected)


class SignDescent(Algorithm):
    @hookimpl
    def run_update(self, state, update):
        loss = state.model.loss(state.model(update.microbatch.batch), update.microbatch.batch)
        weights = list(state.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= 0.25 * gradient.sign()
        return {"total": loss.detach()}


def test_an_owner_replaces_the_whole_update():
    run = fit(SignDescent(), max_duration="1ba")
    assert (run.state.model.head.weight - Net().head.weight).abs().allclose(torch.tensor(0.25).double())
    assert run.state.losses["total"] == Net().loss(Net()((INPUTS[:4],)), (None, LABELS[:4]))


def test_an_owner_can_build_an_update_from_the_default_steps():
    class Extragradient(Algorithm):
        @hookimpl
        def run_update(self, state, update, steps):
            losses = steps.compute_gradients(replace(update, repeatable=True))
            with lent(state.model, {name: one - one.grad for name, one in state.model.named_parameters()}):
                steps.recompute_gradients()
            steps.apply_gradients()
            return losses

    def ahead(model, batch):
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(model.loss(model(batch), batch), list(weights.values()))
        moved = {name: weight - gradient for (name, weight), gradient in zip(weights.items(), gradients, strict=True)}
        return model.loss(torch.func.functional_call(model, moved, (batch,)), batch)

    assert_weights(fit(Extragradient(), device_train_microbatch_size=3), plain_loop(IN_ORDER, ahead), 1e-12)


def test_a_method_whose_event_an_owner_bypasses_is_refused_before_any_update():
    class Reads(Algorithm):
        events = (Event.AFTER_FORWARD,)

        def apply(self, event, state, logger):
            pass

    for methods, message in [
        ((Fused(), Reads()), "Reads acts at AFTER_FORWARD, which Fused bypasses"),
        ((SignDescent(), GradientClipping("norm", 1.0)), "GradientClipping acts at AFTER_TRAIN_BATCH"),
    ]:
        with pytest.raises(ValueError, match=message):
            (run := trainer(*methods)).fit()
        assert_weights(run, Net().state_dict())


def test_alternating_updates_go_with_the_methods_that_cut_repeat_and_clip_an_update():
    class Halves(Net):
        def loss(self, outputs, batch):
            return dict.fromkeys(("head", "body"), super().loss(outputs, batch))

    model, expected = Halves(), Net()
    optimizers = {name: torch.optim.SGD(getattr(model, name).parameters(), lr=0.5) for name in ("head", "body")}
    methods = [AlternatingUpdates(), BatchSizeWarmup("10ep", 0.5), SAM(0.1), GradientClipping("value", 0.05)]
    run = fit(*methods, model=model, optimizers=optimizers, max_duration="1ba")
    for batch in zip(INPUTS[:4].split(2), LABELS[:4].split(2), strict=True):
        for weights in (list(expected.head.parameters()), list(expected.body.parameters())):
            start = [weight.detach().clone() for weight in weights]
            first = torch.autograd.grad(expected.loss(expected(batch), batch), weights)
            for weight, gradient in zip(weights, first, strict=True):
                weight.data += 0.1 * gradient / nn.utils.get_total_norm(first)
            second = torch.autograd.grad(expected.loss(expected(batch), batch), weights)
            for weight, origin, gradient in zip(weights, start, second, strict=True):
                weight.data = origin - 0.5 * gradient.clamp(-0.05, 0.05)
    assert_weights(run, expected.state_dict(), 1e-9)


@pytest.mark.parametrize(
    ("plan", "message"), [(lambda one: [], "no update"), (lambda one: [Update(one, ("a",))], "keys")]
)
def test_a_plan_of_no_update_or_of_an_unknown_optimizer_is_refused(plan, message):
    class Wrong(Algorithm):
        @hookimpl
        def plan_updates(self, microbatch):
            return plan(microbatch)

    with pytest.raises(ValueError, match=message):
        fit(Wrong())


def test_lent_weights_predict_and_are_taken_back():
    class Silence(Callback):
        @hookimpl
        @contextlib.contextmanager
        def lend_weights(self, state, proceed):
            with proceed(), lent(state.model, {"head.weight": torch.zeros(2, 4), "head.bias": torch.ones(2)}):
                yield

    run = fit(callbacks=Silence())
    assert run.predict([(INPUTS,)])[0].eq(1).all()
    assert_weights(run, plain_loop(IN_ORDER))


class HeadOnly(Callback):
    """Leaves a frozen body out of checkpoints, and checks that it is the same when one is loaded."""

    @hookimpl
    def snapshot_checkpoint(self, state, proceed):
        contents = proceed()
        del contents["state"]["model"]["body.weight"]
        return {**contents, "body_sum": state.model.body.weight.sum().item()}

    @hookimpl
    def restore_checkpoint(self, state, contents, proceed):
        assert contents["body_sum"] == state.model.body.weight.sum().item()
        contents["state"]["model"]["body.weight"] = state.model.body.weight
        proceed(contents)


def test_a_checkpoint_holds_what_the_snapshot_gives_and_resumes_through_the_restore(tmp_path):
    def frozen(**arguments):
        (model := Net()).body.requires_grad_(False)
        return trainer(model=model, callbacks=HeadOnly(), **arguments)

    (unbroken := frozen(save_folder=tmp_path / "run")).fit()
    first, by_hand = unbroken.saved_checkpoints[0], unbroken.save_checkpoint(tmp_path / "by-hand.pt")
    assert all("body.weight" not in read_checkpoint(path)["state"]["model"] for path in (first, by_hand))
    (resumed := frozen(load_path=first)).fit()
    assert_same_weights(resumed, unbroken)
    assert_same_weights(frozen(load_path=by_hand, load_weights_only=True), unbroken)


def test_two_owners_are_refused_by_name_when_the_trainer_is_built():
    class Other(Fused):
        pass

    with pytest.raises(ValueError, match="Fused and Other both replace the stage compute_loss"):
        trainer(Fused(), Other())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"compute_losses": hookimpl(lambda self: 0)}, "Did you mean compute_loss"),
        ({"compute_loss": lambda self, microbatch, proceed: 0}, "Mark it with @composer.hookimpl"),
        ({"compute_loss": hookimpl(lambda self, batch: 0)}, "cannot take 'batch'"),
    ],
)
def test_a_claim_that_would_never_run_is_refused(members, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(type("Wrong", (Backwards,), members)())


def test_a_helper_that_only_shares_a_stages_name_claims_nothing():
    class Helper(Callback):
        def compute_loss(self, outputs):
            raise AssertionError("It is not marked.")

    assert_weights(fit(callbacks=Helper()), plain_loop(IN_ORDER))


def test_the_short_forms_in_the_state_plan_batches_and_updates(tmp_path):
    class Slots(Algorithm):
        events = (Event.FIT_START,)

        def apply(self, event, state, logger):
            state.choose_samples = lambda offset, size: [23 - offset - i for i in range(8 - offset % 8)]
            state.updates_per_batch = 2

    unbroken = fit(Slots(), save_folder=tmp_path, save_interval="3ba")
    assert_weights(unbroken, plain_loop(list(torch.arange(23, -1, -1).split(2)) * 2))
    assert_same_weights(fit(Slots(), load_path=unbroken.saved_checkpoints[0]), unbroken)


def on_the_same_data():
    """Both ranks hold one share of the data, as under tensor parallelism."""
    parallelism = Parallelism()
    parallelism.data_group = [torch.distributed.new_group([rank]) for rank in range(2)][dist.get_global_rank()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_core.trainer._build.call_hook", lambda name, config: parallelism)
        loader = DataLoader(Samples(), 4)
        run = fit(train_dataloader=loader, parallelism_config={"same": {}}, device_train_microbatch_size=3)
    return run.state.model.state_dict(), int(run.state.timestamp.sample), len(torch.cat(run.predict(loader)))


def planned_on_ranks():
    run = fit(Uneven(), Cache(), Fused(), callbacks=(seen := Seen()))
    return run.state.model.state_dict(), seen.batches


def test_data_is_sharded_by_the_data_group():
    for weights, samples, predictions in on_ranks(on_the_same_data):
        torch.testing.assert_close(weights, plain_loop(IN_ORDER), rtol=0, atol=1e-12)
        assert (samples, predictions) == (48, 24)


def test_two_ranks_share_each_planned_batch():
    (weights, first), (_, second) = on_ranks(planned_on_ranks)
    fit(Uneven(), callbacks=(seen := Seen()))
    assert [one + other for one, other in zip(first, second, strict=True)] == seen.batches
    scored = [rows for rows in seen.batches if (LABELS[rows] == 0).any()]
    torch.testing.assert_close(weights, plain_loop(scored, even_labels_only), rtol=0, atol=1e-12)
