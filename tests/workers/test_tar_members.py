"""The quick walk over a local tar file finds what tarfile finds."""

import io
import tarfile

from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import examples

STEMS = ["a", "é", "x" * 120, "deep/" * 22 + "b", "./c", "7 size=3", "line\n9 path=b", "日本" * 30]
MEMBERS = st.tuples(
    st.sampled_from(STEMS),
    st.sampled_from([0, 1, 512, 3584, 3585, 4096, 9000]),
    st.sampled_from([{}, {}, {"mtime": "1.5"}, {"comment": "c" * 5000}, {"uname": "u" * 3500}]),
)


@settings(max_examples=examples(40))
@given(
    st.lists(MEMBERS, min_size=1, max_size=6),
    st.sampled_from([1, 30]),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_members_are_those_of_tarfile(tmp_path_factory, members, times, format):
    path = tmp_path_factory.mktemp("tar") / "all.tar"
    with tarfile.open(path, "w", format=format) as archive:
        folder = tarfile.TarInfo("folder.d")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for i, (stem, size, headers) in enumerate(members * times):
            if format == tarfile.USTAR_FORMAT and len(stem.rpartition("/")[2].encode()) > 90:
                stem = "short"
            member = tarfile.TarInfo(f"{stem}{i}.bin")
            member.size, member.pax_headers = size, headers
            archive.addfile(member, io.BytesIO(bytes([i]) * size))
    with tarfile.open(path) as archive:
        expected = [
            {"__key__": each.name.removeprefix("./")[:-4], "bin": archive.extractfile(each).read()}
            for each in archive
            if each.isfile()
        ]
    collate = jdl.on_samples(list)
    assert list(jdl.DataLoader(jdl.FileDataset(path), "jax", 999, collate_fn=collate)) == [expected]
