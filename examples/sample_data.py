"""Write the small datasets that the manual's programs read into `data/`.

The photographs are scikit-learn's samples, by danielbuechele and vultilion on Flickr (CC BY 2.0). The
table is R. A. Fisher's irises, and the text is Python's own help. All else is made up.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import sklearn.datasets
import soundfile
from PIL import Image

from examples.algoperf_data import write_algoperf
from examples.robot_folder import made, write_reaching, write_video

PHOTOS = sorted(Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"))


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    made(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def table(data: Path) -> None:
    iris = sklearn.datasets.load_iris()
    lines = ["sepal_length,sepal_width,petal_length,petal_width,species"]
    for sizes, label in zip(iris.data, iris.target):
        lines.append(",".join([*map(str, sizes), iris.target_names[label]]))
    (data / "iris.csv").write_text("\n".join(lines) + "\n")


def photos(data: Path) -> None:
    for photo in PHOTOS:
        for i in range(8):
            shutil.copy(photo, made(data / f"photos/{photo.stem}/{i}.jpg"))


def flowers(data: Path) -> None:
    """The mask is the orange pixels, and the box lies around the large flower."""
    image = shutil.copy(PHOTOS[1], made(data / "flowers/0.jpg"))
    red, _, blue = np.moveaxis(np.asarray(Image.open(image), int), 2, 0)
    mask = np.zeros(red.shape, np.uint8)
    mask[80:365, 165:455] = (red > blue + 20)[80:365, 165:455]
    Image.fromarray(mask).save(data / "flowers/0.png")
    row = {"image": str(image), "mask": str(data / "flowers/0.png")}
    write_lines(data / "flowers.jsonl", [row | {"boxes": [[165, 80, 455, 365]], "labels": [1]}] * 4)


def web(data: Path) -> None:
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    prose = [text for text in paragraphs if len(text) > 150]
    for i in range(4):
        write_lines(data / f"web/{i}.jsonl", ({"text": text} for text in prose[i:200:4]))


def chats(data: Path) -> None:
    pairs = [
        ("What is two and two?", "Four."),
        ("Name a colour.", "Blue, or green."),
        ("Say hello.", "Hello!"),
        ("Which is the longest river in Africa?", "The Nile."),
    ]
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in pairs
    ]
    write_lines(data / "chats.jsonl", ({"messages": messages} for messages in turns))


def speech(data: Path) -> None:
    """Tones stand in for speech."""
    lines = ["file_name,seconds,text"]
    for i, (rate, seconds) in enumerate([(16_000, 1), (44_100, 2.5), (48_000, 1.5), (22_050, 3)]):
        time = np.arange(int(rate * seconds)) / rate
        samples = np.sin(900 * time) * np.sin((3 + i) * time) / 2
        soundfile.write(made(data / f"speech/{i}.flac"), samples, rate)
        lines.append(f"{i}.flac,{seconds},tone {i}")
    (data / "speech/metadata.csv").write_text("\n".join(lines) + "\n")


def videos(data: Path) -> None:
    """Each pans over a photograph."""
    for photo in PHOTOS:
        pixels = np.asarray(Image.open(photo))
        frames = (pixels[90:330, left : left + 320].copy() for left in range(0, 320, 4))
        write_video(data / f"videos/{photo.stem}/pan.mp4", frames)


def robot(data: Path) -> None:
    write_reaching(data / "robot", episodes=4)


def algoperf(data: Path) -> None:
    write_algoperf(data)


WRITERS = {
    each.__name__: each
    for each in (table, photos, flowers, web, chats, speech, videos, robot, algoperf)
}


def main() -> None:
    data = Path("data")
    if data.exists():
        raise SystemExit("There is a data/ here already. Run this in another folder.")
    data.mkdir()
    for write in WRITERS.values():
        write(data)
    print("Wrote", ", ".join(sorted(map(str, data.iterdir()))))


if __name__ == "__main__":
    main()
