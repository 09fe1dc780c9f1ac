import signal
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from composer.datasets import packed_images
from composer_core import discovery
from composer_data_vision import _pack, pack

VERSION_1 = Path(__file__).parent / "version_1.pack"
PLAIN = {"batch_size": 100, "mean": 0.0, "std": 1.0}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "images.pack"


def test_a_file_of_format_version_1_is_read():
    loader = packed_images(VERSION_1, split="test", size=2, **PLAIN)
    ((images, labels),) = loader
    assert (loader.classes, labels.tolist()) == (["black", "ramp"], [1])
    assert torch.equal((images * 255).round(), torch.arange(12.0).reshape(1, 2, 2, 3).permute(0, 3, 1, 2))


def test_the_command_packs_each_images_central_square(sets, output, capsys):
    discovery.load("commands", "pack")([str(sets.folder()), str(output), "--size", "20"])
    printed = capsys.readouterr().out
    assert "10 train, 4 val" in printed and "Classes (2), from label 0: cat, dog" in printed
    ((images, labels),) = packed_images(output, split="test", size=16, **PLAIN)
    expected = [to_tensor(Image.open(path))[:, 2:18, 4:20] for path in sorted(sets.root.glob("val/*/*"))]
    torch.testing.assert_close(images, torch.stack(expected))
    assert labels.tolist() == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:.*only one class")
def test_training_takes_every_window_and_its_mirror(sets, output):
    image = to_tensor(Image.open(sets.image("a/0.png", Image.fromarray(sets.noise(8, 8, 3)))))
    pack(sets.root, output, size=8)
    images, _ = packed_images(output, split="train", **PLAIN).load(torch.zeros(200).long(), 0, torch.Generator())
    windows = torch.stack([image[:, top : top + 7, left : left + 7] for top in range(2) for left in range(2)])
    fits = (images[:, None] - torch.cat([windows, windows.flip(3)])).abs().flatten(2).amax(dim=2) < 1e-6
    assert fits.any(dim=1).all()
    assert fits.any(dim=0).all()


@pytest.mark.filterwarnings("ignore:.*only one class")
def test_min_scale_zooms_in_by_up_to_its_share_of_the_area(sets, output):
    sets.image("a/0.png", Image.linear_gradient("L"))
    pack(sets.root, output, size=64)
    loader, generator = packed_images(output, split="train", size=32, min_scale=0.25, **PLAIN), torch.Generator()
    images = torch.cat([loader.load(torch.tensor([0]), 0, generator)[0] for _ in range(100)])
    heights = images[:, 0, -1, 0] - images[:, 0, 0, 0]
    assert images.shape[1:] == (3, 32, 32)
    assert 0.45 < heights.min() < 0.6 < 0.9 < heights.max()


def test_holdout_becomes_the_val_split(sets, output):
    assert pack(sets.folder() / "train", output, size=4, holdout=2) == {"train": 8, "val": 2}


def test_holdout_leaves_a_folders_own_evaluation_images_as_the_test_split(sets, output):
    assert pack(sets.folder(), output, size=4, holdout=3) == {"train": 7, "val": 3, "test": 4}


def test_an_existing_file_survives_a_refusal_and_a_failure(sets, output):
    pack(sets.folder(), output, size=4)
    before = output.read_bytes()
    with pytest.raises(FileExistsError, match="--overwrite"):
        pack(sets.root, output)
    (sets.root / "val/dog/1.png").write_text("no image")
    with pytest.raises(ValueError, match=r"Cannot read .*1\.png"):
        pack(sets.root, output, size=8, overwrite=True)
    assert (output.read_bytes(), list(output.parent.iterdir())) == (before, [output])


def test_sigterm_leaves_nothing_behind(sets, output, monkeypatch):
    def terminate(*_):  # calls the handler, since a real signal would end pytest if there were none
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr(_pack, "_write_split", terminate)
    with pytest.raises(SystemExit, match="143"):
        _pack.main([str(sets.folder()), str(output)])
    assert not list(output.parent.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_rerun_removes_what_a_kill_left_of_this_file_only(sets, output):
    output.parent.mkdir()
    for name in (".images.pack.1.partial", ".images.pack.2.1.partial"):
        output.with_name(name).touch()
    pack(sets.folder(), output, size=4)
    assert {path.name for path in output.parent.iterdir()} == {"images.pack", ".images.pack.2.1.partial"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "header promises"),
        (lambda data: data[:8] + b"\x02" + data[9:], "format version 2"),
        (lambda data: b"GIF89a" + data, "another kind of file"),
        (lambda data: b"", "empty"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, damage, message):
    (tmp_path / "bad.pack").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.pack.*{message}"):
        packed_images(tmp_path / "bad.pack", split="train", batch_size=1)


def test_a_size_above_the_packed_one_is_refused():
    with pytest.raises(ValueError, match="--size 3"):
        packed_images(VERSION_1, split="train", batch_size=1, size=3)
