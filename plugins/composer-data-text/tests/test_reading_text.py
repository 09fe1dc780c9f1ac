import codecs
import random
import tracemalloc
import unicodedata

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from composer.datasets import text_file
from composer_data_text import _decoding, _encoding

SCRIPTS = [
    "abcdefgh  .,\t", "éàüßñ\xa0\xd8\xdc", "e\u0301a\u0323\u0308", "\r\n", "Приветмир", "你好世界一\u4e00\u3000",
    "😀🙈\U0001d11e", "“”—\ufeff", "\u1100\u1161\u11a8가", "\x1b\x07\x0c", "#{}<>@$%",
]  # fmt: skip
MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def as_release_1_read_it(content, given=None):
    """Its text, or None for a refusal."""
    even, odd = content[0:4096:2], content[1:4096:2]
    encoding = "utf-16-le" if odd.count(0) > len(odd) / 2 > even.count(0) else "utf-8"
    encoding = "utf-16-be" if even.count(0) > len(even) / 2 > odd.count(0) else encoding
    encoding = given or next((name for mark, name in MARKS.items() if content.startswith(mark)), encoding)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return None
    controls = sum(0 < ord(one) < 32 and one not in "\t\n\v\f\r\x1b" for one in text[:4096])
    if "\0" in text or (not given and encoding == "utf-8" and controls > len(text[:4096]) / 20):
        return None
    return unicodedata.normalize("NFC", text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


@pytest.mark.parametrize("seed", range(4))
def test_any_file_opens_to_the_text_that_it_had_in_release_1(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_decoding, "_PIECE", 16_388)
    draw, path, opened = random.Random(seed), tmp_path / "a.txt", 0
    for _ in range(120):
        letters = "".join(draw.sample(SCRIPTS, draw.randint(1, 4))) + SCRIPTS[0] * draw.choice([0, 3])
        text = draw.choice(["", "\ufeff"]) + "".join(draw.choices(letters, k=draw.choice([0, 1, 2, 9, 2100, 17_000])))
        encoding = draw.choice(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252"])
        path.write_bytes(content := text.encode(encoding, "ignore")[: draw.choice([None, None, None, -1])])
        given = draw.choice([None, None, None, encoding, encoding.removesuffix("-le").removesuffix("-be")])
        if (expected := as_release_1_read_it(content, given)) is None:
            with pytest.raises(ValueError, match="a.txt.*name its encoding"):
                list(_decoding.read_text(path, given))
        else:
            opened += 1
            assert "".join(_decoding.read_text(path, given)) == expected
    assert opened > 40


def test_a_bad_byte_far_into_a_file_is_pointed_at(tmp_path):
    (tmp_path / "a.txt").write_bytes("é".encode() * 100_000 + b"\xe9 ")
    with pytest.raises(ValueError, match="see byte 200000"):
        text_file(tmp_path, split="train", batch_size=1)


def both_splits(root, **options):
    loaders = [text_file(root, split=split, batch_size=1, **options) for split in ("train", "test")]
    return [token for loader in loaders for token in loader.tokens.tolist()]


def test_characters_are_numbered_in_sorted_order_whenever_they_turn_up(tmp_path):
    texts = ["zebra " * 20_000, "".join(map(chr, range(0x4E00, 0x5000))) + "😀 Ant"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, encoding="utf-8")
    places = {character: place for place, character in enumerate(sorted(set("".join(texts))))}
    assert both_splits(tmp_path) == [places[character] for character in "".join(texts)]


def trained(kind, text):
    model, trainer, splitter = {
        "bytes": (models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        "across words": (models.BPE(), trainers.BpeTrainer, None),
        "unigram": (models.Unigram(), trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
        "word pieces": (models.WordPiece(unk_token="?"), trainers.WordPieceTrainer, pre_tokenizers.BertPreTokenizer()),
    }[kind]
    backend = Tokenizer(model)
    if splitter:
        backend.pre_tokenizer = splitter
    else:
        backend.normalizer = normalizers.Prepend(" ")
    backend.train_from_iterator(
        [text], trainer(vocab_size=120, special_tokens=["?", "<s>", "</s>"], show_progress=False)
    )
    frame = {"across words": "<s> $A", "word pieces": "<s> $A </s>"}.get(kind, "$A")
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "across words", "unigram", "word pieces"])
def test_a_text_tokenized_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    words = ["to ", "be ", "or", "not", ", ", "\n", "\n\n", "   ", "1234", "é", "</s>"]
    text = (
        "".join(random.Random(0).choices([*words, " " * 300, "ab" * 200], [100] * len(words) + [1, 1], k=6000)) + "be"
    )
    tokenizer = trained(kind, text[:2000] + "".join(words) + "ab")
    monkeypatch.setattr(_decoding, "_PIECE", 250)
    monkeypatch.setattr(_encoding, "_CONTEXT", 128)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8", newline="")
    whole, end = tokenizer(text)["input_ids"], tokenizer.eos_token_id
    assert both_splits(tmp_path, tokenizer=tokenizer) == whole + [end] * (whole[-1] != end)
    pieces = _encoding.encode_document(tokenizer, _decoding.read_text(tmp_path / "a.txt"))
    assert len(pieces) > 10 or kind == "across words"


def test_reading_a_text_takes_under_6_bytes_a_token(tmp_path):
    def peak(lines):
        (tmp_path / "a.txt").write_text("To be, or not to be 😀\r\n" * lines, encoding="utf-8", newline="")
        tracemalloc.start()
        try:
            tokens = len(text_file(tmp_path, split="train", batch_size=1, held_out=0).tokens)
            return tracemalloc.get_traced_memory()[1], tokens
        finally:
            tracemalloc.stop()

    (small, few), (large, many) = peak(100_000), peak(300_000)
    assert (large - small) / (many - few) < 6
