"""Models that train in milliseconds on a CPU. `width` sets their size almost alone."""

import math

from torch import nn

Shape = tuple[int, int, int]

_CHANNELS = 32


def mlp(shape: Shape, classes: int, width: int = 64) -> nn.Module:
    """One hidden layer of `width` units."""
    return nn.Sequential(*_head(math.prod(shape), width, classes))


def cnn(shape: Shape, classes: int, width: int = 64, batch_norm: bool = False) -> nn.Module:
    """Two convolutions, then a hidden layer of `width` units.

    The stride of the first brings any image down to about 8 by 8, which makes the model cheap.
    """
    channels, *sides = shape
    stride = max(1, min(sides) // 8)
    kernel, padding = (stride, 0) if stride >= 3 else (3, 1)
    pooled = [((side + 2 * padding - kernel) // stride + 1) // 2 for side in sides]

    def convolution(inputs: int, kernel: int, stride: int, padding: int) -> nn.Module:
        layer = nn.Conv2d(inputs, _CHANNELS, kernel, stride, padding, bias=not batch_norm)
        nn.init.kaiming_normal_(layer.weight)
        return layer

    def activation() -> list[nn.Module]:
        return [*([nn.BatchNorm2d(_CHANNELS)] if batch_norm else []), nn.ReLU(inplace=True)]

    return nn.Sequential(
        convolution(channels, kernel, stride, padding),
        nn.MaxPool2d(2),
        *activation(),
        convolution(_CHANNELS, 3, 1, 1),
        *activation(),
        *_head(_CHANNELS * math.prod(pooled), width, classes),
    )


def cnn_bn(shape: Shape, classes: int, width: int = 64) -> nn.Module:
    """`cnn` with BatchNorm after each convolution."""
    return cnn(shape, classes, width, batch_norm=True)


def _head(features: int, width: int, classes: int) -> list[nn.Module]:
    return [
        nn.Flatten(),
        nn.Linear(features, width),
        nn.ReLU(inplace=True),
        nn.Linear(width, classes),
    ]
