"""Any of torchvision's classifiers, unchanged. torchvision takes seconds to import, so that waits until it is used."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from pydantic import Field, JsonValue, field_validator
from torch import Tensor, nn

from poolbench.plugin import Inputs, PretrainedArchitecture, download_failure, suggestion

_GOOGLE_MODELS = ("googlenet", "inception_v3")
_FIXED_SIZES = {"vit": 224, "maxvit": 224, "inception": 299}
"""Families that do not take whatever size the images have."""


def published_inputs(model: str) -> Inputs:
    from torchvision.models import get_model_weights

    transforms = get_model_weights(model).DEFAULT.transforms()
    return Inputs(transforms.crop_size[0], tuple(transforms.mean), tuple(transforms.std))


def published_weights(model: str) -> Path:
    """In torch's own cache, so that weights which torchvision has fetched are not fetched again."""
    from torchvision.models import get_model_weights

    url = get_model_weights(model).DEFAULT.url
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.is_file():
        checksum = torch.hub.HASH_REGEX.search(path.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None)
        except (OSError, RuntimeError) as error:  # torch reports a wrong checksum as a RuntimeError
            raise download_failure(url, error) from error
    return path


class TorchvisionModel(PretrainedArchitecture):
    """One of torchvision's classifiers, with a site at each of its pools."""

    name = "torchvision"
    finds_pools = True

    model: str
    """Such as `vgg11`, `densenet121` or `vit_b_16`."""
    args: dict[str, JsonValue] = Field(default={})
    """For the model's constructor."""

    @field_validator("model")
    @classmethod
    def _known(cls, model: str) -> str:
        from torchvision import models

        if model.lower() not in (known := models.list_models(models)):
            raise ValueError(suggestion(model, known))
        return model.lower()

    def inputs(self) -> Inputs:
        if self.pretrained:
            return published_inputs(self.model)
        return Inputs(_FIXED_SIZES.get(self.model.partition("_")[0]))

    def download(self) -> Path:
        return published_weights(self.model)

    def weights(self) -> dict[str, Tensor]:
        weights = super().weights()
        if self.model.startswith("densenet"):  # its published files date from when a layer's name could hold a dot
            return {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", name): each for name, each in weights.items()}
        return weights

    def build(self, channels: int, outputs: int) -> nn.Module:
        from torchvision.models import get_model

        options: dict[str, Any] = {"num_classes": outputs}
        if self.model in _GOOGLE_MODELS:
            options |= {
                "aux_logits": False,
                "init_weights": not self.pretrained,
                "transform_input": bool(self.pretrained),
            }
        elif self.model.startswith("vit"):
            options["image_size"] = self.input_size
        elif self.model.startswith("maxvit"):
            options["input_size"] = (self.input_size, self.input_size)
        model: nn.Module = get_model(self.model, **options | self.args)
        return model
