"""Folders that TFDS itself prepares, with no network."""

import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.disable_progress_bar()


def prepare(folder, features, splits, file_format="tfrecord", shards=3, ordered=True):
    return tfds.dataset_builders.store_as_tfds_dataset(
        "made_up",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {name: list(enumerate(rows)) for name, rows in splits.items()},
        data_dir=folder,
        file_format=file_format,
        disable_shuffling=ordered,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards),
    )
