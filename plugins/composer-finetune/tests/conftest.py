"""Tiny "pretrained" models in folders, and data that their random features can tell apart."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "=blue": (30, 30, 200)}
WORDS = ["cat", "dog", "café", "the", "a", "of", "is", "not", "very", "here"]


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    vocabulary = {token: at for at, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, strip_accents=False).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **sizes)
    torch.manual_seed(0)
    network = transformers.BertForMaskedLM(config)
    for layer in network.bert.encoder.layer:  # so that the first token learns of the others
        torch.nn.init.eye_(layer.attention.self.value.weight), torch.nn.init.eye_(layer.attention.output.dense.weight)
    network.bert.embeddings.position_embeddings.weight.data.zero_()
    network.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    import timm
    from safetensors.torch import save_file

    folder, arguments = tmp_path_factory.mktemp("resnet"), {"channels": [8, 8, 16, 16], "layers": [1, 1, 1, 1]}
    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=7, **arguments)
    torch.optim.swa_utils.update_bn([torch.rand(64, 3, 1, 1).expand(-1, -1, 32, 32) * 4 - 2], network)
    save_file(network.state_dict(), folder / "model.safetensors")
    own = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "classifier": "fc", "num_classes": 7}
    config = {"architecture": "resnet18", "num_classes": 7, "model_args": arguments, "pretrained_cfg": own}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def write_photos():
    """A function that writes ``count`` noisy photos of each colour, at ``folder/pattern``, and returns their paths."""

    def write(folder, count, pattern="{colour}/{number}.png"):
        rng, written = np.random.default_rng(count), {}
        for number in range(count * len(COLOURS)):
            colour = list(COLOURS)[number % len(COLOURS)]
            path = folder / pattern.format(colour=colour, number=number)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((COLOURS[colour] + rng.integers(-25, 25, (36, 44, 3))).astype(np.uint8)).save(path)
            written[path] = colour
        return written

    return write


@pytest.fixture(scope="session")
def sentences():
    """A function that returns texts with their animal, which is said three times among other words."""

    def make(count, animals=WORDS[:3], seed=0):
        rng = random.Random(seed)
        rows = [(rng.choices(WORDS[3:], k=rng.randrange(2, 6)), animals[at % len(animals)]) for at in range(count)]
        return [(" ".join([*words, *[animal] * 3]), animal) for words, animal in rows]

    return make
