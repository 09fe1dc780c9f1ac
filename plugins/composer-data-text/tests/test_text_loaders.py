import gzip
import json

import datasets
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from composer import Trainer
from composer.datasets import c4, glue, lm_dataset, synthetic_text, text_file
from composer.models import ComposerModel
from composer_core import dist

TEXT = "To be, or not to be:\nthat is the quéstion.\n" * 5
END, MASK = 1, 2


@pytest.fixture(scope="module")
def tokenizer():
    """Each number below 1000 is its own token."""
    names = ["<pad>", "<end>", "<mask>", *map(str, range(3, 1000))]
    backend = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", mask_token="<mask>")


@pytest.fixture
def play(tmp_path):
    (tmp_path / "play.txt").write_bytes(TEXT.encode())
    return tmp_path / "play.txt"


@pytest.fixture
def crawl(tmp_path):
    for split, part, numbers in [
        ("train", 0, range(10, 110)),
        ("train", 1, range(110, 210)),
        ("validation", 0, [5, 6]),
    ]:
        lines = "".join(json.dumps({"text": str(number), "url": ""}) + "\n" for number in numbers)
        (tmp_path / f"c4-{split}.0000{part}-of-00002.json.gz").write_bytes(gzip.compress(lines.encode()))
    return tmp_path


def labels(loader):
    return [token for batch in loader for token in batch["labels"].flatten().tolist() if token != -100]


class Recorder(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.seen.append({name: field.tolist() for name, field in batch.items()})

    def loss(self, outputs, batch):
        return self.weight**2


def fit(loader, **arguments):
    model = Recorder()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = Trainer(
        model=model, train_dataloader=loader, max_duration="2ep", optimizers=optimizer, seed=1, **arguments
    )
    trainer.fit()
    return trainer


def test_the_splits_are_the_start_and_the_end_of_the_text(play):
    train, test = (text_file(play, split=split, batch_size=2, max_seq_len=8) for split in ("train", "test"))
    cut = int(0.9 * len(TEXT))
    assert train.tokenizer.decode(train.tokens) == TEXT[:cut] and test.tokenizer.decode(labels(test)) == TEXT[cut:]
    assert train.tokenizer(TEXT[cut:])["input_ids"] == labels(test) and train.vocab_size == len(set(TEXT))
    assert all(train.tokenizer.decode(row) in TEXT[:cut] for batch in train for row in batch["input_ids"])


def test_a_character_that_the_text_lacks_is_refused_also_after_saving(play, tmp_path):
    built = text_file(play, split="train", batch_size=2, max_seq_len=8).tokenizer
    built.save_pretrained(tmp_path / "saved")
    for characters in (built, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert characters.decode(characters("que\u0301st")["input_ids"]) == "quést"
        assert len(characters) == len(set(TEXT))
        with pytest.raises(Exception, match="a character that the training text lacks"):
            characters("To be!")


@pytest.mark.parametrize("text", ["Приветмир", "Привет мир ", "你好世界。"])
def test_unmarked_utf_16_of_another_script_asks_for_its_encoding(play, text):
    play.write_bytes((text * 20).encode("utf-16-le"))
    with pytest.raises(ValueError, match="play.txt.*encoding='utf-16-le'"):
        text_file(play, split="test", batch_size=2)
    assert text_file(play, split="test", batch_size=2, encoding="utf-16-le").vocab_size == len(set(text))


def test_each_epoch_cuts_the_blocks_at_other_places(tmp_path, tokenizer):
    (tmp_path / "a.TXT").write_text(" ".join(map(str, range(3, 99))))
    (tmp_path / "picture.png").write_bytes(b"\0")
    loader = text_file(tmp_path, split="train", batch_size=50, max_seq_len=8, tokenizer=tokenizer)
    first, second = ({row[0] for batch in loader for row in batch["input_ids"].tolist()} for _ in range(2))
    assert first == set(range(3, 83, 8)) and first.isdisjoint(second)


def test_no_epoch_trains_on_tokens_that_are_held_out(tokenizer):
    rows = datasets.Dataset.from_dict({"text": [" ".join(map(str, range(3, 103)))]})
    kept, held = lm_dataset(rows, split="train", batch_size=4, max_seq_len=8, tokenizer=tokenizer).hold_out(0.25)
    assert {token for _ in range(8) for token in labels(kept)} == set(range(3, 78))
    assert labels(held) == labels(held) == [*range(78, 103), END]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_saved_another_way_has_the_same_tokens(play, encoding, ending):
    expected = labels(text_file(play, split="test", batch_size=2))
    play.write_bytes(TEXT.replace("\n", ending).replace("é", "e\u0301").encode(encoding))
    assert labels(text_file(play, split="test", batch_size=2)) == expected


@pytest.mark.parametrize(
    ("content", "message"), [(TEXT.encode("cp1252"), "encoding="), (b"", "0 tokens"), (b"PK\0\0abcdefg", "zero bytes")]
)
def test_a_file_that_is_not_usable_text_is_named(play, content, message):
    play.write_bytes(content)
    with pytest.raises(ValueError, match=f"play.txt.*{message}"):
        text_file(play, split="train", batch_size=2)


@pytest.mark.parametrize(("builder", "more"), [(text_file, {}), (c4, {}), (lm_dataset, {}), (glue, {"task": "rte"})])
def test_a_missing_or_empty_folder_is_named_with_the_layout(tmp_path, tokenizer, builder, more):
    for folder in (tmp_path / "absent", tmp_path):
        with pytest.raises((FileNotFoundError, ValueError), match=f"(?s){folder.name}.*Set root to"):
            builder(folder, split="train", batch_size=2, tokenizer=tokenizer, **more)


def test_masking_follows_berts_shares_and_is_fixed_in_evaluation():
    arguments = {"split": "test", "max_seq_len": 256, "vocab_size": 1000, "num_samples": 256, "mlm_probability": 0.15}
    loader = synthetic_text(batch_size=256, **arguments)
    (batch,), original = loader, loader.tokens.view(256, 256)
    chosen, inputs = batch["labels"] != -100, batch["input_ids"]
    assert batch["labels"][chosen].equal(original[chosen]) and inputs[~chosen].equal(original[~chosen])
    shares = [chosen, inputs[chosen] == 999, inputs[chosen] == original[chosen]]
    assert [share.float().mean().item() for share in shares] == pytest.approx([0.15, 0.8, 0.1], abs=0.015)
    assert labels(synthetic_text(batch_size=7, **arguments)) == labels(loader)


def test_synthetic_splits_are_different_walks_by_one_rule():
    train, test = (synthetic_text(split=split, batch_size=1, branching=3).tokens for split in ("train", "test"))
    pairs = [set(map(tuple, tokens.unfold(0, 2, 1).tolist())) for tokens in (train, test)]
    assert pairs[0] == pairs[1] and len(pairs[0]) == 32 * 3 and not train.equal(test)


@pytest.mark.parametrize("form", ["object", "saved", "files"])
def test_a_data_sets_documents_are_joined_with_an_end_token(tmp_path, tokenizer, monkeypatch, form):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = datasets.Dataset.from_dict({"text": ["3 4 5", "", "6 7"]})
    splits, root = datasets.DatasetDict(train=rows.select([0]), validation=rows), tmp_path / "set"
    if form == "saved":
        splits.save_to_disk(root)
    if form == "files":
        root.mkdir()
        for name, split in splits.items():
            split.to_json(root / f"{name}.jsonl")
    arguments = {"split": "test", "batch_size": 2, "tokenizer": tokenizer, "max_seq_len": 4}
    assert labels(lm_dataset(splits if form == "object" else root, **arguments)) == [3, 4, 5, END, 6, 7, END]
    masked = lm_dataset(splits, mlm_probability=1.0, **arguments)
    assert labels(masked) == [3, 4, 5, 6, 7] and next(iter(masked))["attention_mask"].sum() == 7


@pytest.mark.parametrize("stored", ["validation", "val", "dev"])
def test_the_test_split_stands_in_only_if_there_is_no_validation_split(tokenizer, stored):
    test, validation = (datasets.Dataset.from_dict({"text": [text]}) for text in ("3", "4"))
    for split in ("val", "validation"):
        arguments = {"split": split, "batch_size": 1, "tokenizer": tokenizer}
        assert labels(lm_dataset({"test": test, stored: validation}, **arguments)) == [4, END]
        assert labels(lm_dataset({"test": test}, **arguments)) == [3, END]


def test_c4_gives_each_document_to_one_rank(crawl, tokenizer, monkeypatch):
    assert labels(c4(crawl, split="test", batch_size=2, tokenizer=tokenizer)) == [5, END, 6, END]
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    seen = []
    for rank in range(3):
        monkeypatch.setattr(dist, "get_global_rank", lambda rank=rank: rank)
        seen += labels(c4(crawl, split="train", batch_size=2, tokenizer=tokenizer, max_seq_len=8))
    assert sorted(token for token in seen if token != END) == list(range(10, 210))


def test_a_truncated_c4_file_is_named(crawl, tokenizer):
    path = crawl / "c4-train.00001-of-00002.json.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="00001-of-00002.json.gz is damaged"):
        list(c4(crawl, split="train", batch_size=2, tokenizer=tokenizer))


@pytest.mark.parametrize("source", ["c4", "text_file"])
def test_a_resumed_run_sees_the_same_batches(crawl, play, tokenizer, source):
    def loader():
        if source == "c4":
            return c4(crawl, split="train", batch_size=4, tokenizer=tokenizer, max_seq_len=32, mlm_probability=0.3)
        return text_file(play, split="train", batch_size=6, max_seq_len=8, mlm_probability=0.3)

    unbroken = fit(loader(), save_folder=crawl / "saved", save_interval="1ba")
    assert len(unbroken.state.model.seen) == 8
    for done in (1, 3, 4, 6):
        path = next(path for path in unbroken.saved_checkpoints if f"-ba{done}-" in str(path))
        assert fit(loader(), load_path=path).state.model.seen == unbroken.state.model.seen[done:]


GLUE_FILES = {
    "CoLA": ("gj04\t1\t\t3 4\n", [3, 4], 1),
    "SST-2": ("sentence\tlabel\n3 4 \t0\n", [3, 4], 0),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n1\t8\t9\t3\t4\r\n", [3, 4], 1),
    "QQP": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t8\t9\t3\t4\t1\n", [3, 4], 1),
    "QNLI": ('index\tquestion\tsentence\tlabel\n0\t" 3\t4\tnot_entailment\n', [0, 3, 4], 1),
    "RTE": ("index\tsentence1\tsentence2\tlabel\n0\t3\t4\tentailment\n", [3, 4], 0),
    "WNLI": ("index\tsentence1\tsentence2\tlabel\n0\t3\t4\t1\n", [3, 4], 1),
    "STS-B": ("header\n" + "9\t" * 7 + "3\t4\t2.500\n", [3, 4], 2.5),
    "MNLI": ("header\n" + "9\t" * 8 + "3\t4\t" + "neutral\t" * 5 + "contradiction\n", [3, 4], 2),
}


@pytest.mark.parametrize("task", GLUE_FILES)
def test_each_glue_task_is_read_from_its_own_columns(tmp_path, tokenizer, task):
    content, ids, label = GLUE_FILES[task]
    (tmp_path / task).mkdir()
    (tmp_path / task / ("dev_matched.tsv" if task == "MNLI" else "dev.tsv")).write_bytes(content.encode())
    (batch,) = glue(tmp_path, split="test", batch_size=2, task=task, tokenizer=tokenizer)
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([ids], [label])


def test_glue_reads_parquet_and_pads_to_the_longest(tmp_path, tokenizer):
    table = pa.table({"sentence": ["3", "4 5 6 7"], "label": [1, 0], "idx": [0, 1]})
    parquet.write_table(table, tmp_path / "validation-00000-of-00001.parquet")
    (batch,) = glue(tmp_path, split="test", batch_size=2, task="sst2", tokenizer=tokenizer, max_seq_len=3)
    assert batch["input_ids"].tolist() == [[3, 0, 0], [4, 5, 6]] and batch["attention_mask"].sum() == 4


def test_a_bad_glue_line_is_named(tmp_path, tokenizer):
    (tmp_path / "train.tsv").write_text("sentence\tlabel\n3\t1\n4\tyes\n")
    with pytest.raises(ValueError, match="train.tsv, line 3"):
        glue(tmp_path, split="train", batch_size=2, task="sst2", tokenizer=tokenizer)


@pytest.fixture
def corpus(tmp_path, tokenizer, monkeypatch):
    """A folder with train.jsonl, and a function that gives the tokens of a split."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "corpus").mkdir()
    (folder / "train.jsonl").write_text('{"text": "3 4"}\n')

    def tokens(root, split="train"):
        return lm_dataset(root, split=split, batch_size=1, tokenizer=tokenizer, max_seq_len=2).tokens.tolist()

    return folder, tokens


@pytest.mark.parametrize(
    ("name", "content", "split"),
    [
        ("notes [1].txt", b"5 6\n", "train"),
        ("wiki.valid.csv", b"id,text\n1,5 6\n", "test"),
        ("latest.jsonl.gz", gzip.compress(b'{"text": "5 6"}\n'), "train"),
    ],
    ids=["text", "csv", "packed"],
)
def test_a_single_file_is_the_split_that_its_name_says(corpus, name, content, split):
    folder, tokens = corpus
    (folder / name).write_bytes(content)
    assert tokens(folder / name, split) == [5, 6, END]
    with pytest.raises(ValueError, match="has no split"):
        tokens(folder / name, "test" if split == "train" else "train")


@pytest.mark.filterwarnings("ignore:Links such as")
def test_a_data_file_is_read_once_if_it_is_also_packed_or_linked(corpus):
    folder, tokens = corpus
    (folder / "train.jsonl.gz").write_bytes(gzip.compress((folder / "train.jsonl").read_bytes()))
    (folder / "train-latest.jsonl.gz").symlink_to("train.jsonl.gz")
    assert tokens(folder) == [3, 4, END]


def test_an_empty_data_file_is_named(corpus):
    folder, tokens = corpus
    (folder / "test.jsonl").touch()
    with pytest.warns(UserWarning, match="test.jsonl is empty"):
        assert tokens(folder) == [3, 4, END]
    with pytest.raises(ValueError, match="test.jsonl is empty"):
        tokens(folder / "test.jsonl", "test")
    (folder / "train.jsonl").write_text("\n")
    with pytest.raises(ValueError, match="corpus"), pytest.warns(UserWarning, match="is empty"):
        tokens(folder)


def test_a_linked_text_is_read_once_and_an_empty_one_is_named(play):
    expected = labels(text_file(play, split="test", batch_size=2))
    play.with_name("latest.txt").symlink_to(play)
    play.with_name("loop").symlink_to(".")
    play.with_name("failed.txt").touch()
    with pytest.warns(UserWarning, match="latest.txt are left out"), pytest.warns(UserWarning, match="failed.txt is"):
        assert labels(text_file(play.parent, split="test", batch_size=2)) == expected


def test_c4_reads_an_unpacked_copy_only_for_a_checkpoint_whose_run_did(crawl, tokenizer):
    packed = crawl / "c4-validation.00000-of-00002.json.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    loader = c4(crawl, split="test", batch_size=2, tokenizer=tokenizer)
    assert labels(loader) == [5, END, 6, END]
    with pytest.warns(UserWarning, match="in two forms"):
        loader.load_state_dict({"version": 1, "files": 2, "epoch": 0, "file": 0, "line": 1, "batches": 0, "tokens": []})
    assert labels(loader) == [6, END, 5, END, 6, END]


def test_an_empty_c4_file_is_named(crawl, tokenizer):
    (crawl / "c4-validation.00000-of-00002.json.gz").write_bytes(b"")
    with pytest.raises(ValueError, match="00002.json.gz is empty"):
        c4(crawl, split="test", batch_size=2, tokenizer=tokenizer)


@pytest.mark.filterwarnings("ignore:.*They are read once")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"dev": "34", "validation": "34"}, "34"),
        ({"dev-00000-of-00002": "3", "dev-00001-of-00002": "4", "dev": "34"}, "34"),
        ({"dev-00000-of-00002": "3", "dev": "34"}, "34"),
        ({"dev-00000-of-00002": "3", "dev-00001-of-00002": "3"}, "33"),
        ({"dev-more": "3", "dev": "4"}, "34"),
    ],
)
def test_glue_joins_the_parts_of_a_split_but_not_its_copies(tmp_path, tokenizer, files, expected):
    for name, texts in files.items():
        (tmp_path / f"{name}.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    (batch,) = glue(tmp_path, split="test", batch_size=9, task="sst2", tokenizer=tokenizer)
    assert batch["input_ids"].flatten().tolist() == list(map(int, expected))
