"""Networks that nothing in advms was tuned on. From this folder, use one as `--model models:batch_norm_cnn`."""

import torch
from torch import nn


def batch_norm_cnn():
    def block(channels, filters, stride):
        return nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False), nn.BatchNorm2d(filters), nn.SiLU()

    blocks = *block(3, 16, 1), *block(16, 32, 2), *block(32, 64, 2), *block(64, 64, 2)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def resnet():
    """The ResNet of eight layers from He et al. (2016)."""

    stages = _Block(16, 16), _Block(16, 32), _Block(32, 64)
    return nn.Sequential(*_layer(3, 16), nn.ReLU(), *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def transformer():
    return _Transformer()


def wide_mlp():
    hidden = nn.Linear(3 * 32 * 32, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))


def hundred_classes():
    first, second = (
        (nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        (nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
    )
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 5 * 5, 100))


def _layer(channels, filters, size=3):
    stride = 2 if filters == 2 * channels else 1
    return nn.Conv2d(channels, filters, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(filters)


class _Block(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.residual = nn.Sequential(*_layer(channels, filters), nn.ReLU(), *_layer(filters, filters))
        self.shortcut = nn.Identity() if channels == filters else nn.Sequential(*_layer(channels, filters, 1))

    def forward(self, x):
        return (self.residual(x) + self.shortcut(x)).relu()


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 128, 8, 8), nn.Parameter(0.02 * torch.randn(16, 128))
        layers = (
            nn.TransformerEncoderLayer(128, 4, 256, 0, "gelu", batch_first=True, norm_first=True) for _ in range(4)
        )
        self.layers, self.head = nn.Sequential(*layers), nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 10))

    def forward(self, x):
        return self.head(self.layers(self.patches(x).flatten(2).transpose(1, 2) + self.positions).mean(1))
