"""Any layout as a TensorFlow Datasets dataset in ArrayRecord files, written and read without TensorFlow.

A record holds its image file's bytes unchanged, or a box's pixels as a PNG, so that training from the records gives the
same results as training from the files.
"""

import functools
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from hos_jax.data.cache import read_index, write_index, write_origin
from hos_jax.data.combination import COMBINED_LAYOUT
from hos_jax.data.table import Dataset, ImageTable, Row
from ish_jax.io.errors import InputError
from ish_jax.io.files import get_cache_directory, is_bucket_path, resolve_path
from ish_jax.io.images import ImageCrop, check_readable, load_image
from ish_jax.io.manifest import FileSource, parse_identity
from ish_jax.io.tfds import import_tfds

DESCRIPTION = "Create one with python -m hos_jax.prepare, which prints the directory to use."
FORMAT_VERSION = 1
_NAME = "visible_infrared_people"


def _read_source(source: FileSource) -> tuple[Path, bytes]:
    """Returns the path and the content of the file that a record holds."""
    if not isinstance(source, ImageCrop):
        return Path(source), Path(source).read_bytes()
    content = io.BytesIO()
    load_image(source).save(content, "PNG")
    return Path(f"{source}.png"), content.getvalue()


@functools.cache
def _create_builder_class() -> type:
    """Defines the builder on first use, since its base class requires TFDS."""
    tfds = import_tfds("hos_jax.prepare")
    labels = {"row": np.int64, "path": np.str_, "identity": np.str_, "camera": np.str_, "infrared": np.bool_}

    class VisibleInfraredPeople(tfds.core.GeneratorBasedBuilder):  # type: ignore[name-defined]
        VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")

        def __init__(self, dataset: Dataset, output_directory: str) -> None:
            self._dataset, self._digest = dataset, hashlib.sha256()
            self._has_tracklets = any(protocol.tracklets is not None for protocol in dataset.protocols)
            super().__init__(data_dir=output_directory, file_format="array_record")

        def _info(self) -> Any:
            track = {"track": np.str_} if self._has_tracklets else {}
            features = tfds.features.FeaturesDict({**labels, **track, "file": np.str_})
            metadata = tfds.core.MetadataDict(layout=self._dataset.layout, synthetic=self._dataset.synthetic)
            return tfds.core.DatasetInfo(builder=self, features=features, metadata=metadata)

        def _split_generators(self, _: Any) -> dict[str, Iterator]:
            splits = sorted(set(self._dataset.table.split) - {"unused"})
            return {split: self._generate_examples(split) for split in splits}

        def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
            table = self._dataset.table
            common_directory = os.path.commonpath(list(map(str, table.path)))
            for index in table.get_indices(split).tolist():
                path, content = _read_source(table.path[index])
                record = {name: getattr(table, name)[index].item() for name in ("identity", "camera", "infrared")}
                record |= {"row": index, "path": path.relative_to(common_directory).as_posix()}
                if self._has_tracklets:
                    record["track"] = str(table.track[index])
                self._digest.update(repr((split, record)).encode() + content)
                yield index, record | {"file": content}
            self.info.metadata["digest"] = self._digest.hexdigest()

    return VisibleInfraredPeople


def write_prepared_dataset(dataset: Dataset, output_directory: str) -> str:
    """Writes `dataset` with its splits into the TFDS data directory `output_directory`.

    Returns:
        The directory to pass as `data.root`.

    Raises:
        InputError: If TFDS is not installed, the dataset already exists there, or an image is unreadable.
    """
    if dataset.layout == COMBINED_LAYOUT:
        raise InputError(f"{dataset.root} lists several datasets. Prepare each one, and list the results in data.root.")
    if dataset.needs_linking:
        raise InputError(f"{dataset.root} has tracks without identities, which a prepared dataset cannot hold.")
    tfds, directory = import_tfds("hos_jax.prepare"), resolve_path(output_directory)
    if (directory / _NAME / f"{FORMAT_VERSION}.0.0").exists():
        raise InputError(f"{output_directory} already holds a prepared dataset. Pass another --out.")
    check_readable(dataset.table.path.tolist())
    (directory / _NAME).mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds images of people.
    builder = _create_builder_class()(dataset, os.fspath(directory))
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder.data_dir


def read_prepared_dataset(root: str) -> Dataset:
    """Lists the prepared dataset at `root`, without protocols. Its files are unpacked into the cache once."""
    from hos_jax.data.layouts import LAYOUTS

    try:
        metadata = json.loads((resolve_path(root) / "metadata.json").read_text())
        digest, layout, is_synthetic = str(metadata["digest"]), metadata["layout"], metadata["synthetic"]
        if layout not in LAYOUTS:
            raise ValueError(f"The layout {layout!r} is unknown.")
    except (FileNotFoundError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{root} is damaged, or is not a dataset that hos_jax prepared. {DESCRIPTION}") from error
    directory = get_cache_directory("tfds") / hashlib.sha256(digest.encode()).hexdigest()[:16]
    with FileLock(f"{directory}.lock"):
        index = read_index(directory / "table.index")
        if not index:
            index = {"rows": _unpack_dataset(root, directory / "files", digest)}
            write_index(directory / "table.index", index)
        if not is_bucket_path(root):
            write_origin(directory, root)
    rows = (
        Row(str(directory / "files" / path), parse_identity(identity), *labels)
        for path, identity, *labels in index["rows"]
    )
    return Dataset(root, layout, ImageTable.from_rows(rows), [], is_synthetic)


def _unpack_dataset(root: str, directory: Path, expected_digest: str) -> list[Row]:
    """Writes the images into `directory`, and returns their rows in the original order if they match the digest."""
    tfds = import_tfds("data.layout=tfds")
    try:
        records = sorted(_unpack_records(tfds.builder_from_directory(root), directory), key=lambda item: item[1]["row"])
        digest = hashlib.sha256()
        for split, record in sorted(records, key=lambda item: item[0]):
            digest.update(repr((split, record)).encode() + (directory / record["path"]).read_bytes())
        if digest.hexdigest() != expected_digest:
            raise ValueError("its records do not match the digest in metadata.json")
    except Exception as error:  # TFDS, protobuf and ArrayRecord raise types with no common base class.
        shutil.rmtree(directory, ignore_errors=True)
        raise InputError(f"Cannot unpack {root}, which may be damaged: {str(error)[:500]}") from error
    return [
        Row(record["path"], record["identity"], record["camera"], record["infrared"], split, record.get("track", ""))
        for split, record in records
    ]


def _unpack_records(builder: Any, directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Writes each record's file. Yields its split and its other values, with the types and order that were hashed."""
    for split, stored_records in builder.as_data_source().items():
        for stored in stored_records:
            record = {name: stored[name].decode() for name in ("identity", "camera")}
            record |= {"infrared": bool(stored["infrared"]), "row": int(stored["row"])}
            record |= {name: stored[name].decode() for name in ("path", "track") if name in stored}
            file = directory / record["path"]
            if not file.resolve().is_relative_to(directory.resolve()):
                raise ValueError(f"the path {record['path']} is outside the dataset")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(stored["file"])
            yield str(split), record
