"""Anyone's model, from a file or an import path."""

import copy
from pathlib import Path

from pydantic import Field, JsonValue
from torch import nn

from poolbench.plugin import PretrainedArchitecture, Source

_USUAL = {
    **dict.fromkeys(["num_classes", "n_classes", "nb_classes", "num_class", "n_class", "nclass"], "outputs"),
    **dict.fromkeys(["num_outputs", "n_outputs", "num_labels"], "outputs"),
    **dict.fromkeys(["in_channels", "in_chans", "input_channels"], "channels"),
}
_IF_REQUIRED = {
    **dict.fromkeys(["classes", "outputs", "out_features", "out_dim", "output_dim"], "outputs"),
    **dict.fromkeys(["channels", "num_channels", "n_channels", "in_ch"], "channels"),
}


class ModuleArchitecture(PretrainedArchitecture):
    """Your own `nn.Module`, unchanged, with a site at each of its pools."""

    name = "module"
    finds_pools = True

    source: Source
    """`file.py:Class` or `package.module:Class`; a function that returns the model will do too."""
    args: dict[str, JsonValue] = Field(default={})
    """For the constructor. `num_classes`, `in_channels` and the like are filled in from the data."""

    def user_code(self) -> list[Path | str]:
        return [self.source.code]

    def build(self, channels: int, outputs: int) -> nn.Module:
        data = {"channels": channels, "outputs": outputs}
        usual = {name: data[meaning] for name, meaning in self.source.usual_arguments(_USUAL, _IF_REQUIRED).items()}
        return self.source.construct(usual | copy.deepcopy(self.args), "give it under args")
