"""Workloads that decode and augment images."""

import os
import random
import tarfile
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

import jax_dataloader as jdl
from benchmarks import peers
from benchmarks.timing import Race, Timed
from benchmarks.workloads import ours, rng
from tests.media.pillow_recipes import rand_augment

CROP = jdl.vision.RandomResizedCrop(224, flip=True)


def write_photographs(root: Path, height: int, width: int, count: int) -> None:
    """Windows of a mosaic of two real photographs, so that a large one has their detail too."""
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    mosaic = np.tile(np.vstack([np.hstack([china, flower]), np.hstack([flower, china])]), (3, 3, 1))
    for i, (top, left) in enumerate(rng.integers(0, (854, 1280), (count, 2))):
        (root / str(i % 8)).mkdir(parents=True, exist_ok=True)
        window = Image.fromarray(mosaic[top : top + height, left : left + width])
        window.save(root / f"{i % 8}/{i}.jpg", quality=92)


class WithPillow:
    """What torchvision's ImageFolder, RandomResizedCrop and RandomHorizontalFlip do, and then
    RandAugment with `num_ops`."""

    def __init__(self, photos: jdl.vision.ImageFolder, num_ops: int = 0) -> None:
        self.num_ops = num_ops
        self.files, self.labels = photos.files, photos.labels

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        with Image.open(self.files[row]) as image:
            crop = CROP.crop(image.height, image.width, np.random.random(CROP.draws).tolist())
            top, left, bottom, right = crop.box
            image = image.crop((left, top, right, bottom)).resize((224, 224), Image.BILINEAR)
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if crop.flip else image
        for _ in range(self.num_ops):
            image = rand_augment(image, random.randrange(14), random.choice((1, -1)), 9)
        return np.array(image), self.labels[row]


def flax_recipe(photos: jdl.vision.ImageFolder) -> peers.Epoch:
    """The steps of Flax's ImageNet example, with a bilinear resize and no normalising."""
    import tensorflow as tf

    def load(path: Any, label: Any) -> Any:
        data = tf.io.read_file(path)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros((1, 0, 4)),
            min_object_covered=0.1,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([begin[:2], size[:2]], 0), 3)
        return tf.image.random_flip_left_right(tf.image.resize(image, (224, 224))), label

    rows = tf.data.Dataset.from_tensor_slices((photos.files, photos.labels)).shuffle(len(photos))
    return rows.map(load, tf.data.AUTOTUNE).batch(64).prefetch(tf.data.AUTOTUNE).as_numpy_iterator


def turboloader(photos: jdl.vision.ImageFolder, path: Path) -> peers.Epoch:
    import turboloader

    with tarfile.open(path, "w") as archive:
        for file in photos.files:
            archive.add(file, os.path.basename(file))
    options = {"image_size": 224, "output_format": "pytorch", "train_aug": True, "shuffle": True}
    return turboloader.DataLoader(str(path), 64, num_workers=2, **options).__iter__


def photographs(height: int, width: int, count: int, folder: Path) -> Race:
    write_photographs(folder / "photos", height, width, count)
    photos = jdl.vision.ImageFolder(folder / "photos")
    crops = photos.map(CROP, field="image")
    contenders = {
        "one core": jdl.DataLoader(crops, "jax", 64, True, num_workers=1).__iter__,
        **ours(crops, 64, num_workers=2),
        "Pillow": peers.torch_loader(
            WithPillow(photos), 64, num_workers=2, persistent_workers=True
        ),
        "tf.data": flax_recipe(photos),
        "turboloader": turboloader(photos, folder / "photos.tar"),
    }
    return Race(64, contenders, cut_after=30)


def augment(folder: Path) -> Race:
    write_photographs(folder, 375, 500, 2048)
    photos = jdl.vision.ImageFolder(folder)
    crops = photos.map(CROP, field="image").map(jdl.vision.RandAugment(), field="image")
    pillow = WithPillow(photos, num_ops=2)
    contenders = {
        **ours(crops, 64, num_workers=2),
        "Pillow": peers.torch_loader(pillow, 64, num_workers=2, persistent_workers=True),
    }
    return Race(64, contenders, cut_after=30)


def cifar(_: Path) -> Race:
    import tensorflow as tf

    def augment(image: Any, label: Any) -> Any:
        image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), (32, 32, 3))
        return tf.image.random_flip_left_right(image), label

    data = rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8), rng.integers(0, 10, 50_000)
    crops = jdl.as_dataset(data).map(jdl.vision.RandomCrop(32, padding=4, flip=True), field=0)
    rows = tf.data.Dataset.from_tensor_slices(data).shuffle(50_000).map(augment, tf.data.AUTOTUNE)
    theirs = rows.batch(128, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    return Race(128, {**ours(crops, 128), "tf.data": theirs.as_numpy_iterator})


def open_folder(folder: Path) -> Race:
    """Files per second, of 1.3 million empty ones."""
    for label in range(1000):
        (place := folder / f"n{label:08}").mkdir()
        (first := place / f"{place.name}_0.JPEG").touch()
        for i in range(1, 1300):
            os.link(first, f"{place}/{place.name}_{i}.JPEG")

    def walk(path: Any) -> list[str]:
        with os.scandir(path) as found:
            return [p for each in found for p in (walk(each) if each.is_dir() else [each.path])]

    def rate(fn: Any) -> float:
        start = perf_counter()
        return len(fn(folder)) / (perf_counter() - start)

    ways = {"floor": walk, "jdl": jdl.vision.ImageFolder}
    return Race(1, {name: Timed(partial(rate, fn)) for name, fn in ways.items()})


ALL = {
    "imagenet": partial(photographs, 375, 500, 2048),
    "photos": partial(photographs, 1200, 1600, 512),
    "augment": augment,
    "cifar": cifar,
    "open-folder": open_folder,
}
