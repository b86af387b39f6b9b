import gzip
import hashlib
import pickle
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision import datasets

from poolbench import InputError
from poolbench.datasets.cache import prepare
from poolbench.datasets.npz import Npz
from poolbench.datasets.public import Cifar10, Cifar100, FashionMnist, Mnist


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    monkeypatch.setenv("POOLBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as http:
        threading.Thread(target=http.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{http.server_port}/"
        for loader in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(loader, "mirrors", [address])
        for loader in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(loader, "url", address + loader.filename)
        yield tmp_path / "served"
        http.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.mark.parametrize("dataset", [Mnist(), FashionMnist()], ids=lambda each: each.name)
def test_idx_files_are_downloaded_and_read(server, monkeypatch, dataset):
    images, loader = (
        np.random.default_rng(0).integers(0, 256, (10, 28, 28), dtype=np.uint8),
        getattr(datasets, dataset.loader),
    )
    files = {
        "images": struct.pack(">4i", 2051, 10, 28, 28) + images.tobytes(),
        "labels": struct.pack(">2i", 2049, 10) + bytes(range(10)),
    }
    for name, _ in loader.resources:
        (server / name).write_bytes(gzip.compress(files[name.split("-")[1]]))
    monkeypatch.setattr(
        loader, "resources", [(name, md5((server / name).read_bytes())) for name, _ in loader.resources]
    )
    data = prepare(dataset, "source")
    np.testing.assert_array_equal(data.images()[:10, ..., 0], images)
    assert (data.counts, len(data.classes)) == ((10, 0, 10), 10)


@pytest.mark.parametrize("dataset", [Cifar10(), Cifar100()], ids=lambda each: each.name)
def test_cifar_batches_put_in_place_by_hand_are_read(server, monkeypatch, tmp_path, dataset):
    planes, loader = (
        np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), dtype=np.uint8),
        getattr(datasets, dataset.loader),
    )
    content = pickle.dumps({"data": planes.reshape(2, -1), "labels": [0, 1], loader.meta["key"]: ["cat", "dog"]})
    (tmp_path / "data" / loader.base_folder).mkdir(parents=True)
    (tmp_path / "data" / loader.base_folder / "batch").write_bytes(content)
    for name in ("train_list", "test_list"):
        monkeypatch.setattr(loader, name, [["batch", md5(content)]])
    monkeypatch.setattr(loader, "meta", {**loader.meta, "filename": "batch", "md5": md5(content)})
    data = prepare(dataset, "source")
    np.testing.assert_array_equal(data.images()[:2], planes.transpose(0, 2, 3, 1))
    assert (data.classes, dataset.folder) == (("cat", "dog"), loader.base_folder)


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        (Mnist(), r"train-images-idx3-ubyte.gz.* in \S+data/MNIST/raw"),
        (Cifar10(), r"cifar-10-python.tar.gz in \S+data"),
    ],
)
def test_a_failed_download_says_where_to_put_the_files(server, dataset, advice):
    with pytest.raises(InputError, match=f"By hand: put .*{advice}"):
        prepare(dataset, "source")


def test_real_mnist_and_cifar_have_their_known_means(real_data):
    mnist, cifar = prepare(Mnist(), "source"), prepare(Npz(path=real_data / "cifar10.npz"), "source")
    assert (mnist.counts, cifar.counts) == ((60_000, 0, 10_000), (50_000, 0, 10_000))
    assert mnist.images()[:60_000].mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    assert cifar.images()[:50_000].mean((0, 1, 2)) / 255 == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)
