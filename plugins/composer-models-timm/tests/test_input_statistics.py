import pytest
import timm
import torch
from PIL import Image

from composer import Trainer
from composer.datasets import ImageLoader, image_folder
from composer.models import composer_timm
from composer_data_vision import pack
from composer_recipes import Recipe, build_trainer

pytestmark = pytest.mark.filterwarnings("error:.*pretrained weights expect")
WHITE_FOR_IMAGENET = (1 - 0.485) / 0.229


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """White images, and weights that expect a mean and a deviation of 0.5."""
    root = tmp_path_factory.mktemp("files")
    for name in ("train/a", "train/b", "val/a"):
        (root / "images" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), "white").save(root / "images" / name / "0.png")
    pack(root / "images", root / "images.pack", size=8)
    torch.save(timm.create_model("test_resnet").state_dict(), root / "weights.pth")
    return root


def model_table(files, pretrained=True):
    overlay = {"file": str(files / "weights.pth"), "mean": [0.5] * 3, "std": [0.5] * 3}
    return {"model_name": "test_resnet", "pretrained": pretrained, "num_classes": 2, "pretrained_cfg_overlay": overlay}


def trainer_of(files, builder="image_folder", pretrained=True, settings=None, **data):
    root = files / ("images.pack" if builder == "packed_images" else "images")
    tables = {
        "trainer": {"max_duration": "1ba", "progress_bar": False, "device": "cpu"},
        "model": {"composer_timm": model_table(files, pretrained)},
        "data": {builder: {"root": str(root), "batch_size": 2, "size": 8, **data}},
    }
    return build_trainer(Recipe(tables), **(settings or {}))


def whites(trainer):
    loaders = [trainer.state.train_dataloader, trainer.state.evaluators[0].dataloader.dataloader]
    return [float(next(iter(loader))[0][0, 0, 0, 0]) for loader in loaders]


@pytest.mark.parametrize("builder", ["image_folder", "imagenet", "packed_images"])
def test_a_recipe_normalises_as_its_pretrained_weights_expect(files, builder):
    assert whites(trainer_of(files, builder)) == pytest.approx([1, 1])


def test_a_recipe_that_trains_from_scratch_keeps_imagenets_statistics(files):
    assert whites(trainer_of(files, pretrained=False)) == pytest.approx([WHITE_FOR_IMAGENET] * 2)


def test_a_recipes_own_statistics_stay_with_a_warning(files):
    with pytest.warns(UserWarning, match=r"expect mean=\(0.5, 0.5, 0.5\)"):
        trainer = trainer_of(files, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    assert whites(trainer) == pytest.approx([WHITE_FOR_IMAGENET] * 2)


def test_a_checkpoint_of_data_version_1_keeps_the_statistics_that_it_was_trained_with(files, tmp_path):
    trainer = trainer_of(files)
    trainer.state._data_version = 1
    trainer.save_checkpoint(tmp_path / "old.pt")
    with pytest.warns(UserWarning, match="pretrained weights expect"):
        trainer = trainer_of(files, settings={"load_path": tmp_path / "old.pt"})
    assert whites(trainer) == pytest.approx([WHITE_FOR_IMAGENET] * 2)


def test_a_script_is_warned_of_a_mismatch_and_its_loader_is_left_alone(files):
    model, options = composer_timm(**model_table(files)), {"split": "train", "batch_size": 2, "size": 8}
    Trainer(model=model, train_dataloader=image_folder(files / "images", mean=0.5, std=0.5, **options))
    in_memory = ImageLoader(torch.full((2, 3, 8, 8), 255, dtype=torch.uint8), torch.arange(2), batch_size=2, std=0.25)
    for loader, white in ((image_folder(files / "images", **options), WHITE_FOR_IMAGENET), (in_memory, 4)):
        with pytest.warns(UserWarning, match="pretrained weights expect"):
            Trainer(model=model, train_dataloader=loader)
        assert float(next(iter(loader))[0][0, 0, 0, 0]) == pytest.approx(white)
