"""The built-in architectures."""

from poolbench.architectures.alexnet import AlexNet
from poolbench.architectures.blocks import DeepCnn, EnhancedCnn, SimpleCnn, SkinCnn
from poolbench.architectures.lenet import LeNet5
from poolbench.architectures.resnet import ResNet18, ResNet50
from poolbench.architectures.speedrun import SpeedrunCnn
from poolbench.architectures.timm_models import TimmModel
from poolbench.architectures.torchvision_models import TorchvisionModel
from poolbench.architectures.user_module import ModuleArchitecture
from poolbench.plugin import Architecture, hookimpl


@hookimpl
def poolbench_architectures() -> list[type[Architecture]]:
    return [
        *(LeNet5, SimpleCnn, DeepCnn, EnhancedCnn, SkinCnn, AlexNet, ResNet18, ResNet50, SpeedrunCnn),
        *(TorchvisionModel, TimmModel, ModuleArchitecture),
    ]
