"""The inputs, commands and calls that `benchmarks.commands` times. Paths are relative to its scratch directory."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hos_jax
import ish_jax
from ish_jax.io.text import write_csv

IDENTITY_COUNT, FRAME_COUNT, FIRST_IDENTITY = 50, 4, 20_000  # at scale 1
TRAINING_STEPS = 10
QUERY = f"people/visible/{FIRST_IDENTITY}"


class Job(NamedTuple):
    """A command, its equivalent Python call, or both.

    Attributes:
        command_line: What follows `python -m`, or "" if there is only a call.
        call: The call.
        requires: The name of the job whose output this one reads.
        setup: Writes the inputs that only this job reads.
    """

    command_line: str
    call: Callable[[], object] | None = None
    requires: str = ""
    setup: Callable[[], object] = lambda: None


def write_inputs(scale: int) -> None:
    """Writes `IDENTITY_COUNT * scale` synthetic identities, a manifest of their tracks, and files of point sets."""
    hos_jax.draw_people("people", IDENTITY_COUNT * scale, FRAME_COUNT, first=FIRST_IDENTITY)
    paths = sorted(Path("people").glob("*/*/*.jpg"))
    with open("tracks.csv", "w", newline="") as file:
        rows = ([path.as_posix(), path.parts[1], path.parts[1], path.parts[2]] for path in paths)
        write_csv(file, [["path", "modality", "camera", "track"], *rows])
    rng = np.random.default_rng(scale)
    centres = rng.normal(size=(20, 1, 128))
    for name, set_count in (("train", 100 * scale), ("gallery", 1000 * scale), ("queries", 100 * scale)):
        labels = rng.integers(20, size=set_count)
        points = centres[labels] + 3 * rng.normal(size=(set_count, 12, 128))
        np.savez(name, points=points.astype(np.float32), label=labels)


def create_jobs(scale: int) -> dict[str, Job]:
    """Returns the jobs by name, but for those whose optional dependency is not installed."""
    jobs = _create_training_jobs(scale) | _create_model_jobs(scale) | _create_search_jobs() | _create_ish_jobs(scale)
    dependencies = {"crop": "av", "convert": "torch", "int8": "openvino", "prepare": "tensorflow_datasets"}
    missing = [word for word, package in dependencies.items() if not importlib.util.find_spec(package)]
    return {name: job for name, job in jobs.items() if not any(word in name for word in missing)}


def _get_overrides(root: str) -> list[str]:
    return ["--config.data.layout=custom", f"--config.data.root={root}", f"--config.max_steps={TRAINING_STEPS}"]


def _list_images(modality: str) -> list[Path]:
    return sorted(Path("people", modality).glob("*/*.jpg"))


def _create_training_jobs(scale: int) -> dict[str, Job]:
    def write_video() -> None:
        from benchmarks import footage

        footage.write_inputs(footage.read_images(None), footage.BOXES_SECONDS * scale)

    def create_training_job(root: str) -> Job:
        return Job(
            f"hos_jax.train --config=demo {' '.join(_get_overrides(root))} --workdir=command_{root}",
            lambda: hos_jax.fit(hos_jax.load_config("demo", _get_overrides(root)), f"call_{root}"),
        )

    config, identity_count = f"--config=demo {' '.join(_get_overrides('people'))}", IDENTITY_COUNT * scale
    return {
        "crop": Job("hos_jax.crop --out=crops --modality=visible --boxes=boxes.txt video.mp4", setup=write_video),
        "draw": Job(
            f"hos_jax.draw --out=command_drawings --people={identity_count}",
            lambda: hos_jax.draw_people("call_drawings", identity_count),
        ),
        "check": Job("hos_jax.check people"),
        "prepare": Job(f"hos_jax.prepare {config} --out=prepared"),
        "train": create_training_job("people"),
        "train on tracks": create_training_job("tracks.csv"),
        "table": Job(f"hos_jax.table {config} --seeds=0,1 --workdir=tables"),
    }


def _create_model_jobs(scale: int) -> dict[str, Job]:
    """The input of `export` is the model, which has one size. That of `convert` grows in its identities."""

    def write_checkpoint() -> None:
        import torch

        from benchmarks.pytorch_hos import HOSNet

        torch.save({"net": HOSNet(206 * scale).state_dict()}, "checkpoint.t")

    def create_embedding_job(precision: str) -> Job:
        return Job(
            f"hos_jax.embed --model=run --precision={precision} --modality=visible --out=vectors.npz people/visible",
            lambda: hos_jax.load("run", precision).embed(_list_images("visible"), "visible"),
        )

    def score_distances() -> object:
        identities = np.arange(IDENTITY_COUNT * scale).repeat(FRAME_COUNT)
        return hos_jax.score(np.random.default_rng(0).random((len(identities),) * 2), identities, identities)

    return {
        "evaluate": Job("hos_jax.evaluate --model=run --data=people --out=results.json"),
        "evaluate, re-ranked": Job("hos_jax.evaluate --model=run --data=people --rerank=k-reciprocal --out=k.json"),
        "score": Job("", score_distances),
        "report": Job(
            "hos_jax.report --model=run --data=people --out=report.html",
            lambda: hos_jax.report_html(
                hos_jax.load("run"), data=hos_jax.load_config("demo", _get_overrides("people")).data
            ),
        ),
        "embed": create_embedding_job("auto"),
        "embed, int8": create_embedding_job("int8"),
        "export": Job(
            "hos_jax.export --model=run --out=command_export",
            lambda: hos_jax.export_model(hos_jax.load("run"), "call_export"),
        ),
        "export, int8": Job("hos_jax.export --model=run --out=int8_export --precision=int8"),
        "convert": Job("hos_jax.convert checkpoint.t --out=converted", setup=write_checkpoint),
    }


def _create_search_jobs() -> dict[str, Job]:
    def add_and_search(gallery: hos_jax.Gallery | hos_jax.TrackletGallery, *paths: str) -> list:
        with gallery:
            gallery.add(paths)
            return gallery.search(QUERY)

    def search_index() -> list:
        return add_and_search(hos_jax.Gallery(hos_jax.load("run"), "images.index"))

    search = f"hos_jax.search --model=run --query={QUERY}"
    return {
        "search, new index": Job(
            f"{search} --gallery=people/infrared --index=images.index",
            lambda: add_and_search(hos_jax.Gallery(hos_jax.load("run")), "people/infrared"),
        ),
        "search, stored index": Job(f"{search} --index=images.index", search_index, "search, new index"),
        "search, picture": Job(
            f"{search} --index=images.index --picture=ranks.png",
            lambda: hos_jax.ranked_picture(search_index()),
            "search, new index",
        ),
        "search, removal": Job(
            f"hos_jax.search --model=run --index=images.index --remove=people/infrared/{FIRST_IDENTITY}",
            requires="search, new index",
        ),
        "search, new tracklets": Job(
            f"{search} --gallery=people/infrared --tracklets --data=people",
            lambda: add_and_search(hos_jax.TrackletGallery(hos_jax.load("run"), data="people"), "people/infrared"),
        ),
        "search, pretrained": Job(
            f"hos_jax.search --query={QUERY} --gallery=people/infrared",
            lambda: add_and_search(hos_jax.Gallery(hos_jax.load()), "people/infrared"),
            setup=hos_jax.load,
        ),
        "calibrate": Job(  # last, because later searches would apply its thresholds
            "hos_jax.calibrate --model=run --data=people",
            lambda: hos_jax.calibrate_threshold(hos_jax.load("run"), "people"),
        ),
    }


def _create_ish_jobs(scale: int) -> dict[str, Job]:
    def fit_hasher() -> object:
        training = ish_jax.read_sets("train.npz")
        return ish_jax.SetHasher().fit(training.sets, np.array(training.labels))

    def index_sets() -> None:
        sets = ish_jax.read_sets("gallery.npz").sets
        ish_jax.SetIndex(ish_jax.SetHasher.load("hasher.npz")).add(sets, range(len(sets)))

    def search_sets() -> object:
        index = ish_jax.SetIndex.load("codes.npz", ish_jax.SetHasher.load("hasher.npz"))
        return index.search(ish_jax.read_sets("queries.npz").sets)

    def score_codes() -> object:
        hasher = ish_jax.SetHasher.load("hasher.npz")
        queries, database = ish_jax.read_sets("queries.npz"), ish_jax.read_sets("gallery.npz")
        codes = hasher.encode(queries.sets, "query"), hasher.encode(database.sets, "database")
        return ish_jax.score(*codes, np.array(queries.labels), np.array(database.labels))

    sizes = f"--config.data.train_sets={20 * scale} --config.data.database_sets={50 * scale} --config.seeds=1"
    return {
        "ISH fit": Job("ish_jax.fit train.npz --out=hasher.npz", fit_hasher),
        "ISH index": Job("ish_jax.index gallery.npz --model=hasher.npz --index=codes.npz", index_sets, "ISH fit"),
        "ISH search": Job("ish_jax.search queries.npz --model=hasher.npz --index=codes.npz", search_sets, "ISH index"),
        "ISH evaluate": Job("ish_jax.evaluate queries.npz gallery.npz --model=hasher.npz", score_codes, "ISH fit"),
        "ISH fit, images": Job("ish_jax.fit people/visible --out=image_hasher.npz"),
        "ISH image features": Job("", lambda: ish_jax.image_features(_list_images("visible"))),
        "ISH train": Job(f"ish_jax.train --config=digits {sizes} --workdir=digits"),
    }
