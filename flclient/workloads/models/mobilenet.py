"""MobileNetV3-Large, from Table 1 of Howard et al., "Searching for MobileNetV3" (2019)."""

from torch import Tensor, nn

from flclient.workloads.models.small import Shape

# Kernel, expanded channels, output channels, squeeze-and-excite, activation, stride.
_BOTTLENECKS = (
    (3, 16, 16, False, nn.ReLU, 1),
    (3, 64, 24, False, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 1),
    (5, 72, 40, True, nn.ReLU, 2),
    (5, 120, 40, True, nn.ReLU, 1),
    (5, 120, 40, True, nn.ReLU, 1),
    (3, 240, 80, False, nn.Hardswish, 2),
    (3, 200, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 480, 112, True, nn.Hardswish, 1),
    (3, 672, 112, True, nn.Hardswish, 1),
    (5, 672, 160, True, nn.Hardswish, 2),
    (5, 960, 160, True, nn.Hardswish, 1),
    (5, 960, 160, True, nn.Hardswish, 1),
)


def _convolution(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class _SqueezeExcite(nn.Module):
    """Weighs each channel by a gate computed from the means of all."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8  # A quarter, rounded up to a multiple of 8.
        self.gate = nn.Sequential(
            nn.Linear(channels, squeezed),
            nn.ReLU(),
            nn.Linear(squeezed, channels),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobilenet_v3_large(shape: Shape, classes: int, width: int = 1280) -> nn.Module:
    """The first convolution has stride 1, not 2, as suits small images."""
    layers = [*_convolution(shape[0], 16, 3), nn.Hardswish()]
    inputs = 16
    for kernel, expanded, outputs, excite, activation, stride in _BOTTLENECKS:
        block = [] if expanded == inputs else [*_convolution(inputs, expanded), activation()]
        block += [*_convolution(expanded, expanded, kernel, stride, expanded), activation()]
        if excite:
            block.append(_SqueezeExcite(expanded))
        block += _convolution(expanded, outputs)
        keeps_shape = stride == 1 and inputs == outputs
        layers.append(_Residual(*block) if keeps_shape else nn.Sequential(*block))
        inputs = outputs
    return nn.Sequential(
        *layers,
        *_convolution(inputs, 960),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(960, width),
        nn.Hardswish(),
        nn.Dropout(0.2),
        nn.Linear(width, classes),
    )
