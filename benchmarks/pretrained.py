"""Scores the default model on the test identities of datasets, or fits its metric on synthetic people."""

import argparse
import statistics
from collections.abc import Mapping

import numpy as np

import hos_jax
from hos_jax.config import DataConfig
from hos_jax.data.dataset import detect_layout, read_dataset
from hos_jax.data.drawing import draw_person, sample_person
from hos_jax.inference import pretrained
from hos_jax.inference.model import Model
from ish_jax.encoders import vit
from ish_jax.io.text import format_table

# These values were chosen on the training identities of WARD's trial 1, and checked on those of MSRS.
IDENTITY_COUNT, CHANNEL_COUNT = 250, 128
COLUMN_DEVIATION = 0.22  # of the Gaussian column weights, as a fraction of the width; the sides are mostly background
ROW_WEIGHTS = (0.6, 1, 1, 1, 1, 1, 1, 0.8, 0.5)
ROW_MEAN_FRACTION = 0.8  # how much of an image's mean row, which holds most of its camera's offset, is subtracted
SHRINKAGE = 2.0  # what is added to the within-identity variances before whitening, as a multiple of their mean


def fit_constants(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the content of pretrained.npz. See `create_pretrained_model`."""
    config = pretrained.create_pretrained_config().model
    row_count, column_count = config.height // vit.PATCH_SIZE, config.width // vit.PATCH_SIZE
    positions = vit.convert_weights(weights, row_count, column_count, 1)["stem"]["positions"]
    column_weights = np.exp(-0.5 * (((np.arange(column_count) + 0.5) / column_count - 0.5) / COLUMN_DEVIATION) ** 2)
    constants = {
        "positions": positions,
        "column_weights": column_weights / column_weights.mean(),
        "mean": np.zeros_like(positions[:, 0]),
        "row_kernel": np.eye(row_count),
        "channel_kernel": np.eye(positions.shape[-1]),
    }
    stored = pretrained.create_pretrained_model(weights, constants)
    images = []
    for identity in range(IDENTITY_COUNT):
        rng = np.random.default_rng([7, identity])
        person = sample_person(rng)
        images += [draw_person(person, infrared, rng) for infrared in (False, False, True, True)]
    # A square identity kernel keeps the class token's share of the norm, as the final model's input has it.
    stored.variables["projection"]["kernel"] = np.eye((1 + row_count) * positions.shape[-1], dtype=np.float32)
    embeddings = Model(stored, "float32").embed(images, "visible", flip=False)
    rows = embeddings.reshape(IDENTITY_COUNT, 4, 1 + row_count, -1)[:, :, 1:].astype(np.float64)

    mean, centring = rows.mean((0, 1)), np.eye(row_count) - ROW_MEAN_FRACTION / row_count
    centred = centring @ (rows - mean)
    variances, axes = np.linalg.eigh(compute_scatter(centred - centred.mean(1, keepdims=True)))
    whitening = axes * (variances + SHRINKAGE * variances.mean()) ** -0.5
    kernel = whitening @ np.linalg.eigh(compute_scatter(centred @ whitening))[1][:, -CHANNEL_COUNT:]
    constants |= {"mean": mean, "row_kernel": centring * ROW_WEIGHTS, "channel_kernel": kernel / np.abs(kernel).max()}
    return {name: value.astype(np.float16) for name, value in constants.items()}


def compute_scatter(vectors: np.ndarray) -> np.ndarray:
    """Returns the sum of the outer products, (C, C), of `vectors`, (..., C)."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    return flat.T @ flat


def score_dataset(model: Model, root: str, trial: int, split: str, embeddings: dict[object, np.ndarray]) -> list[float]:
    """Returns Rank-1 and mAP from visible to infrared, then the reverse. `embeddings` caches vectors by path."""
    table = read_dataset(DataConfig(layout=detect_layout(root), root=root, trial=trial)).table
    sides, indices = [], table.get_indices(split)
    for modality, selected in ("visible", ~table.infrared[indices]), ("infrared", table.infrared[indices]):
        paths = table.path[indices[selected]]
        missing = [path for path in paths if path not in embeddings]
        embeddings.update(zip(missing, model.embed(missing, modality), strict=True))
        sides.append((np.stack([embeddings[path] for path in paths]), table.identity[indices[selected]]))
    values = []
    for (queries, query_identities), (gallery, gallery_identities) in sides, sides[::-1]:
        scores = hos_jax.score(-queries @ gallery.T, query_identities, gallery_identities)
        values += [100 * scores.cmc[0], 100 * scores.mAP]
    return values


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="PATH", help="manifests with splits, or RegDB's layout")
    parser.add_argument("--trials", type=int, default=1, help="how many trials each dataset has")
    parser.add_argument("--split", default="test", choices=("train", "test"))
    parser.add_argument("--fit", metavar="FILE.npz", help="fit the metric, and write it to this file")
    options = parser.parse_args()
    if options.fit:
        np.savez(options.fit, **fit_constants(pretrained.download_backbone(pretrained.create_pretrained_config())))  # type: ignore[arg-type]
        return
    model, embeddings = hos_jax.load(), dict[object, np.ndarray]()
    rows = [
        [f"{root}, {trial}", *score_dataset(model, root, trial, options.split, embeddings)]
        for root in options.datasets
        for trial in range(1, options.trials + 1)
    ]
    rows.append(["Mean", *map(statistics.fmean, list(zip(*rows, strict=True))[1:])])
    headers = ["Dataset", "Rank-1, visible to infrared", "mAP", "Rank-1, infrared to visible", "mAP"]
    print(format_table(rows, headers, "markdown", ".1f"))


if __name__ == "__main__":
    main()
