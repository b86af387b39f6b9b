"""The well-known datasets, from scikit-learn and torchvision."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from poolbench.plugin import Data, Dataset, InputError, Part, data_home

_PATIENCE = 60
"""Seconds that a download may stall."""


class Digits(Dataset):
    """1,797 handwritten digits of 8×8 pixels that ship with scikit-learn."""

    name = "digits"
    citation = "Alpaydin and Kaynak 1998"
    public = True

    size: int = Field(default=32, ge=8, le=256)
    """The images are enlarged to this height and width."""

    def sources(self) -> Sequence[Path]:
        return []

    def load(self) -> Data:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
        images = (Image.fromarray(image).resize((self.size, self.size), Image.Resampling.BILINEAR) for image in pixels)
        return Data([str(digit) for digit in range(10)], Part(map(np.asarray, images), digits.target))


class _Torchvision(Dataset):
    public = downloads = True
    loader: ClassVar[str]
    folder: ClassVar[str]

    def sources(self) -> Sequence[Path]:
        return [data_home() / self.folder]

    def load(self) -> Data:
        from torchvision import datasets

        loader, root = getattr(datasets, self.loader), data_home()
        patience = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_PATIENCE)
        try:
            train, test = (loader(root, train=part, download=True) for part in (True, False))
        except Exception as error:
            cause = " ".join(str(error).split())
            raise InputError(f"could not get the data ({cause}). By hand: {self._by_hand(loader, root)}") from error
        finally:
            socket.setdefaulttimeout(patience)
        classes = [name.partition(" - ")[0] for name in train.classes]
        train, test = (Part(np.asarray(part.data), np.asarray(part.targets)) for part in (train, test))
        return Data(classes, train, test)

    def _by_hand(self, loader: Any, root: Path) -> str:
        if hasattr(loader, "mirrors"):
            files = ", ".join(name for name, _ in loader.resources)
            return f"put {files} from {loader.mirrors[0]} in {root / self.folder / 'raw'}, or set POOLBENCH_DATA"
        return f"put {loader.url} in {root}, or set POOLBENCH_DATA"


class Mnist(_Torchvision):
    """70,000 handwritten digits, 28×28."""

    name = "mnist"
    citation = "LeCun, Cortes and Burges"
    loader = folder = "MNIST"


class FashionMnist(_Torchvision):
    """70,000 pictures of clothing in 10 classes, 28×28."""

    name = "fashion-mnist"
    citation = "Xiao, Rasul and Vollgraf 2017"
    loader = folder = "FashionMNIST"


class Cifar10(_Torchvision):
    """60,000 colour pictures in 10 classes, 32×32."""

    name = "cifar10"
    citation = "Krizhevsky 2009"
    loader, folder = "CIFAR10", "cifar-10-batches-py"


class Cifar100(_Torchvision):
    """60,000 colour pictures in 100 classes, 32×32."""

    name = "cifar100"
    citation = "Krizhevsky 2009"
    loader, folder = "CIFAR100", "cifar-100-python"
