import http.server
import os
import subprocess
import sys
import threading
import zipfile

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flclient.workloads import data
from flclient.workloads.config import DataConfig
from flclient.workloads.splits import split
from hybridflow_utils.errors import InputError
from tests.support.image_sets import NAMES, clean, grey, png, write


def load(folder, **settings):
    return data.load(DataConfig(path=folder, **settings))


def same(one, other):
    pairs = (one.train, other.train), (one.test, other.test)
    return all(
        np.array_equal(a.pixels, b.pixels) and np.array_equal(a.labels, b.labels) for a, b in pairs
    )


def texts(labels):
    return [NAMES[label] for label in labels]


def test_every_image_keeps_its_pixels_and_its_label(tmp_path):
    loaded = load(write(tmp_path))
    for images, count in (loaded.train, 80), (loaded.test, 20):
        assert images.pixels.shape == (count, 16, 16, 1)
        got = zip(map(bytes, images.pixels), images.labels, strict=True)
        assert sorted(got) == sorted((p.tobytes(), y) for p, y in zip(*grey(count), strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        lambda x, y: {"Größe": y, "my photo": clean(x, y)["img"]},
        lambda x, y: {"image": [png(image) for image in x], "label": y, "id": range(len(y))},
        lambda x, y: clean(x, texts(y)),
        lambda x, y: clean(x, pa.array(texts(y)).dictionary_encode()),
        lambda x, y: clean(x, 10 * y - 10),
        lambda x, y: clean(x, y.astype(float)),
        lambda x, y: clean(x.astype(np.uint16) * 257, y),
    ],
    ids=["other names", "bare bytes", "text", "categories", "gaps", "floats", "16 bits"],
)
def test_a_file_as_users_bring_it_reads_as_the_clean_one(tmp_path, columns):
    assert same(load(write(tmp_path / "mes données", columns)), load(write(tmp_path / "clean")))


def test_the_index_that_pandas_saves_is_not_taken_for_labels(tmp_path):
    def columns(x, y):
        return {"img": clean(x, y)["img"], "y": y, "__index_level_0__": range(len(y))}

    assert load(write(tmp_path, columns)).label_column == "y"


def test_a_split_may_come_in_parts(tmp_path):
    parts = write(tmp_path / "parts")
    table = pq.read_table(parts / "train.parquet")
    (parts / "train.parquet").unlink()
    pq.write_table(table[:30], parts / "train-00000-of-00002.parquet")
    pq.write_table(table[30:], parts / "train-00001-of-00002.parquet")
    assert same(load(parts), load(write(tmp_path / "clean")))


def test_grey_images_among_colour_ones_get_three_channels(tmp_path):
    mixed = write(tmp_path / "mixed", lambda x, y: clean([np.dstack([x[0]] * 3), *x[1:]], y))
    expected = load(write(tmp_path / "clean")).train.pixels.repeat(3, axis=3)
    assert np.array_equal(load(mixed).train.pixels, expected)


def test_images_of_unequal_size_need_a_size(tmp_path):
    write(tmp_path, lambda x, y: clean([x[0][:9], *x[1:]], y))
    with pytest.raises(InputError, match=r"data\.image_size"):
        load(tmp_path)
    assert load(tmp_path, image_size=8).train.pixels.shape == (80, 8, 8, 1)


def test_a_subset_of_a_sorted_file_has_every_class(tmp_path):
    loaded = load(write(tmp_path), train_samples=20, test_samples=5)
    assert (len(loaded.train.labels), len(loaded.test.labels)) == (20, 5)
    assert set(loaded.train.labels) == {0, 1, 2, 3}


def test_two_columns_of_labels_need_a_choice(tmp_path):
    write(tmp_path, lambda x, y: {"img": clean(x, y)["img"], "fine": y, "coarse": y // 2})
    with pytest.raises(InputError, match=r"data\.label_column.*fine, coarse"):
        load(tmp_path)
    with pytest.raises(InputError, match="did you mean 'coarse'"):
        load(tmp_path, label_column="corse")
    assert load(tmp_path, label_column="coarse").classes == 2


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (lambda x, y: {"label": y}, None, "no column of the training set holds images"),
        (lambda x, y: {"img": [b"text"] * len(y), "label": y}, None, "no image that can be"),
        (lambda x, y: clean(x, [None, *y[1:]]), None, "nothing in column 'label'"),
        (lambda x, y: clean(x, y + 0.5), None, "not whole numbers"),
        (clean, lambda x, y: clean(x, texts(y)), "are not in the training set"),
        (clean, lambda x, y: {"img": clean(x, y)["img"]}, "test set has no column 'label'"),
        (clean, lambda x, y: clean(x[:0], y[:0]), "test set is empty"),
    ],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, train, test, cause):
    with pytest.raises(InputError, match=cause):
        load(write(tmp_path, train, test))


def test_missing_damaged_and_oversized_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"data\.path.*train\.parquet"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"data\.train_samples: 81"):
        load(write(tmp_path), train_samples=81)
    monkeypatch.setattr(data, "MAX_DECODED_BYTES", 10_000)
    with pytest.raises(InputError, match=r"lower data\.image_size"):
        load(tmp_path)
    (tmp_path / "test.parquet").write_text("label,img")
    with pytest.raises(InputError, match=r"cannot read .*test\.parquet"):
        load(tmp_path)


def test_a_hub_set_reads_as_its_files_do(tmp_path, monkeypatch):
    def hub_split(count):
        return datasets.Dataset.from_dict(clean(*grey(count))).cast_column("img", datasets.Image())

    hub = {"uoft-cs/cifar10": {"train": hub_split(80), "validation": hub_split(20)}}
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, timeout: None)
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    assert same(data.load(DataConfig(name="CIFAR10")), load(write(tmp_path)))


def as_files(folder, name=lambda path: path.name):
    """Columns whose rows hold only the paths of image files in `folder`."""

    def columns(x, y):
        paths = [folder / f"{len(x)} é {number}.png" for number in range(len(x))]
        for path, image in zip(paths, x, strict=True):
            path.write_bytes(png(image))
        return {"img": [{"bytes": None, "path": name(path)} for path in paths], "label": y}

    return columns


@pytest.mark.parametrize("name", [str, lambda path: path.name], ids=["absolute", "relative"])
def test_rows_may_hold_paths(tmp_path, name):
    assert same(load(write(tmp_path, as_files(tmp_path, name))), load(write(tmp_path / "clean")))
    (tmp_path / "80 é 7.png").unlink()
    with pytest.raises(InputError, match=r"80 é 7\.png: No such file"):
        load(tmp_path)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_hub_sets_rows_may_hold_paths(tmp_path, monkeypatch, zipped):
    def in_archive(path):
        with zipfile.ZipFile(tmp_path / "all.zip", "a") as archive:
            archive.write(path, path.name)
        return f"zip://{path.name}::{tmp_path / 'all.zip'}"

    def hub_split(count):
        columns = as_files(tmp_path, in_archive if zipped else str)(*grey(count))
        return datasets.Dataset.from_dict(columns).cast_column("img", datasets.Image())

    name = f"lab/zipped-{zipped}"
    hub = {name: {"train": hub_split(80), "test": hub_split(20)}}
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, timeout: None)
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    assert same(data.load(DataConfig(name=name)), load(write(tmp_path / "clean")))


@pytest.mark.parametrize("held_out", ["test", "val", None])
def test_an_image_folder_has_a_folder_for_each_class(tmp_path, monkeypatch, held_out):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "mes photos"
    for part, count in ("train", 80), (held_out, 20 if held_out else 0):
        for number, (image, label) in enumerate(zip(*grey(count), strict=True)):
            (folder / part / NAMES[label]).mkdir(parents=True, exist_ok=True)
            (folder / part / NAMES[label] / f"{number:02}.png").write_bytes(png(image))
    if held_out:
        assert same(load(folder), load(write(tmp_path / "clean")))
    else:
        with pytest.raises(InputError, match=r"data\.path.*lacks images in train/ or in test/"):
            load(folder)


def test_a_failed_download_names_the_way_round_it(tmp_path):
    requests = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

        do_HEAD = do_GET

    code = "from flclient.workloads.data import *; load(DataConfig(name='cifar10'))"
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | env, capture_output=True, timeout=120
        )
        hub.shutdown()
    message = done.stderr.decode().rpartition("InputError: ")[2]
    assert len(requests) == 1
    assert message.startswith("data.name: cannot download") and "set data.path" in message


def shares(clients=6, seed=1, **settings):
    config = DataConfig(**settings)
    digits = data.load(config)
    return split(digits, config, clients, seed), digits.train.labels


@pytest.mark.parametrize(("setting", "classes"), [(None, 7), (3, 3)])
def test_clients_hold_disjoint_shares_of_a_few_classes(setting, classes):
    parts, labels = shares(10, classes_per_client=setting)
    assert [len(set(labels[part])) for part in parts] == [classes] * 10
    assert sorted(np.concatenate(parts)) == list(range(1437))


def test_the_seed_decides_the_split():
    first, again, other = (shares(seed=seed)[0][0].tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("IID", {}),
        ("DirichletPartitioner", {"alpha": 0.5}),
        ("inner_dirichlet", {"partition_sizes": [50] * 10, "alpha": 1.0}),
        ("shard", {"num_shards_per_partition": 2}),
        ("size", {"partition_sizes": [*[100] * 9, 537]}),
        ("grouped-natural-id", {"group_size": 1}),
        ("continuous", {"strictness": 0.5}),
        ("flwr_datasets.partitioner:LinearPartitioner", {}),
        (
            "distribution",
            {
                "distribution_array": [[1.0, 2.0]] * 10,
                "num_unique_labels_per_partition": 2,
                "preassigned_num_samples_per_label": 5,
            },
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_any_partitioner_by_name(name, args):
    parts, _ = shares(10, partitioner={"name": name, "args": args})
    rows = np.concatenate(parts)
    assert len(parts) == 10 and len(set(rows)) == len(rows) >= 500


def test_a_partitioner_can_go_by_another_column(tmp_path):
    write(tmp_path, lambda x, y: clean(x, y) | {"site": np.where(y < 1, "Oslo", "Lima")})
    by_site = {"name": "natural_id", "args": {"partition_by": "site"}}
    parts, labels = shares(2, path=tmp_path, partitioner=by_site)
    assert sorted(sorted(set(labels[part])) for part in parts) == [[0], [1, 2, 3]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"partitioner": {"name": "dirichlett"}}, "did you mean 'dirichlet'"),
        ({"partitioner": {"name": "dirichlet"}}, "alpha"),
        ({"partitioner": {"name": "natural_id"}}, "makes 10 partitions"),
        ({"partitioner": {"name": "iid"}, "classes_per_client": 3}, "classes_per_client"),
        ({"partitioner": {"name": "iid"}, "clients": 1500}, "more clients than images"),
        ({"classes_per_client": 11}, "greater than the number of unique classes"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        shares(**settings)
