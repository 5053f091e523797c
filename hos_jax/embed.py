"""Writes a unit vector for each image to an .npz file, as `embeddings` and `paths`."""

import os
from pathlib import Path

from hos_jax.cli import command
from ish_jax.io.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    parser = command.create_parser("embed", __doc__)
    command.add_model_options(parser, required=False)
    parser.add_argument("--modality", required=True, help="visible or infrared")
    parser.add_argument("--out", required=True, type=Path, metavar="E.npz")
    parser.add_argument("inputs", nargs="+", metavar="FILE_OR_DIR", help="images, directories or CSV manifests")
    options = parser.parse_intermixed_args(arguments)

    import numpy as np

    from hos_jax.inference.model import load
    from hos_jax.search.items import Item, embed_items, get_absolute_path, list_items
    from ish_jax.io.files import atomic_write, check_output_is_not_input
    from ish_jax.io.images import create_decode_error

    output_file = options.out.expanduser()
    if output_file.suffix != ".npz" or output_file.is_dir():
        raise InputError(f"--out must name an .npz file; got {output_file}.")
    items: list[Item] = []
    problems: list[str] = []
    for location in options.inputs:
        listed, listing_problems = list_items(location, options.modality, tracklets=False)
        problems += listing_problems
        # The output has absolute paths only if the inputs do.
        is_absolute, root = os.path.isabs(os.path.expanduser(location)), get_absolute_path(location)
        for item in listed:
            if item.manifest:
                items.append(item if is_absolute else item._replace(name=os.path.relpath(item.name)))
            else:
                suffix = item.name.removeprefix(root).lstrip(os.sep)
                items.append(item._replace(name=os.path.join(location, suffix) if suffix else location))
    check_output_is_not_input(output_file, [*options.inputs, *(path for item in items for path in item.paths)])
    command.initialize_jax()
    model = load(options.model, options.precision)

    embeddings, paths = np.empty((len(items), model.dimension), np.float32), list[str]()
    with atomic_write(output_file) as temporary, temporary.open("wb") as stream:
        for index, vectors in embed_items(model, items, options.flip, problems):
            embeddings[len(paths)] = vectors[0]
            paths.append(items[index].name)
        if not paths:
            raise create_decode_error(problems)
        np.savez(stream, embeddings=embeddings[: len(paths)], paths=np.array(paths))
    print(f"Wrote {len(paths)} embeddings of {model.dimension} values to {output_file}.")
    if problems:
        raise create_decode_error(problems)


if __name__ == "__main__":
    command.run(main)
