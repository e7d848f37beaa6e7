"""A user's model in shardscore, beside the ways in which it is run without.

    python -m benchmarks.own_models digits   a small CNN, beside Keras's `predict`
    python -m benchmarks.own_models fleet    the same on two workers, beside Dask
    python -m benchmarks.own_models heavy    a large model on JPEG files, beside a bare loop

The networks are untrained, which does not change their speed. Every contestant has loaded its model
and run once before it is timed. shardscore's times are for whole jobs, with outputs and report.
"""

import argparse
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import shardscore
from benchmarks import common
from shardscore.models.compute import machine
from shardscore.models.compute.resources import Resources
from shardscore.models.own.forms import load_model
from shardscore.models.own.reference import form_of

SCALE = 1 / 255
DIGITS: dict[str, Any] = {"input_scale": SCALE, "classes": range(10)}
"""An untrained network's outputs would otherwise be in doubt."""


def save_digits_cnn() -> str:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    stack: list[Any] = [layers.Input((28, 28, 1))]
    for filters in (8, 16):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, "softmax")]).save("cnn.keras")
    return os.path.abspath("cnn.keras")


@cache
def keras_model(path: str) -> Any:
    import keras

    return keras.saving.load_model(path)


def predict(pixels: Any, path: str, batch_size: int | None = None) -> Any:
    pictures = pixels.reshape(-1, 28, 28, 1) * np.float32(SCALE)
    return keras_model(path).predict(pictures, batch_size, verbose=0).argmax(axis=1)


def digit_rows(count: int) -> tuple[Any, Any]:
    data = common.mnist()
    return np.resize(data.train, (count, 784)), np.resize(data.train_labels, count)


def race(contestants: dict[str, Any], rows: int, rounds: int) -> None:
    """The contestants take turns. The first is the one that the others are measured against."""
    times = [[common.timed(run)[0] for run in contestants.values()] for _ in range(rounds + 1)]
    best = np.min(times[1:], axis=0)
    common.print_row("", "rows a second", "relative speed")
    for name, seconds in zip(contestants, best, strict=True):
        common.print_row(name, f"{rows / seconds:,.0f}", float(best[0] / seconds))


def digits(rows: int, rounds: int, model: str | None) -> None:
    path, test = model or save_digits_cnn(), digit_rows(rows)
    contestants = {
        "`model.predict`": lambda: predict(test[0], path),
        "`model.predict`, batches of 256": lambda: predict(test[0], path, 256),
        "`shardscore.run`": lambda: shardscore.run(test=test, model_from=path, **DIGITS),
    }
    race(contestants, rows, rounds)


def fleet(rows: int, rounds: int, model: str | None) -> None:
    import dask.array
    from dask.distributed import Client

    from benchmarks.own_models import predict  # Under the name by which Dask's workers find it.
    from tests.harness import Cluster

    path, test = model or save_digits_cnn(), digit_rows(rows)
    with (
        Cluster(Path.cwd()) as cluster,
        Client(
            n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
        ) as client,
    ):
        cluster.fleet(2)
        pixels = client.persist(dask.array.from_array(test[0], chunks=(-(-rows // 8), -1)))
        classes = pixels.map_blocks(predict, path, drop_axis=1, meta=np.empty(0, np.int64))
        options = {"test": test, "model_from": path, **DIGITS}
        contestants = {
            "Dask with `model.predict`": classes.compute,
            "`shardscore.submit`": lambda: cluster.submit(**options).wait(),
        }
        race(contestants, rows, rounds)


def heavy(rows: int, rounds: int, model: str | None) -> None:
    if model is None:
        import keras

        keras.applications.ResNet50(weights=None).save(model := "resnet50.keras")
    form = form_of(model)
    assert form
    bare = load_model(form, model, model, Resources(machine.threads()), ())
    random = np.random.default_rng(0)
    Path("pictures").mkdir()
    for at in range(rows):
        coarse = Image.fromarray(random.integers(256, size=(40, 50, 3), dtype=np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(f"pictures/{at:05}.jpg")
    batch = random.random((16, *bare.inputs[0].shape[1:]), np.float32)
    contestants = {
        "a bare loop over ready batches": lambda: [bare.run([batch]) for _ in range(rows // 16)],
        "`shardscore.run` on 500x375 JPEG files": lambda: shardscore.run(
            test="pictures", model_from=model, input_scale=SCALE
        ),
    }
    race(contestants, rows, rounds)


def main() -> None:
    races = {"digits": (digits, 120_000), "fleet": (fleet, 120_000), "heavy": (heavy, 1024)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("race", choices=races)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--model", type=os.path.abspath, help="a model file of your own")
    arguments = parser.parse_args()
    run, rows = races[arguments.race]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run(arguments.rows or rows, arguments.rounds, arguments.model)


if __name__ == "__main__":
    main()
