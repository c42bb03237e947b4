"""Reading a labelled image set into memory."""

import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from flclient.workloads.config import DataConfig
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from hybridflow_utils.settings import suggest

HUB_NAMES = {"cifar10": "uoft-cs/cifar10"}
HUB_TIMEOUT_S = 5
MAX_DECODED_BYTES = 8_000_000_000
#: How the column starts in which pandas saves the row numbers of a shuffled or filtered frame.
PANDAS_INDEX = "__index_level_"

# Set before the libraries that read them are imported.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


@dataclass(frozen=True)
class Images:
    """Pixels as (image, row, column, channel), and class numbers that count from 0."""

    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class ImageSet:
    """Both splits, and the training split's other columns for partitioners to go by."""

    train: Images
    test: Images
    classes: int
    label_column: str
    columns: pa.Table


def load(config: DataConfig) -> ImageSet:
    """Read and decode the set, or reuse it if this process has just done so.

    Subsets do not depend on a run's seed: all runs learn from and are judged on the same images.
    """
    return _load(config.model_dump_json(exclude={"partitioner", "classes_per_client"}))


@functools.lru_cache(maxsize=1)
def _load(config_json: str) -> ImageSet:
    config = DataConfig.model_validate_json(config_json)
    folder = user_path(config.path or ".")
    if config.path is not None:
        train, test = _read_folder(folder)
    elif config.name.lower() == "digits":
        train, test = _read_digits()
    else:
        train, test = _read_hub(HUB_NAMES.get(config.name.lower(), config.name))
    image, label = _image_column(train, config.image_column), _label_column(train, config)
    for split, table in (("training", train), ("test", test)):
        _check_split(split, table, image, label)
    names = np.unique(train[label].to_numpy())
    if names.dtype.kind == "f" and (names % 1).any():
        raise InputError(f"data.label_column: '{label}' has labels that are not whole numbers")
    if unseen := set(test[label].to_pylist()) - set(names.tolist()):
        raise InputError(
            f"data.label_column: test labels {sorted(unseen)[:5]} are not in the training set"
        )
    train = _subset(train, config.train_samples, "data.train_samples")
    test = _subset(test, config.test_samples, "data.test_samples")
    pixels = _decode(train[image].to_pylist() + test[image].to_pylist(), folder, config.image_size)
    train_labels, test_labels = (np.searchsorted(names, t[label].to_numpy()) for t in (train, test))
    return ImageSet(
        train=Images(pixels[: len(train)], train_labels),
        test=Images(pixels[len(train) :], test_labels),
        classes=len(names),
        label_column=label,
        columns=train.drop_columns(image).replace_schema_metadata(),
    )


def _read_folder(folder: Path) -> tuple[pa.Table, pa.Table]:
    def parts(split: str) -> list[Path]:
        # The second pattern is how Hugging Face names the parts of a split.
        return sorted([*folder.glob(f"{split}.parquet"), *folder.glob(f"{split}-*.parquet")])

    def read(split: str) -> pa.Table:
        if not (files := parts(split)):
            raise InputError(f"data.path: there is no {folder / f'{split}.parquet'}")
        try:
            return pa.concat_tables(pq.ParquetFile(file).read() for file in files)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"data.path: cannot read {files[0]}: {error}") from error

    if not parts("train") and (folder / "train").is_dir():
        return _read_image_folder(folder)
    return read("train"), read("test")


def _read_image_folder(folder: Path) -> tuple[pa.Table, pa.Table]:
    """Hugging Face's layout: SPLIT/CLASS/IMAGE, or SPLIT/IMAGE with a SPLIT/metadata.csv."""
    import datasets

    try:
        splits = datasets.load_dataset("imagefolder", data_dir=str(folder))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ or error
        raise InputError(f"data.path: cannot read {folder} as an image folder: {cause}") from error
    return _tables(splits, f"data.path: {folder} lacks images in train/ or in test/")


def _read_digits() -> tuple[pa.Table, pa.Table]:
    """The 1,797 digits of 8 by 8 pixels that come with scikit-learn; every fifth is for testing."""
    from sklearn.datasets import load_digits

    def png(levels: NDArray[np.float64]) -> bytes:
        file = io.BytesIO()
        Image.fromarray((levels * 255 / 16).astype(np.uint8)).save(file, "PNG")
        return file.getvalue()

    digits = load_digits()
    table = pa.table({"image": [png(image) for image in digits.images], "label": digits.target})
    held_out = np.arange(len(table)) % 5 == 0
    return table.filter(~held_out), table.filter(held_out)


def _read_hub(name: str) -> tuple[pa.Table, pa.Table]:
    import datasets
    import huggingface_hub as hub

    advice = "set data.path to a folder with train.parquet and test.parquet"
    # Errors are caught broadly, as the hub's client, its HTTP library and datasets share no base.
    was_offline, refusal = hub.constants.HF_HUB_OFFLINE, None
    try:
        hub.dataset_info(name, timeout=HUB_TIMEOUT_S)
    except Exception as error:
        # Look only for an earlier download; `load_dataset` would retry for half a minute or more.
        hub.constants.HF_HUB_OFFLINE, refusal = True, error
    try:
        splits = datasets.load_dataset(name)
    except Exception as error:
        cause = " ".join(str(refusal or error).split())
        raise InputError(f"data.name: cannot download '{name}' ({cause}); {advice}") from error
    finally:
        hub.constants.HF_HUB_OFFLINE = was_offline
    return _tables(splits, f"data.name: '{name}' lacks a train or a test split; {advice}")


def _tables(splits: Any, if_missing: str) -> tuple[pa.Table, pa.Table]:
    """The training and the test split of a `DatasetDict`."""
    held_out = next((split for split in ("test", "validation", "valid") if split in splits), None)
    if "train" not in splits or held_out is None:
        raise InputError(if_missing)
    return splits["train"].with_format("arrow")[:], splits[held_out].with_format("arrow")[:]


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return kind in (pa.binary(), pa.large_binary())


def _holds_labels(kind: pa.DataType) -> bool:
    named = kind in (pa.string(), pa.large_string(), pa.bool_())
    numbered = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return named or numbered or pa.types.is_dictionary(kind)


def _image_column(table: pa.Table, given: str | None) -> str:
    return _choose("image", given, [f.name for f in table.schema if _holds_images(f.type)])


def _label_column(table: pa.Table, config: DataConfig) -> str:
    fields = [field for field in table.schema if not field.name.startswith(PANDAS_INDEX)]
    fit = [field.name for field in fields if _holds_labels(field.type)]
    return _choose("label", config.label_column or ("label" if "label" in fit else None), fit)


def _choose(what: str, given: str | None, fit: list[str]) -> str:
    key = f"data.{what}_column"
    if not fit:
        raise InputError(f"{key}: no column of the training set holds {what}s")
    if given is None and len(fit) > 1:
        raise InputError(f"{key}: set it, since {what}s could be in any of {', '.join(fit)}")
    if given is not None and given not in fit:
        raise InputError(f"{key}: there is no column '{given}' of {what}s; {suggest(given, fit)}")
    return given or fit[0]


def _check_split(split: str, table: pa.Table, image: str, label: str) -> None:
    if not len(table):
        raise InputError(f"data: the {split} set is empty")
    for column in (image, label):
        if column not in table.column_names:
            raise InputError(f"data: the {split} set has no column '{column}'")
        if table[column].null_count:
            raise InputError(f"data: the {split} set has rows with nothing in column '{column}'")


def _subset(table: pa.Table, size: int | None, key: str) -> pa.Table:
    """Take `size` rows in shuffled order, since files are often sorted by class."""
    if size is not None and size > len(table):
        raise InputError(f"{key}: {size} is more than the {len(table)} images there are")
    return table.take(np.random.default_rng(0).permutation(len(table))[:size])


def _decode(cells: list[Any], folder: Path, side: int | None) -> NDArray[np.uint8]:
    """Decode to one channel if all images are grey, and otherwise to three."""
    images: list[NDArray[np.uint8]] = []
    for cell in cells:
        images.append(_pixels(cell, folder, side))
        if images[-1].shape[:2] != images[0].shape[:2]:
            raise InputError("data.image_size: set it, since the images differ in size")
        if images[-1].nbytes * len(cells) > MAX_DECODED_BYTES:
            raise InputError(
                f"data: the decoded images would pass {MAX_DECODED_BYTES / 1e9:g} GB; "
                "lower data.image_size or data.train_samples"
            )
    shape = max(image.shape for image in images)
    return np.stack([np.broadcast_to(image, shape) for image in images])


def _file_content(cell: Any, folder: Path) -> bytes:
    """A row's image file: the bytes that it holds, or those at its path from `folder`."""
    if not isinstance(cell, dict):
        return cell
    if cell["bytes"] or not (path := cell.get("path")):
        return cell["bytes"] or b""
    if path.startswith("zip://"):  # How `datasets` names a file in an archive that it downloaded.
        from datasets.utils.file_utils import xopen

        with xopen(path, "rb") as file:
            return file.read()
    return (folder / path).read_bytes()


def _pixels(cell: Any, folder: Path, side: int | None) -> NDArray[np.uint8]:
    try:
        image: Image.Image = Image.open(io.BytesIO(_file_content(cell, folder)))
        if image.mode == "I;16":  # Pillow's own conversion clips 16-bit grey.
            image = image.point(lambda level: level / 257 + 0.5)
        image = image.convert("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    except (OSError, Image.DecompressionBombError) as error:
        row = isinstance(cell, dict) and cell.get("path")
        cause = getattr(error, "strerror", None) or "holds no image that can be decoded"
        raise InputError(f"data.image_column: {row or 'a row'}: {cause}") from error
    return np.atleast_3d(np.asarray(image if side is None else image.resize((side, side))))
