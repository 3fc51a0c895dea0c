"""Which file `preview` shows for a sample whose picture is met more than once."""

import pytest

from wdsprep.audit.originals import PictureSearch
from wdsprep.deriving.revisit import Finding
from wdsprep.errors import NotDamage
from wdsprep.records import MAIN, Earlier, Sample, SampleFile


def candidate(key, data, sha256=""):
    stored = Earlier(key, {}, {"sha256": sha256}, key, {}, Finding([], "" if sha256 else data.hex()))
    return Sample(key=f"photo-{key}", images={MAIN: SampleFile.of(data)}, earlier=stored)


def its_bytes(sample):
    return sample.images[MAIN].read()


def test_a_picture_with_no_digest_is_not_shown_if_two_files_may_be_it():
    search = PictureSearch(3, its_bytes)
    search.collect(iter([candidate("a", b"cat"), candidate("b", b"owl"), candidate("c", b"fox", sha256="f0")]))
    assert not search.is_over
    search.collect(iter([candidate("a", b"dog")]))
    files = search.files()
    assert [next(files), next(files)] == [("b", b"owl"), ("c", b"fox")]
    with pytest.raises(NotDamage, match="two images are named photo-a"):
        next(files)


def test_the_search_ends_when_digests_have_proved_all_pictures():
    search, candidates = (
        PictureSearch(1, its_bytes),
        iter([candidate("a", b"cat", sha256="ca"), candidate("a", b"later")]),
    )
    search.collect(candidates)
    assert search.is_over
    assert (dict(search.files()), len(list(candidates))) == ({"a": b"cat"}, 1)
