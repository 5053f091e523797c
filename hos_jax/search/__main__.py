"""Finds the people in --query among the images or tracklets in --gallery.

The manifest of hos_jax.crop is searched by track, and gives the video, time and box of each match.
With --index, the embeddings are kept in that file: add to it with --gallery and search it with --query, at any time.
"""

import argparse
import gc
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hos_jax.cli import command
from ish_jax.io.errors import InputError

if TYPE_CHECKING:
    from hos_jax.search.base import BaseGallery
    from hos_jax.search.items import Listing

_log = logging.getLogger("hos_jax.search")
_GC_THRESHOLD = 1_000_000


def _parse_threshold(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or none; got {text!r}") from None


def _parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = command.create_parser("search", __doc__)
    command.add_model_options(parser, required=False)
    path_list: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "PATH"}
    modality_help = "visible or infrared; required unless a directory's name or a manifest states it; selects rows"
    for side in ("query", "gallery"):
        parser.add_argument(f"--{side}", **path_list, help="images, directories or CSV manifests")
        parser.add_argument(f"--{side}_modality", metavar="MODALITY", help=modality_help)
    parser.add_argument("--index", metavar="FILE", help="created if it does not exist")
    parser.add_argument("--remove", **path_list, help="erase these images, directories or manifests from the index")
    group = parser.add_argument_group("results")
    group.add_argument("--top", type=int, default=10, help="matches for each query and modality (default: 10)")
    group.add_argument("--among", metavar="MODALITY", help="match only visible, or only infrared, entries")
    group.add_argument(
        "--threshold",
        type=_parse_threshold,
        default=argparse.SUPPRESS,
        help="the minimum similarity of a match, or none (default: from hos_jax.calibrate, if it was run)",
    )
    group.add_argument("--format", choices=("table", "csv", "json"), default="table", help="default: table")
    group.add_argument("--picture", type=Path, metavar="FILE.png", help="also draw the ranked lists")
    group.add_argument("--mark_people", action="store_true", help="frame matches with the query's identity in green")
    group = parser.add_argument_group("tracklets")
    group.add_argument("--tracklets", action="store_true", help="each directory of frames, or manifest track, is one")
    group.add_argument("--shortlist", type=int, help="how many to re-rank, or 0 (default: 200; 2000 for random codes)")
    group.add_argument("--bits", type=int, help="the code length of a new index (default: 256)")
    group.add_argument("--data", metavar="PATH", help="labelled people to learn the codes from (default: the model's)")
    group.add_argument("--codes_only", action="store_true", help="a new index stores nothing for the re-rank")
    options = parser.parse_args(arguments)

    if not (options.gallery or options.query or options.remove):
        parser.error("give --gallery, --query or both")
    if not options.index and (options.remove or not (options.gallery and options.query)):
        parser.error("without --index, give both --gallery and --query, and no --remove")
    if not options.tracklets and (options.codes_only or {options.shortlist, options.bits, options.data} != {None}):
        parser.error("--shortlist, --bits, --data and --codes_only need --tracklets")
    if options.picture and (options.picture.suffix.lower() != ".png" or not options.query):
        parser.error("--picture must name a .png file, and needs --query")
    if options.top < 1:
        parser.error(f"--top must be at least 1; got {options.top}")
    return options


def _check_picture_path(options: argparse.Namespace, gallery: "BaseGallery") -> None:
    """Raises InputError if --picture is the index, an image that this command reads, or one that is indexed."""
    from hos_jax.search.items import list_items
    from ish_jax.io.files import check_output_is_not_input

    picture = options.picture.expanduser().resolve()
    if picture.exists():
        items, _ = list_items([*options.query, *options.gallery], None, tracklets=False)
        inputs = [options.index, *(path for item in items for path in item.paths)]
        check_output_is_not_input(picture, inputs + gallery.list_files_in(picture.parent), "--picture")


def _has_tracklet_gallery(options: argparse.Namespace) -> bool:
    """Returns whether --tracklets is given, or is implied by cropped footage or by the index."""
    from hos_jax.search.items import is_footage_manifest
    from hos_jax.search.store import read_item_type

    if options.tracklets:
        return True
    item_type = read_item_type(options.index)
    if options.gallery:
        return item_type != "images" and all(map(is_footage_manifest, options.gallery))
    return item_type == "tracklets"


def _list_queries(options: argparse.Namespace, tracklets: bool) -> "Listing":
    """Lists --query. Without --tracklets, only footage has tracks, since a directory may hold several people."""
    from hos_jax.search.items import Listing, check_modalities, is_footage_manifest, list_items

    queries = Listing([], [])
    for path in options.query:
        has_tracks = options.tracklets or (tracklets and is_footage_manifest(path))
        items, problems = list_items(path, options.query_modality, has_tracks)
        queries.items.extend(items)
        queries.problems.extend(problems)
    check_modalities(queries.items, "--query_modality")
    return queries


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    options = _parse_arguments(arguments)
    required_paths = [*options.query, *(options.gallery or [options.index])]
    missing_paths = [path for path in required_paths if not os.path.exists(os.path.expanduser(path))]
    if missing_paths:
        raise InputError(f"No such file or directory: {', '.join(missing_paths)}")

    import hos_jax
    from hos_jax.search.output import print_results
    from ish_jax.io.files import atomic_write

    tracklets = _has_tracklet_gallery(options)
    queries = _list_queries(options, tracklets)  # before the gallery is embedded, which can take hours
    command.initialize_jax()
    model = hos_jax.load(options.model, options.precision)
    search_options = {name: getattr(options, name) for name in ("top", "among", "threshold") if name in options}
    gallery: hos_jax.Gallery | hos_jax.TrackletGallery
    if tracklets:
        gallery = hos_jax.TrackletGallery(
            model, options.index, options.flip, bits=options.bits, data=options.data, codes_only=options.codes_only
        )
        search_options["shortlist"] = options.shortlist
    else:
        gallery = hos_jax.Gallery(model, options.index, options.flip, cache_vectors=len(queries.items) > 1)

    with gallery:
        if options.picture:
            _check_picture_path(options, gallery)
        if options.remove:
            _log.info("Removed %d %s.", gallery.remove(options.remove), gallery.item_type)
        if options.gallery:
            added, unchanged, _ = gallery.add(options.gallery, options.gallery_modality)
            _log.info("Added %d %s; %d are unchanged; %d in all.", added, gallery.item_type, unchanged, len(gallery))
        if options.query:
            results = gallery.search(queries, **search_options)
            print_results(results, options.format, with_distance=tracklets)
    if options.picture:
        with atomic_write(options.picture) as temporary:
            hos_jax.ranked_picture(results, options.mark_people).save(temporary, "PNG")
    omissions = {"unreadable inputs": gallery.unreadable, "entries whose files have changed": gallery.changed}
    counts = [f"{len(names)} {description}" for description, names in omissions.items() if names]
    if counts:
        raise InputError(f"{' and '.join(counts)}, named above, were left out.")


if __name__ == "__main__":
    # The imports create many objects and little garbage. Collecting it, then and at exit, takes a fifth of a query.
    gc.set_threshold(_GC_THRESHOLD)
    command.run(main)
    gc.freeze()
