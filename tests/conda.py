"""Programs from conda-forge. As a script: `python -m tests.conda FOLDER SPEC...`."""

import asyncio
import sys

import rattler


def install(folder, *specs):
    async def run():
        virtual = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=virtual)
        await rattler.install(records, folder, show_progress=False)

    asyncio.run(run())


if __name__ == "__main__":
    install(*sys.argv[1:])
