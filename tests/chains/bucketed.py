"""Rows of unequal length, and their buckets."""

import numpy as np

import jax_dataloader as jdl

BOUNDARIES = [4, 8, 16, 32]


PAD = jdl.PadCollate(buckets=BOUNDARIES)


def rows(count, start=0, scale=6):
    lengths = (
        np.random.default_rng(start).lognormal(np.log(scale), 0.7, count).clip(1, 32).astype(int)
    )
    return [{"id": start + i, "tokens": [1] * n} for i, n in enumerate(lengths)]


def sampler(hosts=1, by="tokens", **options):
    return jdl.BucketBatchSampler(by, max_tokens=512 // hosts, boundaries=BOUNDARIES, **options)
