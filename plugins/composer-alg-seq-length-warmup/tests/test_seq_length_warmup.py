import functools
import re

import pytest
import torch

from composer import ComposerModel, Event, Logger, State, Timestamp, Trainer
from composer.algorithms import SeqLengthWarmup
from composer.devices import DeviceCPU
from composer.functional import set_batch_sequence_length
from composer.loggers import InMemoryLogger
from composer.models import ComposerClassifier
from composer.testing import algorithm_suite

test_conformance = algorithm_suite(
    functools.partial(SeqLengthWarmup, duration=0.8, min_seq_length=4, max_seq_length=16, step_size=2),
    task="tokens",
    invalid=[
        {"duration": 2},
        {"min_seq_length": 32},
        {"step_size": 0},
        {"truncate": False, "preserve_end_of_sequence": True},
    ],
)
TOKENS = torch.tensor([[1, 2, 3, 4, 5, 9], [1, 2, 3, 9, 0, 0], [1, 9, 0, 0, 0, 0]])


def applied(method, batch, step=0, steps=1):
    """Return what the method makes of a batch at one step of a run."""
    state = State(torch.nn.Identity(), 1, "test", DeviceCPU(), max_duration=f"{steps}ba", algorithms=method)
    state.batch, state.timestamp = batch, Timestamp(batch=step)
    method.apply(Event.AFTER_DATALOADER, state, Logger(state))
    return state.batch


def test_the_length_grows_linearly_in_steps():
    method, batch = SeqLengthWarmup(0.6, min_seq_length=8, max_seq_length=32), {"input_ids": torch.zeros(2, 32)}
    lengths = [applied(method, batch, step, 10)["input_ids"].shape[1] for step in range(10)]
    assert lengths == [8, 8, 16, 16, 24, 24, 32, 32, 32, 32]


def test_truncating_cuts_sequences_and_leaves_other_fields():
    batch = {"classes": torch.eye(3), "input_ids": TOKENS, "labels": torch.arange(3), "names": ["a", "b", "c"]}
    short = set_batch_sequence_length(batch, 2)
    assert short["input_ids"].view(-1).tolist() == [1, 2, 1, 2, 1, 9]
    assert short["classes"] is batch["classes"] and short["labels"] is batch["labels"]
    assert short["names"] == batch["names"] and batch["input_ids"] is TOKENS


def test_each_sequence_can_keep_its_last_token():
    batch = {"input_ids": TOKENS, "attention_mask": TOKENS > 0}
    short = set_batch_sequence_length(batch, 3, preserve_end_of_sequence=True)
    assert short["input_ids"].tolist() == [[1, 2, 9], [1, 2, 9], [1, 9, 0]]
    assert torch.equal(short["attention_mask"], short["input_ids"] > 0)


def test_without_truncation_the_tokens_make_more_rows():
    inputs, labels = set_batch_sequence_length((TOKENS, TOKENS + 1), 4, truncate=False)
    assert inputs.tolist() == [[1, 2, 3, 4], [5, 9, 1, 2], [3, 9, 0, 0], [1, 9, 0, 0]]
    assert torch.equal(labels, inputs + 1)


def test_batches_that_cannot_be_shortened_are_refused():
    with pytest.raises(ValueError, match="truncate=True"):
        set_batch_sequence_length((TOKENS, torch.arange(3)), 2, truncate=False)
    with pytest.raises(ValueError, match="needs sequences"):
        set_batch_sequence_length((torch.zeros(2, 3, 8, 8),), 2)


def test_the_length_is_logged_when_it_changes_and_a_resumed_run_logs_the_same(tmp_path):
    def fit(**arguments):
        log, method = InMemoryLogger(), SeqLengthWarmup(2 / 3, 2, 6, 2, truncate=False)
        model = ComposerClassifier(
            torch.nn.Embedding(10, 2), 2, train_metrics=[], val_metrics=[], loss_fn=lambda outputs, _: outputs.mean()
        )
        arguments.update(optimizers=torch.optim.SGD(model.parameters(), lr=0.1), progress_bar=False)
        trainer = Trainer(model=model, algorithms=method, loggers=log, max_duration="6ba", **arguments)
        trainer.fit(train_dataloader=[(TOKENS, TOKENS)] * 6)
        series = [log.data.get(f"seq_length_warmup/{name}", []) for name in ("curr_seq_len", "curr_bs")]
        return trainer, [(int(row[0][0].batch), *(value for _, value in row)) for row in zip(*series, strict=True)]

    trainer, logged = fit(save_folder=tmp_path, save_interval="1ba")
    assert logged == [(0, 2, 9), (2, 4, 4), (4, 6, 3)]
    for done in 1, 2:  # the logger restores its history, and then gains the rest
        assert fit(load_path=trainer.saved_checkpoints[done - 1])[1] == logged


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": TOKENS.flip(1), "attention_mask": TOKENS.flip(1).sign()}, "nothing but padding.*padding_side"),
        ({"input_ids": TOKENS, "labels": TOKENS.masked_fill(torch.arange(6) < 3, -100)}, "no scored label"),
        ((TOKENS, TOKENS.masked_fill(torch.arange(6) < 3, -100)), "no scored label"),
        ({"input_ids": TOKENS, "attention_mask": TOKENS > 0, "labels": TOKENS.masked_fill(TOKENS == 0, -100)}, None),
    ],
)
def test_a_cut_that_leaves_only_padding_or_prompts_warns_once(batch, message, recwarn):
    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return self.weight

        def loss(self, outputs, batch):
            return outputs.square()

    model = Model()
    arguments = {"optimizers": torch.optim.SGD(model.parameters()), "max_duration": "4ba", "progress_bar": False}
    Trainer(model=model, algorithms=SeqLengthWarmup(1, 2, 6, 1), train_dataloader=[batch], **arguments).fit()
    assert [bool(re.search(message, str(one.message))) for one in recwarn] == [True] * bool(message)
