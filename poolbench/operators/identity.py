"""The absence of pooling."""

from torch import nn

from poolbench.plugin import Geometry, Operator


class Identity(Operator):
    """No pooling; at a head this is "flatten"."""

    name = "identity"
    own_shape = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return nn.Identity()
