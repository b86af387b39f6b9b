"""Any of timm's classifiers, unchanged. timm is optional and slow to import, so that waits until it is used."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, JsonValue, field_validator
from torch import Tensor, nn

from poolbench.plugin import InputError, Inputs, PretrainedArchitecture, download_failure, suggestion

if TYPE_CHECKING:
    from timm.models import PretrainedCfg


class TimmModel(PretrainedArchitecture):
    """One of timm's classifiers, with a site at each of its pools. Needs the extra `timm`."""

    name = "timm"
    finds_pools = True

    model: str
    """Such as `convnext_tiny`, or with the tag of its weights, `resnet18.a1_in1k`."""
    args: dict[str, JsonValue] = Field(default={})
    """For `timm.create_model`."""

    @field_validator("model")
    @classmethod
    def _known(cls, model: str) -> str:
        if not find_spec("timm"):
            raise ValueError("timm is not installed: install poolbench's extra `timm`, or pip install timm")
        import timm

        model = model.removeprefix("hf-hub:").removeprefix("timm/")
        family, _, tag = model.partition(".")
        if not timm.is_model(family):
            close = suggestion(family, timm.list_models())
            raise ValueError(close if close.endswith("?") else "timm has no such model: see timm.list_models()")
        if tag and model not in (tagged := timm.list_models(f"{family}.*", include_tags=True)):
            raise ValueError(suggestion(model, tagged or [family]))
        return model

    @property
    def _config(self) -> "PretrainedCfg":
        from timm.models import PretrainedCfg, get_pretrained_cfg

        return get_pretrained_cfg(self.model) or PretrainedCfg()

    def inputs(self) -> Inputs:
        config = self._config
        if self.pretrained:
            return Inputs(config.input_size[-1], tuple(config.mean), tuple(config.std))
        return Inputs(config.input_size[-1] if config.fixed_input_size else None)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        config = self._config
        if not config.hf_hub_id:
            raise InputError(f"timm has no weights for {self.model} on the Hugging Face Hub: set pretrained to a file")
        file = config.hf_hub_filename or "model.safetensors"
        with suppress(OSError):  # a study is repeatable, and works offline, once the file is here
            return Path(hf_hub_download(config.hf_hub_id, file, local_files_only=True))
        try:
            return Path(hf_hub_download(config.hf_hub_id, file))
        except Exception as error:  # the hub's client passes on whatever its HTTP library raises
            raise download_failure(f"{file} from https://huggingface.co/{config.hf_hub_id}", error) from error

    def weights(self) -> dict[str, Tensor]:
        """Through timm, which renames layers and resamples position embeddings to `input_size`."""
        stored, config = super().weights(), self._config
        # With the file's own number of classes timm loads strictly, and so refuses another model's weights.
        classifier = config.classifier if isinstance(config.classifier, str) else (config.classifier or [""])[0]
        classes = config.num_classes if self.pretrained is True else len(stored.get(f"{classifier}.weight", ()))
        overlay = {"state_dict": stored, "num_classes": classes} | (
            {} if self.pretrained is True else {"label_offset": 0}
        )
        try:
            return self._create(pretrained=True, pretrained_cfg_overlay=overlay, num_classes=classes).state_dict()
        except (RuntimeError, KeyError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{self.weights_file().name} does not fit {self.model}: {cause:.300}") from error

    def build(self, channels: int, outputs: int) -> nn.Module:
        return self._create(num_classes=outputs, **({} if self.pretrained else {"in_chans": channels}))

    def _create(self, **options: Any) -> nn.Module:
        import timm

        if self._config.fixed_input_size:
            options["img_size"] = self.input_size
        options.update(self.args)
        return timm.create_model(self.model, **options)
