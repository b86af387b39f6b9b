"""Small pictures of what an operator does to an image and to a trained feature map."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from poolbench.network.assembly import Network
from poolbench.results.outcome import Preview
from poolbench.training.batches import Batches

_LARGEST = 64


@torch.no_grad()
def preview(network: Network, batches: Batches, public: bool) -> Preview | None:
    """Reports get passed around, so a drawn pattern stands in for images that are not public."""
    image = batches.pixels(torch.from_numpy(batches.parts.test[:1]))
    if not public:
        image = _pattern(*image.shape[2:]).to(image).expand_as(image)
    swap, seen = network.swaps[0], list[Tensor]()
    site = network.sites()[swap.site]
    hook = site.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0][0].clone(), output[0].clone()]))
    try:
        network.model(batches.normalize(image).clone(memory_format=torch.contiguous_format))
        grey = image.mean(1, keepdim=True)
        operator = network.operators[swap.site].model_copy(deep=True)
        pooled = operator.build(1, swap.geometry.on(*grey.shape[2:])).to(grey).eval()(grey.clone())
    except Exception:  # a picture is not worth a trained result
        return None
    finally:
        hook.remove()
    before, after = seen[:2]
    channel = int(before.flatten(1).std(1, correction=0).argmax())
    return Preview(
        image=_png(grey[0, 0], grey),
        pooled_image=_png(pooled[0, 0], grey),
        features=_png(before[channel], before[channel]),
        pooled_features=_png(after[channel % len(after)], before[channel]),
    )


def _pattern(height: int, width: int) -> Tensor:
    """A ring, a thin diagonal, a dark block and scattered specks, on a gradient."""
    y, x = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
    specks = torch.rand(height, width, generator=torch.Generator().manual_seed(0)) < 0.03
    picture = (0.3 + 0.15 * x).masked_fill((x > 0.3) & (y > 0.4), 0).masked_fill(specks, 0.65)
    return picture.masked_fill((x.hypot(y) - 0.55).abs() < 0.09, 1).masked_fill((x + y).abs() < 0.04, 0.6)


def _png(picture: Tensor, scale: Tensor) -> str:
    """Black and white are the least and the greatest value of `scale`."""
    shades = ((picture - scale.min()) / (scale.max() - scale.min())).nan_to_num().clamp(0, 1)
    image = Image.fromarray((shades * 255).round().byte().cpu().contiguous().numpy())
    image.thumbnail((_LARGEST, _LARGEST), Image.Resampling.NEAREST)
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
