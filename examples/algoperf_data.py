"""Small made-up data in the layouts of the six datasets of MLCommons' AlgoPerf."""

from pathlib import Path

import numpy as np

WORDS = {"THE": "die", "SMALL": "kleine", "CAT": "Katze", "SLEEPS": "schläft", "TODAY": "heute"}


def write_imagenet(root: Path, rng: np.random.Generator) -> None:
    from PIL import Image

    for synset in "n01440764", "n01443537":
        (root / "train" / synset).mkdir(parents=True)
        for number in range(4):
            coarse = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
            coarse.resize((500, 375)).save(root / "train" / synset / f"{synset}_{number}.JPEG")


def write_criteo(root: Path, rng: np.random.Generator) -> None:
    """A label, 13 counts and 26 codes, with gaps, and no header."""
    for day in range(2):
        lines = []
        for _ in range(64):
            counts = [str(count) for count in rng.integers(-1, 500, 13)]
            codes = [f"{code:08x}" for code in rng.integers(2**32, size=26)]
            cells = [cell if rng.random() > 0.1 else "" for cell in counts + codes]
            lines.append("\t".join([str(rng.integers(2)), *cells]) + "\n")
        (root / f"day_{day}").write_text("".join(lines))


def write_fastmri(root: Path, rng: np.random.Generator) -> None:
    """A file for each volume, with its slices' k-space and their central 320 x 320 pixels."""
    import h5py

    (root / "knee_singlecoil_train").mkdir()
    for number, width in enumerate([368, 372]):
        images = rng.random((2, 640, width), np.float32)
        kspace = np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho")
        left = (width - 320) // 2
        with h5py.File(root / f"knee_singlecoil_train/file100000{number}.h5", "w") as file:
            file["kspace"] = np.fft.fftshift(kspace, (1, 2)).astype(np.complex64)
            file["reconstruction_esc"] = images[:, 160:480, left : left + 320]
            file.attrs["max"] = images.max()


def write_librispeech(root: Path, rng: np.random.Generator) -> None:
    """A folder for each speaker and chapter, with FLAC files and one file of transcripts."""
    import soundfile

    for speaker, chapter in (19, 198), (26, 495):
        folder = root / f"train-clean-100/{speaker}/{chapter}"
        folder.mkdir(parents=True)
        lines = []
        for number in range(2):
            name = f"{speaker}-{chapter}-{number:04}"
            tone = np.sin(np.arange(rng.integers(16_000, 48_000)) * rng.uniform(0.05, 0.2))
            soundfile.write(folder / f"{name}.flac", tone / 2, 16_000)
            lines.append(f"{name} {' '.join(rng.choice(list(WORDS), 4))}\n")
        (folder / f"{speaker}-{chapter}.trans.txt").write_text("".join(lines))


def write_ogbg(root: Path, rng: np.random.Generator) -> None:
    """The nodes and edges of all graphs, end to end, in CSV files with no header."""
    nodes = rng.integers(10, 40, 100)
    edges = [(node, rng.integers(node)) for count in nodes for node in range(1, count)]
    tables = {
        "num-node-list": nodes,
        "num-edge-list": nodes - 1,
        "node-feat": rng.integers(5, size=(nodes.sum(), 9)),
        "edge": edges,
        "edge-feat": rng.integers(3, size=(len(edges), 3)),
        "graph-label": rng.choice(["0", "1", ""], (len(nodes), 128)),
    }
    (root / "raw").mkdir()
    for name, table in tables.items():
        np.savetxt(root / f"raw/{name}.csv.gz", table, fmt="%s", delimiter=",")


def write_wmt(root: Path, rng: np.random.Generator) -> None:
    """Two files whose lines are translations of each other."""
    sentences = [rng.choice(list(WORDS), rng.integers(3, 30)) for _ in range(200)]
    english = [" ".join(words).lower() + "\n" for words in sentences]
    german = [" ".join(WORDS[word] for word in words) + "\n" for words in sentences]
    (root / "train.en").write_text("".join(english), "utf-8")
    (root / "train.de").write_text("".join(german), "utf-8")


def write_algoperf(root: Path) -> None:
    writers = {
        "imagenet": write_imagenet,
        "criteo": write_criteo,
        "fastmri": write_fastmri,
        "LibriSpeech": write_librispeech,
        "ogbg_molpcba": write_ogbg,
        "wmt": write_wmt,
    }
    for name, write in writers.items():
        (root / name).mkdir(exist_ok=True)
        write(root / name, np.random.default_rng(0))
