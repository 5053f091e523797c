"""What is indexed or searched for: images and tracklets, from files, directories, manifests or memory."""

import collections
import contextlib
import hashlib
import itertools
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from hos_jax.data.table import get_modality_name, is_infrared, is_modality
from hos_jax.search.sightings import Sighting, has_sighting_columns, merge_sightings, parse_sighting
from hos_jax.search.store import Entry
from ish_jax.io.csv_reader import open_csv
from ish_jax.io.discovery import discover_images, has_image_suffix, is_hidden
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike
from ish_jax.io.images import (
    DECODER_VERSION,
    ImageCrop,
    ImageSource,
    create_decode_error,
    decode_images,
    get_source_path,
    list_image_sources,
)
from ish_jax.io.manifest import DISTRACTOR_IDENTITY, is_missing_id, parse_identity, parse_image_source, read_manifest
from ish_jax.io.text import escape_control_characters

if TYPE_CHECKING:
    from hos_jax.inference.model import Model

_log = logging.getLogger(__name__)

type Inputs = ImageSource | Iterable[ImageSource] | Mapping[str, Any] | Listing


class Item(NamedTuple):
    """An image, or the frames of a tracklet.

    Attributes:
        name: Its absolute path, "path#x,y,w,h", "manifest#track", or the name that the caller gave.
        frames: One image, or a tracklet's.
        infrared: The modality; None if nothing has stated it.
        manifest: The path of the manifest that lists it, or "".
        identity: The identity that the manifest gives, or "".
        sighting: Its source, if it is cropped footage.
    """

    name: str
    frames: Sequence[ImageSource]
    infrared: bool | None
    manifest: str = ""
    identity: str = ""
    sighting: Sighting | None = None

    @property
    def paths(self) -> list[str]:
        """The files of the frames that are not in memory."""
        return [path for path in map(get_source_path, self.frames) if path is not None]

    @property
    def thumbnail(self) -> ImageSource:
        """The middle frame."""
        return self.frames[len(self.frames) // 2]

    def compute_file_signature(self) -> bytes | None:
        """Returns a hash that changes with the files, the manifest's values or the decoder; None without files."""
        try:
            # The change time also reveals a replacement that keeps the size and the modification time.
            states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, self.paths)]
        except (OSError, ValueError):
            return None  # the decoder reports the file
        if len(states) < len(self.frames):
            return None
        values = (DECODER_VERSION, list(map(str, self.frames)), states, self.identity)
        return _hash_values((*values, *(self.sighting or ())))


class Listing(NamedTuple):
    """Items, and a "path: cause" line for each file or directory that cannot be listed."""

    items: list[Item]
    problems: list[str]


def _hash_values(values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()[:8]


def _hash_file(path: str) -> bytes | None:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:8]
    return None


def create_entry(item: Item, file_signature: bytes | None, frame_count: int, code: bytes | None) -> Entry:
    """Returns the entry for `item`, of whose frames `frame_count` were embedded."""
    path = get_source_path(item.thumbnail) or ""
    return Entry(
        item.name,
        bool(item.infrared),
        file_signature if frame_count == len(item.frames) else None,  # so that the next addition retries the others
        path,
        code,
        item.manifest,
        item.identity,
        item.thumbnail.box if isinstance(item.thumbnail, ImageCrop) else (),
        _hash_file(path),
        frame_count,
        item.sighting,
    )


def has_file_changed(entry: Entry) -> bool:
    """Returns whether the entry's image, or a tracklet's middle frame, was replaced. A deleted file was not."""
    if entry.frame_count is not None:
        return entry.thumbnail_digest is not None and _hash_file(entry.thumbnail) not in (None, entry.thumbnail_digest)
    # Format 1 has only a hash of the sizes and modification times, and does not list the frames of a manifest's track.
    if entry.file_signature is None or entry.name not in (entry.thumbnail, os.path.dirname(entry.thumbnail)):
        return False
    try:
        paths = [entry.name]
        if entry.name != entry.thumbnail:
            names = sorted(name for name in os.listdir(entry.name) if has_image_suffix(name) and not is_hidden(name))
            paths = [os.path.join(entry.name, name) for name in names]
        states = [(path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths]
    except (OSError, ValueError):
        return False
    return bool(states) and _hash_values(states) != entry.file_signature


def get_thumbnail(entry: Entry) -> ImageSource:
    """Returns the image that shows `entry`, or "" if it was added from memory."""
    return ImageCrop(entry.thumbnail, entry.box) if entry.box else entry.thumbnail  # type: ignore[arg-type]


def get_identity(item: Item | Entry) -> str | None:
    """Returns the manifest's identity, or else the name of the thumbnail's directory, or else None."""
    path = get_source_path(item.thumbnail)
    return item.identity or (parse_identity(os.path.basename(os.path.dirname(path))) if path else None)


def get_absolute_path(path: PathLike) -> str:
    """Returns `path` as an absolute path with `~` expanded. Links are not resolved."""
    return os.path.abspath(os.path.expanduser(path))


def is_manifest(path: str) -> bool:
    """Returns whether `path` has the extension of a manifest, and is not a directory."""
    return path.lower().endswith((".csv", ".tsv", ".txt")) and not os.path.isdir(path)


def is_footage_manifest(location: PathLike) -> bool:
    """Returns whether `location` is a manifest with the columns that `hos_jax.crop` writes."""
    path = get_absolute_path(location)
    if not is_manifest(path):
        return False
    with open_csv(path, ["path"], unique_columns=()) as manifest:
        return has_sighting_columns(manifest.columns)


def list_items(inputs: Inputs, modality: str | None, tracklets: bool, require_names: bool = False) -> Listing:
    """Lists the images or tracklets in `inputs`, without decoding them.

    Args:
        inputs: Image files, directories, manifests and images in memory, a mapping from names to images, or a
            `Listing`, which is copied.
        modality: The modality of all items, if the caller states one. It selects the rows of a manifest that has both.
        tracklets: Whether each directory of images, manifest track or mapping value is one item.
        require_names: Whether images in memory must come in a mapping.

    Returns:
        The items, and the files and directories that cannot be listed.

    Raises:
        InputError: If an input is missing or empty, or a manifest or a directory name contradicts `modality`.
    """
    infrared = None if modality is None else is_infrared(modality)
    items: list[Item] = []
    problems: list[str] = []
    if isinstance(inputs, Listing):
        items, problems = inputs.items.copy(), inputs.problems.copy()
    elif isinstance(inputs, Mapping):
        items = [_create_named_item(str(name), images, infrared, tracklets) for name, images in inputs.items()]
        if len({item.name for item in items}) < len(items):
            raise InputError("Two names in the mapping are the same text.")
    else:
        for index, source in enumerate(list_image_sources(inputs)):
            if isinstance(source, str | os.PathLike):
                items += _list_path(source, infrared, tracklets, problems)
            elif require_names:
                raise InputError('Images in memory need names in an index: pass them as {"name": image}.')
            else:
                items.append(Item(f"image {index}", [source], None))
    if infrared is None:
        return Listing(items, problems)
    for item in items:
        if item.infrared not in (None, infrared):
            raise InputError(f"The directory or manifest of {item.name} says that it is not {modality}.")
    return Listing([item._replace(infrared=infrared) for item in items], problems)


def check_modalities(items: Sequence[Item], flag: str) -> None:
    """Raises InputError, which suggests `flag`, if the modality of an item has not been stated."""
    names = [item.name for item in items if item.infrared is None]
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise InputError(
            f"The modality of {names[0]}{others} is not stated, or the directory names disagree. Pass {flag}=visible "
            f"or {flag}=infrared (modality= in Python), or give a manifest with a modality column."
        )


def _create_named_item(name: str, images: Any, infrared: bool | None, tracklets: bool) -> Item:
    frames = [
        get_absolute_path(frame) if isinstance(frame, str | os.PathLike) else frame
        for frame in list_image_sources(images)
    ]
    if not frames or (len(frames) > 1 and not tracklets):
        raise InputError(f"{name!r} has {len(frames)} images; expected {'at least' if tracklets else 'exactly'} one.")
    if infrared is None:
        modalities = {_find_file_modality(frame) for frame in frames}
        infrared = modalities.pop() if len(modalities) == 1 else None
    return Item(unicodedata.normalize("NFC", name), frames, infrared)


def _find_directory_modality(directory: str, root: str | None = None) -> bool | None:
    """Returns the modality that directory names state for the images in `directory`; None if none do, or they differ.

    The names are those of `directory` and its parent, as in <modality>/<identity>/, and all up to `root`.
    """
    depth = directory.removeprefix(os.path.dirname(root)).strip(os.sep).count(os.sep) + 1 if root else 0
    names = os.path.join(directory, "").removeprefix(os.path.expanduser("~/")).split(os.sep)[:-1][-max(depth, 2) :]
    modalities = {is_infrared(name) for name in names if is_modality(name) and name != "Nir"}  # a given name
    return modalities.pop() if len(modalities) == 1 else None


def _find_file_modality(source: ImageSource) -> bool | None:
    path = get_source_path(source)
    return None if path is None else _find_directory_modality(os.path.dirname(path))


def _list_path(location: PathLike, infrared: bool | None, tracklets: bool, problems: list[str]) -> list[Item]:
    path = get_absolute_path(location)
    if not os.fspath(location) or not os.path.exists(path):
        raise InputError(f"No such file or directory: {os.fspath(location)!r}")
    if is_manifest(path):
        items = _list_manifest(path, tracklets)
        if infrared is not None and {item.infrared for item in items} == {False, True}:
            listed_count, items = len(items), [item for item in items if item.infrared == infrared]
            item_type = "tracks" if tracklets else "images"
            modality = get_modality_name(infrared)
            _log.info("Using the %d %s %s of the %d in %s.", len(items), modality, item_type, listed_count, location)
    elif os.path.isdir(path):
        discovery = discover_images(path)
        problems += discovery.problems
        if discovery.problems and not discovery.images:
            raise create_decode_error(discovery.problems)
        items = _group_by_directory(path, discovery.images, tracklets)
    else:
        items = [Item(path, [path], _find_file_modality(path))]
    if not items:
        raise InputError(f"There are no images in {location}.")
    return items


def _group_by_directory(root: str, paths: list[str], tracklets: bool) -> list[Item]:
    paths_by_directory = collections.defaultdict(list)
    for path in paths:
        paths_by_directory[os.path.dirname(path)].append(path)
    items = []
    for directory, frames in paths_by_directory.items():
        infrared = _find_directory_modality(directory, root)
        if tracklets and parse_identity(os.path.basename(directory)) != DISTRACTOR_IDENTITY:
            items.append(Item(directory, frames, infrared))
        else:
            items += [Item(path, [path], infrared) for path in frames]
    return items


def _list_manifest(manifest: str, tracklets: bool) -> list[Item]:
    def parse_row(cells: dict[str, str]) -> tuple[ImageSource, bool | None, str, tuple[str, ...], Sighting | None]:
        source, identity = parse_image_source(Path(manifest).parent, cells), cells.get("identity", "")
        modality = get_modality_name(is_infrared(cells["modality"])) if cells.get("modality") else ""
        infrared = is_infrared(modality) if modality else _find_file_modality(source)
        if not tracklets or cells["track"] == DISTRACTOR_IDENTITY:
            return source, infrared, identity, (), parse_sighting(cells)
        if is_missing_id(cells["track"]):
            raise InputError(f"the track is {cells['track']!r}. Give each row a track, or -1 if it has none.")
        # Trackers number the tracks of each camera and video from 1.
        track = (modality, cells.get("camera", ""), cells.get("video", ""), identity, cells["track"])
        return source, infrared, identity, track, parse_sighting(cells)

    frames_by_item = collections.defaultdict(list)
    required_columns = ("path", "track") if tracklets else ("path",)
    for source, infrared, identity, track, sighting in read_manifest(Path(manifest), required_columns, parse_row):
        name = f"{manifest}#{'/'.join(part.replace('/', '%2F') for part in track if part)}" if track else str(source)
        frames_by_item[name, infrared, identity, track].append((source, sighting))
    items: dict[str, Item] = {}
    for (name, infrared, identity, _), records in frames_by_item.items():
        if name in items:
            raise InputError(f"{name} names two tracks. Give the modality, camera and video in every row.")
        frames, sightings = zip(*records, strict=True)
        items[name] = Item(name, frames, infrared, manifest, identity, merge_sightings(sightings))
    return list(items.values())


def compute_mean_embedding(frames: Float[np.ndarray, "frames dimension"]) -> Float[np.ndarray, " dimension"]:
    """Returns the L2-normalized mean of a tracklet's embeddings."""
    total = frames.sum(0)
    return total / max(np.linalg.norm(total), 1e-12)


def embed_items(
    model: "Model", items: Sequence[Item], flip: bool, problems: list[str]
) -> Iterator[tuple[int, Float[np.ndarray, "frames dimension"]]]:
    """Embeds the visible items, then the infrared ones.

    Args:
        model: The model.
        items: Items whose modalities are stated.
        flip: Whether each embedding is averaged with that of the mirror image.
        problems: Receives a "name: cause" line for each frame that is left out.

    Yields:
        The index in `items` and the frames' unit embeddings, for each item that has a readable frame.
    """
    frame_count = sum(len(item.frames) for item in items)
    pending_indices: collections.deque[int] = collections.deque()  # the item of each frame that is being embedded

    def decode_frames(infrared: bool) -> Iterator[np.ndarray]:
        indices = [index for index, item in enumerate(items) if item.infrared == infrared for _ in item.frames]
        frames = [frame for item in items if item.infrared == infrared for frame in item.frames]
        images = decode_images(frames, model.height, model.width, [items[index].name for index in indices])
        for index, image in zip(indices, images, strict=True):
            progress.update()
            if isinstance(image, str):
                problems.append(image)
            else:
                pending_indices.append(index)
                yield image

    with tqdm(desc="Embedding", total=frame_count, unit="image", delay=5, leave=False) as progress:
        for infrared in (False, True):
            batches = model.embed_batches(decode_frames(infrared), frame_count, infrared, flip)
            vectors = itertools.chain.from_iterable(batches)
            for index, item_vectors in itertools.groupby(vectors, lambda _: pending_indices.popleft()):
                embeddings = np.stack(list(item_vectors), dtype=np.float32)
                if abs(np.vdot(embeddings, embeddings) - len(embeddings)) < 0.5:  # false for NaN
                    yield index, embeddings
                else:
                    problems.append(f"{escape_control_characters(items[index].name)}: its embedding is NaN or zero")
