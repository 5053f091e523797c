"""Several datasets as one: `data.root` is then a comma-separated list of their locations."""

import csv
import dataclasses
import io
import itertools
from pathlib import PurePath

import numpy as np

from hos_jax.data.provenance import Provenance
from hos_jax.data.table import Dataset, ImageTable
from ish_jax.io.errors import InputError
from ish_jax.io.files import resolve_path
from ish_jax.io.manifest import DISTRACTOR_IDENTITY

COMBINED_LAYOUT = "combined"  # the `Dataset.layout` of several datasets


def split_roots(root: str) -> list[str]:
    """Returns the locations that `root` lists. It is a list if it does not exist itself and one of its items does.

    An item that contains a comma has double quotes, as in CSV.
    """
    if "," not in root or resolve_path(root).exists():
        return [root]
    records = csv.reader(io.StringIO(root, newline=""), skipinitialspace=True)
    roots = [item for record in records for item in record if item]
    return roots if any(resolve_path(item).exists() for item in roots) else [root]


def get_dataset_names(roots: list[str]) -> list[str]:
    """Returns the last component of each root, or the fewest last components that tell all roots apart."""
    components = [PurePath(root).parts for root in roots]
    for depth in itertools.count(1):
        names = [PurePath(*parts[-depth:]).as_posix() for parts in components]
        if len(set(names)) == len(set(components)):
            break
    return names


def combine_datasets(datasets: list[Dataset]) -> Dataset:
    """Concatenates datasets, and keeps their identities, cameras and protocols apart.

    Identities get the prefix "1/", "2/" and so on, which does not depend on a dataset's location. So do cameras, except
    in the test split: no protocol spans datasets, and SYSU-MM01's rule needs the camera numbers.

    Args:
        datasets: The opened or listed datasets. A single one is returned as it is.

    Returns:
        A dataset whose protocols are those of each of `datasets`, with its name as a prefix.

    Raises:
        InputError: If one of several datasets has tracks without identities.
    """
    if len(datasets) == 1:
        return datasets[0]
    roots = [dataset.root for dataset in datasets]
    all_synthetic = all(dataset.synthetic for dataset in datasets)
    tables, protocols, offset = [], [], 0
    for number, (dataset, name) in enumerate(zip(datasets, get_dataset_names(roots), strict=True), 1):
        if dataset.needs_linking:
            raise InputError(
                f"{dataset.root} has tracks without identities, and cannot be combined with other datasets. Train on "
                "the others first, and then on it with --config.weights=RUN."
            )
        table, prefix = dataset.table, f"{number}/"
        identity = np.where(table.identity == DISTRACTOR_IDENTITY, table.identity, np.char.add(prefix, table.identity))
        camera = np.where(table.split == "test", table.camera, np.char.add(prefix, table.camera))
        tables.append(dataclasses.replace(table, identity=identity, camera=camera))
        label = f"{name} (synthetic)" if dataset.synthetic and not all_synthetic else name
        protocols += [
            protocol._replace(
                name=f"{label}: {protocol.name}",
                queries=protocol.queries + offset,
                galleries=[gallery + offset for gallery in protocol.galleries],
                tracklets=None if protocol.tracklets is None else protocol.tracklets + offset,
            )
            for protocol in dataset.protocols
        ]
        offset += len(table)
    columns = (
        np.concatenate([getattr(part, field.name) for part in tables]) for field in dataclasses.fields(ImageTable)
    )
    root_list = io.StringIO()
    csv.writer(root_list).writerow(roots)
    return Dataset(root_list.getvalue().rstrip("\r\n"), COMBINED_LAYOUT, ImageTable(*columns), protocols, all_synthetic)


def get_dataset_prefixes(identities: np.ndarray) -> np.ndarray:
    """Returns the number, as text, of the dataset that each identity of `combine_datasets` comes from."""
    return np.char.partition(identities, "/")[:, 0]


def separate_provenance(trained_on: Provenance) -> Provenance:
    """Returns `trained_on` with the identities of each dataset in a combination also under that dataset's own root."""
    entries = []
    for root, identities in ((trained_on.root, trained_on.identities), *trained_on.inherited):
        roots = split_roots(root)
        for number, part_root in enumerate(roots if len(roots) > 1 else [], 1):
            prefix = f"{number}/"
            entries.append((part_root, tuple(name[len(prefix) :] for name in identities if name.startswith(prefix))))
    return trained_on._replace(inherited=(*trained_on.inherited, *entries))
