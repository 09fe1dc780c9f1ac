import pytest
import torch
from torch.nn import functional

from composer.algorithms import LabelSmoothing
from composer.functional import smooth_labels
from composer.testing import algorithm_suite

test_conformance = algorithm_suite(LabelSmoothing, invalid=[{"smoothing": -0.1}, {"smoothing": 1.1}])


def test_indices_and_probabilities_follow_the_equation():
    logits, labels = torch.zeros(2, 4), torch.tensor([0, 2])
    expected = torch.tensor([[0.85, 0.05, 0.05, 0.05], [0.05, 0.05, 0.85, 0.05]])
    torch.testing.assert_close(smooth_labels(logits, labels, 0.2), expected)
    torch.testing.assert_close(smooth_labels(logits, functional.one_hot(labels, 4).float(), 0.2), expected)


@pytest.mark.parametrize(("ignored", "dtype"), [(-100, torch.int64), (255, torch.uint8), (0, torch.int32)])
def test_the_loss_on_masks_with_ignored_pixels_equals_torchs(ignored, dtype):
    logits, masks = torch.randn(2, 3, 4, 4, dtype=torch.float64), torch.randint(3, (2, 4, 4))
    masks[0, :2], masks[1, 0] = ignored, 1
    torch.testing.assert_close(
        functional.cross_entropy(logits, smooth_labels(logits, masks.to(dtype), 0.3, ignore_index=ignored)),
        functional.cross_entropy(logits, masks, label_smoothing=0.3, ignore_index=ignored),
    )


def test_a_batch_with_nothing_scored_has_zero_targets():
    assert torch.equal(smooth_labels(torch.ones(2, 3), torch.tensor([-100, -100])), torch.zeros(2, 3))


def test_labels_that_do_not_fit_the_logits_are_refused():
    with pytest.raises(ValueError, match="not class scores"):
        smooth_labels(torch.zeros(2, 3), torch.zeros(5, dtype=torch.long))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32])
@pytest.mark.parametrize(
    ("shape", "labels", "expected"),
    [
        ((2, 1), [0, 1], [0.1, 0.9]),
        ((2, 1), [0, 0], [0.1, 0.1]),
        ((2,), [[0], [1]], [[0.1], [0.9]]),
        ((1, 1, 1, 2), [[[0, 1]]], [[[0.1, 0.9]]]),
        ((1, 4), [[0, 1, 1, 0]], [[0.05, 0.85, 0.85, 0.05]]),
    ],
)
def test_a_label_for_each_logit_is_smoothed_in_its_own_shape(shape, labels, expected, dtype):
    smoothed = smooth_labels(torch.zeros(shape), torch.tensor(labels, dtype=dtype), 0.2)
    torch.testing.assert_close(smoothed, torch.tensor(expected))


def test_markers_among_binary_labels_are_not_smoothed():
    smoothed = smooth_labels(torch.zeros(4, 1), torch.tensor([1, 255, -1, -100]), 0.2)
    torch.testing.assert_close(smoothed, torch.tensor([0.9, 255, -1, -100]))


def test_class_indices_as_floats_are_refused():
    with pytest.raises(ValueError, match=r"must be integers.*\.long\(\)"):
        smooth_labels(torch.zeros(3, 3), torch.arange(3.0))
