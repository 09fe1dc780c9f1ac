import json
import struct
import zlib

import nibabel
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from composer.datasets import ade20k, brats, coco, image_folder, imagenet, webdataset
from composer_core.batches import Rows

PLAIN = {"batch_size": 100, "size": 14, "mean": 0.0, "std": 1.0, "num_workers": 0}
WHOLE = {"batch_size": 100, "num_workers": 0}


def only_batch(loader):
    (batch,) = loader
    return batch


def test_evaluation_equals_torchvisions_resize_and_centre_crop(sets):
    for name in ("train/cat/0.png", "train/dog/0.png", "val/cat/0.png", "val/dog/0.png"):
        sets.image(name, Image.fromarray(sets.noise(32, 48, 3)))
    steps = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(14), transforms.ToTensor()])
    expected = torchvision.datasets.ImageFolder(sets.root / "val", steps)
    images, labels = only_batch(image_folder(sets.root, split="test", **PLAIN))
    torch.testing.assert_close(images, torch.stack([image for image, _ in expected]), atol=1.1 / 255, rtol=0)
    assert labels.tolist() == expected.targets


@pytest.mark.filterwarnings("error")
def test_every_kind_of_image_is_read_and_stray_files_are_passed_over(sets):
    grey = Image.new("RGB", (20, 20), (128, 128, 128))
    for name, mode in {"a.JPG": "L", "b.Png": "RGBA", "c.jpeg": "CMYK", "deeper/d.webp": "RGB", "e.png": "LA"}.items():
        sets.image(f"Validation/grey/{name}", grey.convert(mode))
    sets.image("Validation/grey/16-bit.png", Image.fromarray(np.full((20, 20), 128 << 8, np.uint16)))
    sets.image("Validation/grey/palette.png", grey.quantize(), transparency=b"\x80")
    sets.image("Validation/.ipynb_checkpoints/a.png")
    sets.image("Validation/other/a.png", grey)
    (sets.root / "Validation/empty").mkdir()
    for name in ("notes.txt", "grey/Thumbs.db", "grey/._a.JPG"):
        (sets.root / "Validation" / name).write_text("stray")
    loader = image_folder(sets.root, split="val", **PLAIN)
    assert loader.dataset.classes == ["grey", "other"]
    torch.testing.assert_close(only_batch(loader)[0], torch.full((8, 3, 14, 14), 0.5), atol=0.01, rtol=0)


def test_a_photograph_is_turned_as_its_camera_recorded(sets):
    exif, picture = Image.Exif(), Image.fromarray(sets.noise(20, 24, 3))
    exif[0x0112] = 3
    sets.image("val/a/tagged.png", picture.rotate(180), exif=exif)
    sets.image("val/b/upright.png", picture)
    assert torch.equal(*only_batch(image_folder(sets.root, split="val", **PLAIN))[0])


def test_an_image_with_damaged_exif_is_read(sets):
    picture = Image.fromarray(sets.noise(20, 24, 3))
    sets.image("val/a/0.png", picture, exif=b"Exif\0\0garbagegarbage")
    sets.image("val/a/1.webp", picture, exif=b"garbagegarbage", lossless=True)
    sets.image("val/b/0.png", picture)
    assert len(only_batch(image_folder(sets.root, split="val", **PLAIN))[0].unique(dim=0)) == 1


def test_deep_pixels_are_scaled_by_their_type(sets):
    greys = {"a/0.tif": np.float32(0.5), "a/1.tif": np.int32(128), "b/0.tif": np.uint16(1 << 15)}
    for name, grey in {**greys, "b/1.pgm": np.int32(1 << 15)}.items():
        sets.image(f"val/{name}", Image.fromarray(np.full((20, 20), grey)))
    images, _ = only_batch(image_folder(sets.root, split="val", **PLAIN))
    torch.testing.assert_close(images, torch.full((4, 3, 14, 14), 128 / 255))


@pytest.mark.parametrize("value", [np.float32(40), np.float32("nan"), np.int32(-5), np.int32(4000)])
def test_pixels_on_no_known_scale_are_refused_by_name(sets, value):
    sets.image("val/cat/scan.tif", Image.fromarray(np.full((20, 20), value)))
    with pytest.raises(ValueError, match=r"scan\.tif: its .* pixels run from"):
        only_batch(image_folder(sets.folder(), split="val", **PLAIN))


def test_labels_follow_the_training_classes_when_evaluation_lacks_one(sets):
    for name in ("train/ant/0.png", "train/bee/0.png", "test/bee/0.png"):
        sets.image(name)
    assert only_batch(image_folder(sets.root, split="test", **PLAIN))[1].tolist() == [1]
    sets.image("test/wasp/0.png")
    with pytest.raises(ValueError, match="no training images: wasp"):
        image_folder(sets.root, split="test", **PLAIN)


def test_a_folder_without_splits_is_split_by_holdout_even_if_a_class_is_called_train(sets):
    paths = {str(sets.image(f"{name}/{number}.png")) for name in ("bus", "train") for number in range(5)}
    with pytest.raises(FileNotFoundError, match="holdout=0.1"):
        image_folder(sets.root, split="test", **PLAIN)
    train, test = (image_folder(sets.root, split=s, holdout=2, **PLAIN).dataset.samples for s in ("train", "test"))
    assert sorted(path for path, _ in train + test) == sorted(paths)
    assert len(test) == 2


def test_imagenet_reads_the_kaggle_archive(sets):
    for name in ("train/n01/a.JPEG", "train/n02/b.JPEG", "val/v1.JPEG", "val/v2.JPEG", "test/t.JPEG"):
        sets.image(f"ILSVRC/Data/CLS-LOC/{name}")
    (sets.root / "LOC_val_solution.csv").write_text("ImageId,PredictionString\r\nv2,n01 1 2 3 4\r\nv1,n02 1 2 3 4\r\n")
    images, labels = only_batch(imagenet(sets.root, split="test", **WHOLE))
    assert (images.shape, labels.tolist()) == ((2, 3, 224, 224), [1, 0])


@pytest.mark.parametrize("keep", [0, 100])
def test_a_corrupt_image_is_named(sets, keep):
    path = sets.folder() / "val/dog/1.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"Cannot read .*1\.png.*Expected"):
        only_batch(image_folder(sets.root, split="val", **PLAIN))


def test_shards_give_the_batches_of_the_folder_they_were_made_from(sets):
    root = sets.webdataset()
    assert len(webdataset(root, split="train", **PLAIN).dataset) == 10
    torch.testing.assert_close(
        *(only_batch(build(root, split="test", **PLAIN)) for build in (webdataset, image_folder))
    )


@pytest.mark.parametrize("keep", [0, 2048, 2100, 3000])
def test_a_shard_that_was_cut_short_is_named(sets, keep):
    path = sets.shard("train.tar", {f"{n}.{ending}": b"1" for n in range(2) for ending in ("png", "cls")})
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"Cannot read .*train\.tar"):
        webdataset(sets.root, split="train", **PLAIN)


def test_a_sample_without_a_label_is_named(sets):
    sets.shard("train.tar", {"a.png": b"", "a.cls": b"1", "b.png": b""})
    with pytest.raises(ValueError, match="sample 'b' lacks"):
        webdataset(sets.root, split="train", **PLAIN)


@pytest.mark.parametrize("split", ["train", "test"])
def test_ade20k_masks_stay_on_their_images_and_gain_no_class(sets, split):
    torch.manual_seed(0)
    images, masks = only_batch(ade20k(sets.ade20k(), split=split, size=24, **WHOLE))
    assert masks.unique().tolist() == [-1, 7]
    assert ((images[:, 0] > 0) == (masks == 7)).float().mean() > 0.97
    assert (len(masks.unique(dim=0)) > 1) == (split == "train")


def test_an_ade20k_image_without_a_mask_is_named(sets):
    (sets.ade20k() / "ADEChallengeData2016/annotations/training/3.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.JPG has no mask"):
        ade20k(sets.root, split="train", **WHOLE)


def test_coco_boxes_are_resized_and_crowds_are_kept_for_evaluation_only(sets):
    loader = coco(sets.coco(), split="test", size=20, **WHOLE)
    images, targets = only_batch(loader)
    assert (images.shape, type(targets), targets[0]["boxes"].shape) == ((10, 3, 20, 20), Rows, (0, 4))
    assert {key: value.tolist() for key, value in targets[1].items()} == {
        "boxes": [[2, 5, 12, 15], [15, 0, 20, 4]],
        "labels": [2, 1],
        "iscrowd": [0, 1],
        "area": [700, 100],
    }
    assert loader.dataset.classes == ["background", "car", "toothbrush"]
    assert coco(sets.root, split="train", augment=False, **WHOLE).dataset[1][1]["labels"].tolist() == [2]


def test_coco_boxes_follow_the_crop_and_the_flip(sets):
    torch.manual_seed(0)
    dataset = coco(sets.coco(), split="train", size=40, **WHOLE).dataset
    samples = [dataset[index] for index in range(1, 10)]
    boxes = torch.cat([target["boxes"] for _, target in samples])
    bright = torchvision.ops.masks_to_boxes(torch.stack([image[0] > 0.2 for image, _ in samples]))
    torch.testing.assert_close(boxes, bright + torch.tensor([0, 0, 1, 1]), atol=1, rtol=0)
    assert len(boxes.unique(dim=0)) > 2


def test_missing_and_corrupt_coco_files_are_named(sets):
    (sets.coco() / "val2017/4.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"4\.jpg, which .*instances_val2017\.json lists"):
        coco(sets.root, split="val", **WHOLE)
    (sets.root / "annotations/instances_val2017.json").write_text('{"images": [')
    with pytest.raises(ValueError, match=r"Cannot read .*instances_val2017\.json"):
        coco(sets.root, split="val", **WHOLE)


@pytest.mark.parametrize("layout", ["2021", "2023", "decathlon"])
def test_brats_holds_out_whole_cases_and_standardises_each_scan_over_the_brain(sets, layout):
    root = sets.brats(layout)
    assert len(brats(root, split="train", holdout=1, **WHOLE).dataset) == 4 * 3
    scans, masks = only_batch(brats(root, split="val", holdout=1, size=10, **WHOLE))
    assert scans.shape == (3, 4, 10, 10)
    assert scans[0, :, :, 5].argmax(dim=1).tolist() == [1, 2, 3, 4]
    assert masks[0, :, 5].tolist() == [0, 0, 0, 0, 3, 0, 0, 0, 0, 0]
    brain = scans[0, 0, 1:8, 1:9]
    assert (float(brain.mean()), float(brain.std(correction=0))) == pytest.approx((0, 1), abs=1e-5)
    assert not scans[:, :, 8:].any()


def relabelled_brats(sets, layout, labels):
    """Each slice of the last case has one label throughout."""
    (path,) = sets.brats(layout).glob("BraTS_4/*seg.nii.gz")
    nibabel.save(nibabel.Nifti1Image(np.tile(np.uint8(labels), (8, 8, 1)), np.eye(4)), path)
    return brats(sets.root, split="train", holdout=0, size=8, shuffle=False, **WHOLE)


@pytest.mark.parametrize("labels", [[0, 3, 4], [0, 2, 4]])
def test_brats_keeps_the_resection_cavity_apart(sets, labels):
    assert only_batch(relabelled_brats(sets, "2023", labels))[1][-3:].unique().tolist() == labels


@pytest.mark.parametrize(("labels", "message"), [([0, 3, 4], "both labels 3 and 4"), ([0, 1, 5], r"labels \[5\]")])
def test_brats_labels_that_would_be_merged_are_refused(sets, labels, message):
    with pytest.raises(ValueError, match=f"BraTS_4_seg.*{message}"):
        only_batch(relabelled_brats(sets, "2021", labels))


def test_missing_and_corrupt_brats_volumes_are_named(sets):
    path = sets.brats() / "BraTS_4/BraTS_4_t2.nii.gz"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match="Cannot read .*BraTS_4_t2"):
        only_batch(brats(sets.root, split="train", holdout=0, **WHOLE))
    path.unlink()
    with pytest.raises(FileNotFoundError, match="BraTS_4 has no 't2' volume"):
        brats(sets.root, split="val", **WHOLE)


def test_an_empty_file_is_called_empty(sets):
    (sets.folder() / "val/dog/1.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"1\.png: it is empty"):
        only_batch(image_folder(sets.root, split="val", **PLAIN))
    (sets.root / "train.tar").touch()
    with pytest.raises(ValueError, match=r"train\.tar: it is empty"):
        webdataset(sets.root, split="train", **PLAIN)


@pytest.mark.parametrize(("setting", "limit"), [(Image.MAX_IMAGE_PIXELS, "178,956,970"), (None, "1,000,000,000")])
def test_an_image_past_the_limit_is_refused_from_its_header(sets, monkeypatch, setting, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", setting)
    path = sets.folder() / "val/dog/1.png"
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ValueError, match=rf"1\.png has more than the limit of {limit} pixels"):
        only_batch(image_folder(sets.root, split="val", **PLAIN))


def test_a_size_past_the_limit_is_refused(sets):
    with pytest.raises(ValueError, match="the limit is 16,384"):
        image_folder(sets.folder(), split="val", batch_size=1, size=224_224)


@pytest.mark.parametrize("build", [webdataset, brats])
def test_a_link_back_to_the_root_brings_no_shard_or_case_twice(sets, build):
    root = getattr(sets, build.__name__)()
    expected = len(build(root, split="train", **WHOLE).dataset)
    (root / "All").symlink_to(".")
    with pytest.warns(UserWarning, match="All.* are left out"):
        assert len(build(root, split="train", **WHOLE).dataset) == expected


def test_a_compressed_shard_is_named_unless_it_is_there_unpacked(sets):
    for name in ("train-festival-0.tar.gz", "train-festival-2.tar.gz"):
        (sets.root / name).touch()
    with pytest.warns(UserWarning, match="such as .*festival-2.tar.gz are left out"):
        assert len(webdataset(sets.webdataset(), split="train", **WHOLE).dataset) == 10


def test_a_scene_in_two_formats_and_a_detection_listed_twice_are_read_once(sets):
    sets.image("ADEChallengeData2016/images/training/0.png")
    with pytest.warns(UserWarning, match="in two formats"):
        assert len(ade20k(sets.ade20k(), split="train", **WHOLE).dataset) == 10
    path = sets.coco() / "annotations/instances_val2017.json"
    document = json.loads(path.read_bytes())
    path.write_text(json.dumps(document | {"images": document["images"] * 2}))
    assert len(coco(sets.root, split="val", **WHOLE).dataset) == 10
