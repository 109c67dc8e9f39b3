"""A network that the audit was not developed on. Use it as `--model models:batch_norm_cnn` from this folder."""

from torch import nn


def batch_norm_cnn():
    def block(channels, filters, stride):
        return nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False), nn.BatchNorm2d(filters), nn.SiLU()

    blocks = *block(3, 16, 1), *block(16, 32, 2), *block(32, 64, 2), *block(64, 64, 2)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
