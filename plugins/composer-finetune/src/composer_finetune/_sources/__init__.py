"""Where a pretrained model comes from: timm, torchvision or transformers."""
