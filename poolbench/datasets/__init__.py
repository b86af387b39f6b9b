"""The built-in datasets."""

from poolbench.datasets.image_folder import ImageFolder
from poolbench.datasets.npz import Npz
from poolbench.datasets.public import Cifar10, Cifar100, Digits, FashionMnist, Mnist
from poolbench.plugin import Dataset, hookimpl


@hookimpl
def poolbench_datasets() -> list[type[Dataset]]:
    return [Digits, Mnist, FashionMnist, Cifar10, Cifar100, Npz, ImageFolder]
