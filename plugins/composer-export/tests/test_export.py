import onnxruntime
import pytest
import torch
from torch import nn

from composer import ComposerModel, Trainer
from composer.models import ComposerClassifier

INPUTS = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def trainer():
    model = ComposerClassifier(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)), 3, [])
    batches = [[INPUTS[:4], torch.tensor([0, 1, 2, 0])]]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trained = Trainer(model=model, train_dataloader=batches, optimizers=optimizer, max_duration=2, progress_bar=False)
    trained.fit()
    return trained


RUNNERS = {
    "torch_export": lambda path: torch.export.load(path).module()([INPUTS, torch.zeros(7).long()]),
    "onnx": lambda path: torch.tensor(onnxruntime.InferenceSession(path).run(["output"], {"input": INPUTS.numpy()})[0]),
    "torchscript": lambda path: torch.jit.load(path)((INPUTS, torch.zeros(7))),
}


@pytest.mark.parametrize("save_format", RUNNERS)
def test_the_file_gives_the_evaluation_weights_outputs_at_another_batch_size(trainer, tmp_path, save_format):
    state = trainer.state
    state.weight_sets["shifted"], state.eval_weights = {"module.3.bias": torch.full((3,), 5.0)}, "shifted"
    path = trainer.export_for_inference(save_format, tmp_path / "out" / "ba{batch}.pt2")
    assert path == str(tmp_path / "out" / "ba2.pt2") and state.model.training and state.model.module[3].bias.max() < 1
    torch.testing.assert_close(RUNNERS[save_format](path), trainer.predict([INPUTS])[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sample", [INPUTS[:1], (INPUTS, {})], ids=["one sample", "wrapped batch"])
def test_a_sample_of_ones_own_serves(trainer, tmp_path, sample):
    path = trainer.export_for_inference("torch_export", tmp_path / "model.pt2", sample)
    torch.testing.assert_close(torch.export.load(path).module()(INPUTS), trainer.predict([INPUTS])[0])


class Tagger(ComposerModel):
    def __init__(self, noise=0.0):
        super().__init__()
        self.table, self.noise = nn.Embedding(5, 3), noise

    def forward(self, batch):
        logits = self.table(batch["input_ids"]) * batch["mask"][..., None]
        extra = {"loss": batch["labels"].sum()} if "labels" in batch else {}
        return {**extra, "logits": logits + self.noise * torch.rand(()), "cache": None}

    def loss(self, outputs, batch):
        return outputs["loss"]


def tagger_batch(length):
    ids = torch.arange(2 * length).view(2, length) % 5
    return {"input_ids": ids, "labels": ids, "names": ["a", "b"], "mask": (ids > 1).float()}


def test_onnx_takes_only_the_tensors_that_inference_reads(tmp_path):
    model, batch = Tagger(), tagger_batch(6)
    path = Trainer(model=model).export_for_inference("onnx", tmp_path / "m.onnx", tagger_batch(3), dynamic_dims=(0, 1))
    (logits,) = onnxruntime.InferenceSession(path).run(None, {key: batch[key].numpy() for key in ("input_ids", "mask")})
    torch.testing.assert_close(torch.from_numpy(logits), model(batch)["logits"])


def test_a_file_whose_outputs_differ_is_not_written(tmp_path):
    with pytest.raises(RuntimeError, match="nothing was written"):
        Trainer(model=Tagger(noise=1e4)).export_for_inference("torch_export", tmp_path / "m.pt2", tagger_batch(3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("save_format", RUNNERS)
def test_a_full_disk_is_an_error_that_names_the_file_and_keeps_the_earlier_one(tmp_path, save_format):
    resource = pytest.importorskip("resource")
    trainer = Trainer(model=ComposerClassifier(nn.Linear(4, 2**20), 2**20, []))
    (path := tmp_path / "model").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))  # enough for pytest's own files
    try:
        with pytest.raises(OSError, match="File too large") as refusal:
            trainer.export_for_inference(save_format, path, (INPUTS[:2], {}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(path) in str(refusal.value)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["earlier"]


def test_bad_requests_name_their_cure(trainer, tmp_path):
    with pytest.raises(ValueError, match="'torch_export' and 'onnx'"):
        trainer.export_for_inference("pickle", tmp_path / "m")
    with pytest.raises(TypeError, match="input_names"):
        trainer.export_for_inference("torch_export", tmp_path / "m", input_names=["x"])
    with pytest.raises(ValueError, match="sample_input=batch"):
        Trainer(model=Tagger()).export_for_inference("onnx", tmp_path / "m")


NAMES_EXPORTER = """
from pathlib import Path

def can_export(save_format, options):
    return save_format == "names"

def export_model(model, save_format, save_path, sample_input, options):
    if save_format == "names":
        Path(save_path).write_text(options["separator"].join(dict(model.named_parameters())))
        return save_path
"""


@pytest.mark.parametrize("distribution", ["acme-names", "zenith-names"], ids=["asked first", "asked last"])
def test_another_package_adds_a_format_and_hides_none(trainer, tmp_path, install_plugin, distribution):
    install_plugin(distribution, NAMES_EXPORTER, hooks={name: name for name in ("can_export", "export_model")})
    trainer.export_for_inference("names", tmp_path / "names.txt", separator="\n")
    assert (tmp_path / "names.txt").read_text().split() == list(dict(trainer.state.model.named_parameters()))
    path = trainer.export_for_inference("torchscript", tmp_path / "model.pt")
    torch.testing.assert_close(RUNNERS["torchscript"](path), trainer.predict([INPUTS])[0])
