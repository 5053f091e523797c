"""Add sets to an index, which is created if it does not exist, or remove them."""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ish_jax.cli.command import create_parser, report_errors
from ish_jax.commands.inputs import (
    SETS_HELP,
    EncodedInput,
    choose_id_prefixes,
    initialize_jax,
    read_inputs,
)
from ish_jax.io.errors import InputError
from ish_jax.io.text import escape_control_characters, print_text

if TYPE_CHECKING:
    from ish_jax import CodeIndex

_UNKNOWN_ROOT = ""  # The key in `id_prefixes` of an index that has sets of unrecorded origin.


def _hash_path(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _has_path_ids(item: EncodedInput) -> bool:
    """Returns whether the ids are the names of files or directories, and not values in a table."""
    return item.root.is_dir()


def _assign_id_prefixes(
    index: "CodeIndex", inputs: Sequence[EncodedInput], prefix: str | None, replace: bool
) -> dict[Path, str]:
    """Returns the id prefix of each input's root, and records it in `index`, so that a root keeps its prefix."""
    if len(index) and not index.id_prefixes:
        index.id_prefixes[_UNKNOWN_ROOT] = ""
    if prefix is None:
        new_inputs = [item for item in inputs if _hash_path(item.root) not in index.id_prefixes]
        # An equal name under a new directory is another set. An equal id in a new table may be the same one.
        has_new_sets = all(_has_path_ids(item) for item in new_inputs) and _UNKNOWN_ROOT not in index.id_prefixes
        reserved_ids = {
            index.id_prefixes[_hash_path(item.root)] + set_id
            for item in inputs
            if _hash_path(item.root) in index.id_prefixes
            for set_id in item.ids
        }
        if new_inputs and has_new_sets and not replace:
            reserved_ids.update(map(str, index.ids))
        new_prefixes = choose_id_prefixes(new_inputs, reserved_ids)
    else:
        new_prefixes = {root: prefix + root_prefix for root, root_prefix in choose_id_prefixes(inputs).items()}
    index.id_prefixes |= {_hash_path(root): root_prefix for root, root_prefix in new_prefixes.items()}
    return {item.root: index.id_prefixes[_hash_path(item.root)] for item in inputs}


@report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command with the arguments `argv`, by default those of the process."""
    parser = create_parser("ish_jax.index", __doc__)
    parser.add_argument("sets", type=Path, nargs="*", help=SETS_HELP)
    parser.add_argument("--model", type=Path, required=True, help="a file written by ish_jax.fit")
    parser.add_argument("--index", type=Path, required=True, help="the index file")
    parser.add_argument("--replace", action="store_true", help="let a set replace the one that has its id")
    parser.add_argument("--prefix", help="text to put before each id (default: a path, where ids would be equal)")
    parser.add_argument("--remove", nargs="+", action="extend", default=[], metavar="ID", help="ids to remove")
    parser.add_argument("--codes_only", action="store_true", help="create the index without embeddings")
    parser.add_argument("--approximate", action="store_true", help="cluster the codes, for a faster search of millions")
    options = parser.parse_args(argv)
    if not (options.sets or options.remove or options.approximate):
        parser.error("give sets to add, --remove or --approximate")

    initialize_jax()
    from filelock import FileLock

    from ish_jax import SetHasher, SetIndex
    from ish_jax.commands.pictures import create_thumbnail_record
    from ish_jax.encoders.cache import clear_feature_cache

    hasher, index_path = SetHasher.load(options.model), options.index.expanduser()
    # Without the lock, the later of two concurrent runs would drop the other's sets.
    with FileLock(f"{index_path.resolve()}.lock"):
        set_index = SetIndex.load(index_path, hasher) if index_path.exists() else SetIndex(hasher, options.codes_only)
        index = set_index.code_index
        if options.codes_only and index.rerank_by == "embeddings":
            raise InputError(f"{index_path} holds embeddings. --codes_only applies to a new index.")
        initial_count = len(index)
        if options.remove:
            integer_ids = {str(item): item for item in index.ids if isinstance(item, int)}
            index.remove(text if text in index else integer_ids.get(text, text) for text in options.remove)
            if hasher.metadata.get("features") == "dinov2":
                clear_feature_cache()
        inputs = read_inputs(hasher, options.sets, "database")
        prefixes = _assign_id_prefixes(index, inputs, options.prefix, options.replace)
        id_lists = [[prefixes[item.root] + set_id for set_id in item.ids] for item in inputs]
        existing_ids = [set_id for ids in id_lists for set_id in ids if set_id in index]
        if existing_ids and not options.replace:
            raise InputError(
                f"{index_path} already has a set {existing_ids[0]!r}. If this is another set, pass --prefix=NAME/ "
                "to keep both. If it is the same set, pass --replace to update it."
            )
        if existing_ids:
            index.remove(existing_ids)
        removed_count = initial_count - len(index)
        for item, ids in zip(inputs, id_lists, strict=True):
            set_index.add_encoding(item.encoding, ids)
            for set_id, thumbnail in zip(ids, item.collection.thumbnails or (), strict=False):
                index.thumbnails[set_id] = create_thumbnail_record(thumbnail, index_path)
        probed_fraction = index.build_clusters() if options.approximate else None
        index.save(index_path)
    lines = [f"The ids from {root} start with {prefix}" for root, prefix in prefixes.items() if prefix]
    lines.append(f"Added {sum(map(len, id_lists))}, removed {removed_count}; {index_path} holds {len(index)} sets")
    if probed_fraction:
        lines.append(f"A search compares each query with {probed_fraction:.0%} of the clusters")
    print_text("\n".join(map(escape_control_characters, lines)), sys.stdout)


if __name__ == "__main__":
    main()
