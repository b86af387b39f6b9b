"""torchvision's and timm's classifiers, unchanged. The oracle is each library's own model with the same weights."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from poolbench.architectures.timm_models import TimmModel
from poolbench.architectures.torchvision_models import TorchvisionModel
from poolbench.errors import InputError
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.network.sites import OWN_OPERATORS
from poolbench.operators.heads import AvgMax, ClassToken
from poolbench.operators.identity import Identity
from poolbench.operators.per_site import PerSite
from poolbench.operators.standard import Avg, AvgTopK, Max
from poolbench.recipe.sections import Pool

CLASSES = 5
VIT = {"embed_dim": 48, "depth": 1, "num_heads": 2}
DENSENET = ["features.pool0", *(f"features.transition{n}.pool" for n in "123"), "head"]
INCEPTION = ["maxpool1", "maxpool2", "Mixed_6a.max_pool2d", "Mixed_7a.max_pool2d", "head"]
FAMILIES = [
    # library, model, side, arguments, the sites that `all` stands for, the number of other pools
    ("torchvision", "densenet121", 64, {}, DENSENET, 0),
    ("torchvision", "mobilenet_v3_small", 64, {}, ["head"], 9),
    ("torchvision", "mobilenet_v2", 64, {"width_mult": 0.25}, ["head"], 0),
    ("torchvision", "efficientnet_b0", 64, {}, ["head"], 16),
    ("torchvision", "mnasnet0_5", 64, {}, ["head"], 0),
    ("torchvision", "shufflenet_v2_x0_5", 64, {}, ["maxpool", "head"], 0),
    ("torchvision", "squeezenet1_1", 64, {}, ["features.2", "features.5", "features.8", "head"], 0),
    ("torchvision", "regnet_y_400mf", 64, {}, ["head"], 16),
    ("torchvision", "resnet18", 64, {}, ["maxpool", "head"], 0),
    ("torchvision", "googlenet", 64, {"init_weights": False}, [*(f"maxpool{n}" for n in "1234"), "head"], 9),
    ("torchvision", "inception_v3", 107, {"init_weights": False}, INCEPTION, 9),
    ("timm", "vgg11", 64, {"mlp_ratio": 0.01}, [f"features.{n}" for n in (2, 5, 10, 15, 20)], 2),
    ("timm", "convnext_atto", 64, {"depths": [1, 1, 1, 1]}, ["head"], 0),
    ("timm", "convnextv2_atto", 64, {"depths": [1, 1, 1, 1]}, ["head"], 0),
    ("timm", "vit_tiny_patch16_224", 64, VIT, ["head"], 0),
    ("timm", "vit_small_patch14_reg4_dinov2", 56, VIT, ["head"], 0),
    ("timm", "deit_tiny_distilled_patch16_224", 64, VIT, ["head-1", "head-2"], 0),
    ("timm", "beit_base_patch16_224", 64, VIT, ["head"], 0),
    ("timm", "swin_tiny_patch4_window7_224", 64, {"embed_dim": 24, "depths": [2, 1, 1, 1]}, ["head"], 0),
    ("timm", "poolformer_s12", 64, {}, ["head"], 12),
    ("timm", "mixer_s32_224", 64, {}, ["head"], 0),
    ("timm", "resnet10t", 64, {}, ["maxpool", *(f"layer{n}.0.downsample.0" for n in "234"), "head"], 0),
    ("timm", "mobilevit_xxs", 64, {}, ["head"], 0),
    ("timm", "ghostnet_050", 64, {}, ["head"], 7),
]  # fmt: skip


def network(library, model, side, args, operator, channels=3, **pool):
    kind = TimmModel if library == "timm" else TorchvisionModel
    architecture = kind(model=model, args=args, input_size=side)
    return assemble(NetworkSpec(architecture, Pool(**pool), operator, (channels, side, side), CLASSES), seed=0)


def stock(library, model, side, args):
    if library == "torchvision":
        auxiliary = {"aux_logits": False} if model in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(model, num_classes=CLASSES, **auxiliary, **args)
    size = {"img_size": side} if timm.get_pretrained_cfg(model).fixed_input_size else {}
    return timm.create_model(model, num_classes=CLASSES, **size, **args)


@torch.no_grad()
def enliven(model, images):
    """Fresh networks often give logits that hardly depend on the image, which would agree whatever the pooling."""
    for weight in model.parameters():
        weight.add_(0.02 * torch.randn_like(weight))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(images)
    return model.eval()


@pytest.mark.parametrize(
    ("library", "model", "side", "args", "sites", "others"), FAMILIES, ids=[f[1] for f in FAMILIES]
)
@torch.no_grad()
def test_with_its_own_pooling_in_every_site_a_model_gives_the_librarys_logits(
    library, model, side, args, sites, others
):
    changed = network(library, model, side, args, AvgTopK())
    pools = changed.prototype.pools
    assert [swap.site for swap in changed.swaps] == sites
    assert (len(pools) - len(sites), [pool.name for pool in pools if pool.obstacle]) == (others, [])

    operators = {pool.name: OWN_OPERATORS[pool.kind] for pool in pools if pool.kind in OWN_OPERATORS}
    own = network(library, model, side, args, PerSite(sites=operators))
    assert {swap.site for swap in own.swaps} == set(operators) >= set(sites)
    images = torch.rand(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    oracle = enliven(stock(library, model, side, args), images)
    for each in (own, changed):
        each.layers.load_state_dict(oracle.state_dict())
    expected = oracle(images)
    spread = (expected - expected.mean(0)).abs().max()
    assert (own.model(images) - expected).abs().max() < 1e-3 * spread
    assert (changed.model(images) - expected).abs().max() > 1e-2 * spread


@pytest.mark.parametrize(
    ("model", "side", "prefix"), [("vit_tiny_patch16_224", 64, 1), ("vit_small_patch14_reg4_dinov2", 56, 5)]
)
@torch.no_grad()
def test_window_operators_pool_the_patch_tokens_alone(model, side, prefix):
    images = torch.rand(2, 3, side, side)
    for operator, pool in [
        (Max(), lambda tokens: tokens[:, prefix:].amax(1)),
        (AvgTopK(k=3), lambda tokens: tokens[:, prefix:].topk(3, 1).values.mean(1)),
        (AvgMax(), lambda tokens: torch.cat([tokens[:, prefix:].mean(1), tokens[:, prefix:].amax(1)], 1)),
        (ClassToken(), lambda tokens: tokens[:, 0]),
    ]:
        built = network("timm", model, side, VIT, operator)
        expected = built.layers.head(pool(built.layers.forward_features(images)))
        torch.testing.assert_close(built.model(images), expected)


def test_the_class_token_is_refused_where_there_is_none():
    with pytest.raises(InputError, match="no class token at head"):
        network("timm", "mixer_s32_224", 64, {}, ClassToken())


@pytest.mark.parametrize(
    ("model", "args", "operator", "layer", "width"),
    [
        ("convnext_atto", {"depths": [1, 1, 1, 1]}, AvgMax(), "head.fc", 640),
        ("resnet10t", {}, Identity(), "fc", 512 * 4),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": [1, 1, 1, 1]}, AvgMax(), "head.fc", 384),
    ],
)
def test_later_layers_are_sized_for_what_the_operator_returns(model, args, operator, layer, width):
    built = network("timm", model, 64, args, operator, sites="head")
    assert built.layers.get_submodule(layer).weight.shape == (CLASSES, width)


def test_a_shape_that_the_model_cannot_take_is_refused_with_the_reason():
    with pytest.raises(InputError, match=r"layer2.0.downsample.0 returns 64×16×16 where .* own pooling returns 64×8×8"):
        network("timm", "resnet10t", 64, {}, Identity(), sites="layer2.0.downsample.0")


def test_a_model_for_colour_takes_grey_images():
    built = network("torchvision", "squeezenet1_1", 64, {}, Avg(), channels=1)
    assert built.model(torch.rand(2, 1, 64, 64)).shape == (2, CLASSES)
