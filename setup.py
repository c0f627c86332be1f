"""Package metadata comes from settings.ini."""

import re
from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

settings = ConfigParser(default_section="")
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
project, extras = settings["DEFAULT"], settings["extras"]


def requirements(extra: str) -> list[str]:
    """Expand references to other extras here: on PyPI our name belongs to another package."""
    found = []
    for item in extras[extra].split():
        if own := re.fullmatch(r"jax-dataloader\[(.+)\]", item):
            found += [each for name in own[1].split(",") for each in requirements(name)]
        else:
            found.append(item)
    return found


setup(
    version=project["version"],
    author=project["author"],
    python_requires=f">={project['min_python']}",
    install_requires=project["requirements"].split(),
    extras_require={name: requirements(name) for name in extras},
    packages=find_packages(include=["jax_dataloader*"]),
    package_data={"jax_dataloader": ["py.typed"]},
)
