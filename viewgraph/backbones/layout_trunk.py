"""The trunk of the student, as a torch module."""

import torch
from torch import nn


class LayoutTrunk(nn.Module):
    """A MobileNetV4 that returns the spatial layout of its two middle stages, and then its pooled last stage."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.early_stages = nn.Sequential(model.conv_stem, model.bn1, *model.blocks[:3])
        self.late_stage = model.blocks[3]
        self.last_stage = model.blocks[4]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        early_maps = self.early_stages(images)
        late_maps = self.late_stage(early_maps)
        layout = torch.cat([nn.functional.avg_pool2d(early_maps, 2), late_maps], 1)
        return torch.cat([layout.flatten(1), self.last_stage(late_maps).mean((2, 3))], 1)
