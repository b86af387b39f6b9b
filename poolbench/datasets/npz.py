"""Arrays in a NumPy archive, as Keras and MedMNIST lay them out."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from poolbench.datasets.arrays import ArrayDataset
from poolbench.datasets.pixels import Array
from poolbench.plugin import Data, InputError


class Npz(ArrayDataset):
    """`x_train`, `y_train`, `x_test`, … or `train_images`, `train_labels`, … in one .npz file."""

    name = "npz"

    path: Path
    """The .npz file."""

    def sources(self) -> Sequence[Path]:
        return [self.path]

    def load(self) -> Data:
        return self.from_arrays(self._arrays(), f"{self.path.name}: ")

    def _arrays(self) -> dict[str, Array]:
        if not self.path.is_file():
            raise InputError(f"no file at {self.path}")
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {key.lower(): np.asarray(archive[key]) for key in archive}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path} is not an .npz of plain arrays ({error}): write it with np.savez") from error
