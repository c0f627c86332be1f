"""Which frames a clip has: by rate, from equal parts, and several at once."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from jax_dataloader.video import CenterClip, EvenClips, RandomClip
from tests.media.files import all_frames, panning, video
from tests.support import assert_same_tree, examples, whole


@cache
def sample(codec="h264", times=None):
    data = video(panning(len(times) if times else 60), codec, times)
    return data, all_frames(data)


@settings(max_examples=examples(30))
@given(
    st.sampled_from(["h264", "h264 in Matroska"]),
    st.integers(1, 9),
    st.sampled_from([1, 2, 3, 5, 10]),
    st.integers(0, 999),
)
@example("h264", 1, 1, 610)
@example("h264", 4, 1, 1074)  # in the last millisecond
def test_a_rate_that_divides_the_videos_is_a_stride(codec, count, stride, seed):
    data, frames = sample(codec)
    room = max(59 - (count - 1) * stride, 0)
    early = 30 * 0.00101  # a time within a millisecond of a frame's is taken for it
    random_start = min(int(np.random.default_rng(seed).random() * (room + 1) + early), room)
    for kind, start in [(RandomClip, random_start), (CenterClip, room // 2)]:
        numbers = np.minimum(start + stride * np.arange(count), 59)
        clip = kind(count, fps=30 / stride, times=True)(data, np.random.default_rng(seed))
        assert_same_tree(clip["frames"], frames[numbers])
        np.testing.assert_allclose(clip["times"], numbers / 30, atol=1e-3)


def test_the_frame_that_is_shown_at_each_time():
    data, frames = sample(times=(0, 3, 30, 33, 60))
    clip = CenterClip(12, fps=5, times=True)(data)  # longer than the video
    numbers = [0, 1, 1, 1, 1, 2, 3, 3, 3, 3, 4, 4]
    assert_same_tree(clip["frames"], frames[numbers])
    np.testing.assert_allclose(clip["times"], np.array([0, 0.1, 1, 1.1, 2])[numbers])
    assert_same_tree(CenterClip(2)({"bytes": data, "start": 0.4, "end": 0.6}), frames[[1, 1]])
    assert_same_tree(CenterClip(3)({"bytes": data, "start": 0.4, "end": 1.5}), frames[1:4])


def test_one_frame_from_each_part():
    data, _ = sample()
    rng = np.random.default_rng(0)
    clip = RandomClip(20, stride=None, times=True)
    numbers = np.round([clip(data, rng)["times"] * 30 for _ in range(10)])
    assert (numbers // 3 == np.arange(20)).all() and len(np.unique(numbers)) > 55
    assert len(set(numbers[0] % 3)) == 3  # each part has a draw of its own


def test_the_draws_of_a_seed(backend):
    clips = jdl.as_dataset([sample()[0]] * 2).map(RandomClip(4, stride=None, times=True))
    batch = whole(clips, backend, generator=0)
    assert batch["frames"].shape == (2, 4, 64, 96, 3)
    assert np.round(batch["times"] * 30).tolist() == [[1, 28, 37, 59], [1, 21, 33, 47]]


def test_even_clips(backend):
    data, frames = sample()
    expected = frames[[[0, 3], [28, 31], [56, 59]]]
    for clips in (EvenClips(3, 2, stride=3), EvenClips(3, 2, fps=10)):
        assert_same_tree(whole(jdl.as_dataset([data]).map(clips), backend), expected[None])
    assert_same_tree(EvenClips(3, 2, stride=3)(list(frames)), expected)
    assert_same_tree(EvenClips(1, 2, stride=3)(data), expected[1:2])
    assert_same_tree(EvenClips(2, 2, stride=99)(data), frames[[[0, 59], [0, 59]]])
    crop = jdl.vision.CenterCrop(32)
    cropped = EvenClips(3, 2, stride=3, crop=crop)(data)
    assert_same_tree(cropped, np.stack([crop(clip) for clip in expected]))


@pytest.mark.parametrize("codec", ["h264", "h264 in Matroska", "vp9", "mpeg4 in AVI"])
def test_even_clips_decode_no_packet_twice(codec, monkeypatch):
    from jax_dataloader._codecs.video.clips import _Run

    fed = []
    feed = _Run.feed
    monkeypatch.setattr(
        _Run, "feed", lambda run, packets: fed.extend(p.pts for p in packets) or feed(run, packets)
    )
    data, frames = sample(codec)
    assert_same_tree(EvenClips(3, 4)(data), frames[np.add.outer([0, 28, 56], range(4))])
    assert 12 <= len(fed) == len(set(fed)) < 40


def test_mistakes():
    with pytest.raises(ValueError, match="either stride or fps"):
        RandomClip(4, stride=2, fps=5)
    for fps in (0, -1, float("nan"), "5", True):
        with pytest.raises(ValueError, match="fps must be a positive number"):
            CenterClip(4, fps=fps)
    with pytest.raises(TypeError, match="stride must be an integer"):
        EvenClips(2, 4, stride=None)
    with pytest.raises(ValueError, match="A list of frames has no times"):
        CenterClip(2, fps=5)(panning(3))
