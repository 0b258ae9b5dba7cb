"""Official benchmark file formats and downloads, using small files on a loopback server."""

import gzip
import hashlib
import io
import json
import pickle
import shutil
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from image_factories import write_files
from PIL import Image
from scipy.io import savemat

from warplab.core.errors import WarplabError
from warplab.data.readers import download
from warplab.data.readers.benchmarks import BENCHMARKS


def test_idx_files_are_read_with_dataset_class_names_and_flip(create_noise, run_prepare):
    images, files = create_noise(2, 28, 28), {}
    for split in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, *images.shape)
        files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(header + images.tobytes())
        files[f"{split}-labels-idx1-ubyte"] = struct.pack(">2I2B", 0x801, 2, 9, 1)
    data = run_prepare(write_files("FashionMNIST/raw", files))
    assert np.array_equal(data.test.get_images()[..., 0], images)
    assert [data.classes[label] for label in data.test.labels] == ["Ankle boot", "Trouser"]
    assert (data.info.flip, run_prepare(write_files("MNIST/raw", files)).info.flip) == (
        True,
        False,
    )


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_binary_and_pickle_formats_are_read(create_noise, run_prepare, name, binary):
    images, is_cifar100 = create_noise(2, 32, 32, 3), name == "cifar100"
    rows, key = (
        images.transpose(0, 3, 1, 2).reshape(2, -1),
        b"fine_label" if is_cifar100 else b"label",
    )
    batches = (
        ["train", "test"] if is_cifar100 else [*(f"data_batch_{i}" for i in "12345"), "test_batch"]
    )
    if binary:
        labels = np.uint8([[0, 1], [0, 0]] if is_cifar100 else [[1], [0]])
        files = {f"{batch}.bin": np.hstack([labels, rows]).tobytes() for batch in batches}
        files["fine_label_names.txt" if is_cifar100 else "batches.meta.txt"] = b"yak\nant\n\n"
    else:
        files = dict.fromkeys(batches, pickle.dumps({b"data": rows, key + b"s": [1, 0]}, 3))
        meta = pickle.dumps({key + b"_names": [b"yak", b"ant"]})
        files["meta" if is_cifar100 else "batches.meta"] = meta
    data = run_prepare(shutil.make_archive("official", "gztar", write_files("files", files)))
    assert (data.info.benchmark, data.classes) == (name, ["yak", "ant"])
    assert np.array_equal(data.test.get_images(), images)
    assert data.test.labels.tolist() == [1, 0]


def test_pickle_with_disallowed_class_is_rejected(run_prepare):
    files = {"data_batch_1": b"", "batches.meta": pickle.dumps(Path("anything"))}
    with pytest.raises(WarplabError, match="a pickle references pathlib"):
        run_prepare(write_files("files", files))


def test_svhn_mat_files_are_read_with_label_10_as_zero(create_noise, run_prepare):
    images = create_noise(2, 32, 32, 3)
    for split in ("train", "test"):
        savemat(f"{split}_32x32.mat", {"X": np.moveaxis(images, 0, 3), "y": np.uint8([[10], [3]])})
    data = run_prepare(shutil.copytree(".", "files", ignore=lambda *_: ["files"]))
    assert np.array_equal(data.test.get_images(), images)
    assert (data.test.labels.tolist(), data.info.flip) == ([0, 3], False)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `files` by URL path, with Range support, and record each GET in `requests`."""
    state = SimpleNamespace(files={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = state.files[unquote(urlsplit(self.path).path)]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            path, range_header = unquote(urlsplit(self.path).path), self.headers["Range"]
            state.requests.append((path, range_header))
            body = state.files.get(path, b"")[int(range_header[6:-1]) if range_header else 0 :]
            self.send_response(404 if path not in state.files else 206 if range_header else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def resolve_loopback_only(host, *arguments, getaddrinfo=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A download tried to reach {host}.")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)  # effectively no timeout
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(download, "STL10_URL", f"{url}/stl10_binary.tar.gz")
        monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / "cache"))
        yield state
        http.shutdown()


def publish_dataset(server, name, images):
    """Add a dataset repository to `server`, and return the URL path of its training shard."""
    cells = []
    for image in images:
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    label = "fine_label" if name == "cifar100" else "label"
    metadata = json.dumps({"info": {"features": {label: {"names": ["yak", "ant"]}}}})
    columns = {"img": cells, "coarse_label": [0, 0], label: [1, 0]}
    pq.write_table(pa.table(columns, metadata={"huggingface": metadata}), buffer := io.BytesIO())
    _, repository, directory = BENCHMARKS[name]
    content, listing = buffer.getvalue(), []
    for split in ("extra", "test", "train"):
        path = f"{directory}/{split}-00000-of-00001.parquet"
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
        listing.append({"type": "file", "path": path, "oid": "0", "size": len(content), "lfs": lfs})
        server.files[url_path := f"/datasets/{repository}/resolve/main/{path}"] = content
    server.files[f"/api/datasets/{repository}/tree/main/{directory}"] = json.dumps(listing).encode()
    return url_path


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "mnist", "fashion-mnist"])
def test_hub_dataset_is_downloaded_once(server, create_noise, run_prepare, name):
    publish_dataset(server, name, images := create_noise(2, 32, 32, 3))
    data = run_prepare(name)
    assert np.array_equal(data.train.get_images(), images)
    assert (data.info.benchmark, data.test.labels.tolist()) == (name, [1, 0])
    assert len(server.requests) == 3
    assert run_prepare(name.upper()).info == data.info
    assert len(server.requests) == 3


def test_checksum_mismatch_is_rejected_and_only_corrupt_file_is_downloaded_again(
    server, create_noise, run_prepare
):
    url_path = publish_dataset(server, "cifar10", create_noise(2, 32, 32, 3))
    content = server.files[url_path]
    server.files[url_path] = content[::-1]
    with pytest.raises(WarplabError, match="wrong checksum"):
        run_prepare("cifar10")
    server.files[url_path], server.requests[:] = content, []
    assert len(run_prepare("cifar10").train) == 2
    assert [path for path, _ in server.requests if "/resolve/" in path] == [url_path]


def test_download_error_suggests_local_copy(server, run_prepare):
    with pytest.raises(WarplabError, match=r"could not be downloaded .* path of a local copy"):
        run_prepare("svhn")


def test_stl10_variants_share_one_resumed_download(server, create_noise, run_prepare, monkeypatch):
    images_by_split = {"train": create_noise(10, 96, 96, 3), "test": create_noise(16, 96, 96, 3)}
    files = {
        f"{split}_y.bin": b"\1\2" * (len(images) // 2) for split, images in images_by_split.items()
    }
    for split, images in (images_by_split | {"unlabeled": create_noise(5, 96, 96, 3)}).items():
        files[f"{split}_X.bin"] = images.transpose(0, 3, 2, 1).tobytes()
    write_files("files/stl10_binary", files | {"class_names.txt": b"yak\nant\n"})
    content = Path(shutil.make_archive("stl", "gztar", "files")).read_bytes()
    server.files["/stl10_binary.tar.gz"] = content
    monkeypatch.setattr(download, "STL10_MD5", hashlib.md5(content).hexdigest())
    write_files("cache/stl10", {".stl10_binary.tar.gz.partial": content[:1000]})
    official = run_prepare("stl10", size=96)
    assert np.array_equal(official.test.get_images(), images_by_split["test"])
    assert official.test.labels.tolist() == [0, 1] * 8
    small, large = (run_prepare(name, val_fraction=0) for name in ("stl10-10k", "stl10-100k"))
    assert [len(small.train), len(small.test), len(small.pretraining)] == [20, 6, 20]
    assert [len(large.train), len(large.test), len(large.pretraining)] == [20, 6, 5]
    assert server.requests == [("/stl10_binary.tar.gz", "bytes=1000-")]
