"""Feed bucketed speech of mixed rates to Whisper's feature extractor."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from transformers import WhisperFeatureExtractor

import jax_dataloader as jdl

SECONDS = [4, 8, 16, 30]  # the buckets' boundaries


def write_tones(folder: Path) -> None:
    """Stand-ins for speech: one tone, at many lengths and rates."""
    rng = np.random.default_rng(0)
    lines = ["file_name,seconds,text"]
    for i in range(64):
        rate = int(rng.choice([8000, 16_000, 44_100, 48_000]))
        time = np.arange(int(rate * min(rng.lognormal(1.6, 0.6), 29))) / rate
        soundfile.write(folder / f"{i}.flac", np.sin(2 * np.pi * 440 * time) / 2, rate)
        lines.append(f"{i}.flac,{len(time) / rate},Recording {i}")
    (folder / "metadata.csv").write_text("\n".join(lines))


def make_loader(folder: Path) -> jdl.DataLoader:
    extractor = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    rate = extractor.sampling_rate

    def features(batch: dict[str, Any]) -> dict[str, Any]:
        found = extractor(list(batch["audio"]), sampling_rate=rate, padding="longest")
        return {"features": np.stack(found["input_features"]), "text": batch["text"]}

    sounds = jdl.audio.AudioFolder(folder, metadata="metadata.csv")
    speech = sounds.map(jdl.audio.Decode(rate), field="audio")
    sampler = jdl.BucketBatchSampler("seconds", batch_size=4, boundaries=SECONDS)
    pad = jdl.PadCollate(shapes={"audio": ([rate * seconds for seconds in SECONDS],)})
    collate = jdl.Compose(pad, jdl.on_batch(features))
    return jdl.DataLoader(speech, batch_sampler=sampler, collate_fn=collate, num_workers=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "with a metadata.csv of file_name, seconds and text; default: made-up tones"
    parser.add_argument("folder", nargs="?", type=Path, help=about)
    args = parser.parse_args()
    rows: Counter[tuple[int, ...]] = Counter()
    loudest = set()
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            write_tones(Path(scratch))
        for batch in make_loader(args.folder or Path(scratch)):
            rows[batch["features"].shape[1:]] += len(batch["text"])
            loudest.update(batch["features"].mean(2).argmax(1).tolist())
    for shape, count in sorted(rows.items()):
        print(f"Features of {shape}: {count} recordings")
    print(f"Loudest mel bands: {sorted(loudest)}")


if __name__ == "__main__":
    main()
