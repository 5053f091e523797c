"""Selects entries to erase: those that `--remove` names, and those that an edited manifest supersedes."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence

from hos_jax.search.items import Item, get_absolute_path, get_thumbnail, is_manifest, list_items
from hos_jax.search.store import Entry
from ish_jax.io.errors import InputError

# ("name", an entry's name) or ("source", a file or directory that the entry came from). Keys are compared whole.
type _Key = tuple[str, str]


class EntrySelector:
    """A predicate that is true for the entries that were named, or that came from a named file or directory.

    Args:
        names: Names of entries, and paths of images, directories and manifests, in any Unicode form.
        tracklets: Whether the entries are tracklets.

    Attributes:
        unmatched_names: The names that no entry has matched so far.
    """

    def __init__(self, names: Sequence[str], tracklets: bool) -> None:
        if not all(names):
            raise InputError("A name to remove is empty.")
        self.unmatched_names, self._tracklets = set(names), tracklets
        self._names_by_key: dict[_Key, set[str]] = {}
        for name in names:
            for key in self._iterate_name_keys(name):
                self._names_by_key.setdefault(_normalize_key(key), set()).add(name)

    def __call__(self, entry: Entry) -> bool:
        keys = map(_normalize_key, self._iterate_entry_keys(entry))
        matched_names = [name for key in keys for name in self._names_by_key.get(key, ())]
        self.unmatched_names.difference_update(matched_names)
        return bool(matched_names)

    def _iterate_name_keys(self, name: str) -> Iterator[_Key]:
        path = get_absolute_path(name)
        yield from [("name", name), ("name", path), ("source", path)]
        if is_manifest(path) and os.path.isfile(path) and not self._tracklets:
            # Its images may also have been added by path, or in format 1, which records no manifest.
            for item in list_items(path, None, tracklets=False)[0]:
                yield from (("name", text) for text in (item.name, *item.paths))

    def _iterate_entry_keys(self, entry: Entry) -> Iterator[_Key]:
        yield "name", entry.name
        manifest = entry.manifest
        is_track = self._tracklets and entry.name not in (entry.thumbnail, os.path.dirname(entry.thumbnail))
        if is_track and entry.thumbnail and entry.frame_count is None:  # format 1 has only the name "manifest#track"
            prefixes = (entry.name[:index] for index, character in enumerate(entry.name) if character == "#")
            manifest = next(filter(is_manifest, prefixes), "")
        if manifest:
            yield "source", manifest
        if entry.thumbnail and not self._tracklets:
            yield "source", entry.thumbnail
        for path in (entry.thumbnail, manifest if self._tracklets else ""):
            while path != os.path.dirname(path):
                path = os.path.dirname(path)
                yield "source", path


def _normalize_key(key: _Key) -> _Key:
    return key[0], unicodedata.normalize("NFC", key[1])


def create_superseded_predicate(items: Sequence[Item], listed_names: Collection[str]) -> Callable[[Entry], bool]:
    """Returns a predicate that is true for an entry whose image is now part of an item with another name.

    A track's name changes with its identity, camera or video, and format 1 ignored boxes and videos. An entry whose
    rows were only deleted from the manifest is not selected.

    Args:
        items: The new and changed items from manifests.
        listed_names: The names of all items that are being added. Their entries are not selected.
    """
    frames = {(item.manifest, frame) for item in items for frame in item.frames}
    manifest_by_path = {path: item.manifest for item in items for path in item.paths}

    def is_superseded(entry: Entry) -> bool:
        if entry.name in listed_names or entry.thumbnail not in manifest_by_path:
            return False
        if entry.frame_count is None:  # Format 1 records no manifest and no box.
            return entry.name == entry.thumbnail or entry.name.startswith(f"{manifest_by_path[entry.thumbnail]}#")
        return (entry.manifest, get_thumbnail(entry)) in frames

    return is_superseded
