from torch import nn

from composer.models import ComposerClassifier


def build():
    return ComposerClassifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)))
