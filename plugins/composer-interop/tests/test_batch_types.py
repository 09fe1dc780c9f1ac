import sys
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import DataCollatorWithFlattening, PreTrainedTokenizerFast

from composer_core.batches import count_samples, map_tensors, replace_field, select_rows, split_batch

TEXTS = ["a", "b c", "d e f", "a b c d", "f e"]
DOCUMENTS = [{"input_ids": list(range(length, 2 * length))} for length in (3, 6, 4, 5, 2)]


@pytest.fixture(scope="module")
def tokenizer():
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate("_?abcdef")}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="_")


@pytest.mark.parametrize("tensors", ["pt", None])
def test_each_part_of_a_batch_encoding_is_what_the_tokenizer_makes_of_its_texts(tokenizer, tensors):
    def encode(texts):
        return tokenizer(texts, padding="max_length", max_length=4, return_tensors=tensors)

    batch = encode(TEXTS), torch.arange(5)
    for part, rows in [*split_batch(batch, 2), select_rows(batch, torch.tensor([4, 0, 2]))]:
        expected = encode([TEXTS[row] for row in rows])
        torch.testing.assert_close(dict(part), dict(expected))
        assert [one.word_ids for one in part.encodings] == [one.word_ids for one in expected.encodings]
    assert count_samples(batch[0]) == len(batch[0].encodings) == 5


def test_encodings_that_torch_collated_are_counted_by_their_rows(tokenizer):
    batch = default_collate(
        [tokenizer(text, padding="max_length", max_length=4, return_tensors="pt") for text in TEXTS]
    )
    assert [len(part["input_ids"]) for part in split_batch(batch, 2)] == [2, 2, 1]


def test_each_part_of_a_flattened_batch_is_what_the_collator_makes_of_its_sequences():
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = {**collate(DOCUMENTS), "rows": torch.arange(5)}
    assert count_samples(batch) == 5
    for part in [*split_batch(batch, 2), select_rows(batch, torch.tensor([4, 0, 2]))]:
        torch.testing.assert_close(collate([DOCUMENTS[row] for row in part.pop("rows")]), part)


def test_a_flattened_batch_with_a_field_of_another_length_is_counted_but_not_split():
    batch = {**DataCollatorWithFlattening(return_flash_attn_kwargs=True)(DOCUMENTS), "pixel_values": torch.ones(3, 2)}
    assert count_samples(batch) == 5
    with pytest.raises(ValueError, match="pixel_values.*split_batch"):
        split_batch(batch, 2)


def test_a_flip_moves_masks_and_boxes_with_their_images_in_every_part():
    pixels = torch.arange(64.0).view(4, 1, 4, 4)
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, row + 1] for row in range(4)], format="XYXY", canvas_size=(4, 4))
    batch = {"image": tv_tensors.Image(pixels), "mask": tv_tensors.Mask(pixels.long()), "boxes": boxes}
    flip = v2.RandomHorizontalFlip(p=1)
    relaid = map_tensors(lambda one: one.t().contiguous().t() if one.ndim == 2 else one + 0, batch)
    parts = [*split_batch(relaid, 3), select_rows(batch, torch.tensor([3, 1]))]
    for part, rows in zip(parts, ([0, 1, 2], [3], [3, 1]), strict=True):
        for name, flipped in flip(part).items():
            assert type(flipped) is type(batch[name]) and torch.equal(flipped, flip(batch)[name][rows])


def test_a_table_is_split_with_the_tensors_beside_it():
    import pandas as pd

    table = pd.DataFrame({"name": list("abcd")}, index=[7, 5, 3, 1])
    rows, column, labels = split_batch((table, table["name"], torch.arange(4)), 3)[1]
    assert rows.to_dict() == {"name": {1: "d"}} and column.tolist() == ["d"] and labels.tolist() == [3]


class TensorDict(UserDict):
    """The protocol of tensordict's class: it is indexed by key or by row, and has batch dimensions of its own."""

    def __init__(self, fields, batch_size=()):
        self.data, self.batch_size = fields, batch_size

    def __getitem__(self, key):
        if isinstance(key, str):
            return self.data[key]
        return TensorDict({name: one[key] for name, one in self.items()}, torch.empty(self.batch_size)[key].shape)

    def apply(self, function, device, filter_empty):
        return TensorDict({name: function(one) for name, one in self.items()}, self.batch_size)


def test_a_tensor_dict_keeps_its_batch_dimensions(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensordict", SimpleNamespace(TensorDictBase=TensorDict))
    batch = TensorDict({"steps": torch.arange(12).view(4, 3)}, (4, 3))
    last = split_batch(batch, 3)[1]
    assert last.batch_size == (1, 3) and last["steps"].tolist() == [[9, 10, 11]]
    changed = replace_field(batch, "steps", torch.zeros(4, 3))
    assert changed.batch_size == (4, 3) and not changed["steps"].any() and batch["steps"].any()


class Graphs:
    """The protocol of PyTorch Geometric's Batch, for graphs that are only nodes. Its ``apply`` works in place."""

    def __init__(self, graphs, follow_batch):
        self.x, self.sizes, self.num_graphs = torch.cat(graphs), list(map(len, graphs)), len(graphs)
        self.followed = follow_batch

    @classmethod
    def from_data_list(cls, graphs, follow_batch):
        return cls(graphs, follow_batch)

    def keys(self):
        return ["x", "batch", *(f"{name}_batch" for name in self.followed)]

    def index_select(self, rows):
        return self.x.split(self.sizes)[rows]

    def apply(self, function):
        self.x = function(self.x)
        return self


def test_joined_graphs_are_counted_and_split_by_graph_and_moved_as_a_copy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.data", SimpleNamespace(Batch=Graphs))
    batch = Graphs(torch.arange(6).split([1, 3, 2]), ["x"])
    assert count_samples(batch) == 3
    assert [(part.x.tolist(), part.followed) for part in split_batch(batch, 2)] == [
        ([0, 1, 2, 3], ["x"]),
        ([4, 5], ["x"]),
    ]
    assert map_tensors(torch.neg, batch).x[1] == -1 and batch.x[1] == 1
