"""A pretrained ResNet-18 and images for it, which several benchmarks share."""

import os

import torch
from torch import nn

import unscathed as us


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)
        self.act1, self.act2 = nn.ReLU(inplace=True), nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.act2(y)


class ResNet18(nn.Module):
    """He et al. (2016), with the names of timm's weights."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.act1, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> nn.Module:
    """timm/resnet18.a1_in1k. It needs the package huggingface_hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module = ResNet18().eval()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return module


def images(count: int) -> torch.Tensor:
    """The first images of the folder that UNSCATHED_IMAGES names. Without one, noise."""
    if not (folder := os.environ.get("UNSCATHED_IMAGES")):
        print("UNSCATHED_IMAGES is not set, so the images are noise.")
        return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    data = us.load_data(folder, size=[224], mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], labelled=False)
    return torch.as_tensor(data.X[:count])
