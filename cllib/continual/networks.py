"""The baselines' networks. Both take flat rows and return class scores."""

import torch
from torch import Tensor, nn

from cllib.continual.dense import Dense
from cllib.errors import UsageError


def mlp(pixels: int, width: int, classes: int) -> nn.Sequential:
    """Two hidden layers of ReLU units."""
    return nn.Sequential(
        Dense(pixels, width),
        nn.ReLU(),
        Dense(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


class SqueezeAndExcite(nn.Module):
    """Scale each channel by a gate computed from all channels' means."""

    def __init__(self, channels: int, squeezed: int = 4) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Linear(channels, squeezed), nn.Linear(squeezed, channels)

    def forward(self, x: Tensor) -> Tensor:
        means = nn.functional.avg_pool2d(x, x.shape[2:]).flatten(1)  # faster than `mean` on a CPU
        gate = torch.sigmoid(self.excite(torch.relu(self.squeeze(means))))
        return x * gate[:, :, None, None]


class ConvNet(nn.Module):
    """The architecture that Kappel et al. take from Jonas Matuzas, who uses 128 filters."""

    def __init__(self, shape: tuple[int, ...], filters: int, classes: int) -> None:
        super().__init__()
        if len(shape) not in (2, 3) or min(shape[-2:]) < 4:
            raise UsageError(f"the conv network needs images of 4x4 or more, not the shape {shape}")
        self.shape = shape if len(shape) == 3 else (1, *shape)
        layers: list[nn.Module] = []
        for block in range(3):
            for _ in range(3):
                convolution = nn.Conv2d(filters if layers else self.shape[0], filters, 3, padding=1)
                # Keras's initialisation, as in the original.
                nn.init.xavier_uniform_(convolution.weight)
                nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
                layers += convolution, nn.ReLU(inplace=True)
            layers += nn.BatchNorm2d(filters), SqueezeAndExcite(filters)
            if block:
                layers.append(nn.AvgPool2d(2))
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(2 * filters, classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.blocks(x.reshape(-1, *self.shape) - 0.5)
        return self.head(torch.cat([maps.amax((2, 3)), maps.mean((2, 3))], dim=1))
