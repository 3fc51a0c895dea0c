"""What was read is what was planned."""

import os

import kit
import pytest

NO_VAE = {"vae": "none"}


def padded(ids):
    """All of one size, so that one tar's offsets fit another's."""
    return {name: data.ljust(4096, b"\0") if name.endswith("jpg") else data for name, data in kit.pairs(ids).items()}


def parquet(ids):
    return kit.parquet_bytes({"image": list(map(kit.jpeg, ids)), "text": kit.numbered(ids)}, row_group_size=2)


ARCHIVES = {
    "a.tar": lambda ids: kit.tar_bytes(padded(ids)),
    "a.zip": lambda ids: kit.zip_bytes(padded(ids), 0),
    "a.parquet": parquet,
}


@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["cp", "dd conv=notrunc"])
@pytest.mark.parametrize("name", ARCHIVES)
def test_a_file_that_is_overwritten_in_mid_read_fails_its_unit(tmp_path, encode, on_decoding, name, mode):
    make = ARCHIVES[name]
    source = kit.write(tmp_path / name, make(range(10, 30)))
    os.utime(source, (1e9, 1e9))

    def overwrite(_):
        with open(source, mode) as file:
            file.write(make(range(30, 50)))

    on_decoding([15], overwrite)
    fields = NO_VAE | {"image.keep": True}
    out = encode(source, fields, complete=False, batch_size=1, accept_damaged=True)
    assert ["changed while the job was running" in error for error in encode.result.failures.values()] == [True]
    assert kit.digests(out) == {}
    source.write_bytes(make(range(30, 50)))
    assert kit.captions(encode(source, fields, out)) == kit.numbered(range(30, 50))


def test_a_file_that_changes_on_its_server_within_one_answer_fails_its_unit(site, encode):
    old, new = (ARCHIVES["a.tar"](ids) for ids in (range(10, 20), range(20, 30)))
    urls = [site.add("0.tar", old), site.add("1.tar", old + bytes(512))]

    def mixed(request, data):
        site.files["1.tar"] = new + bytes(512)
        request.serve(data, sent=5 * 5632)
        request.wfile.write(site.files["1.tar"][5 * 5632 :])

    site.faults["1.tar"] = [mixed]
    out = encode(urls, NO_VAE, complete=False)
    assert "changed while" in encode.result.failures[urls[1]]
    assert kit.captions(encode(urls, NO_VAE, out)) == kit.numbered(range(10, 30))


def test_a_folder_that_is_moved_in_mid_read_is_not_taken_for_damaged(tmp_path, encode, on_decoding):
    folder, fields = kit.write_files(tmp_path / "a", kit.pairs(range(8))), NO_VAE | {"image.keep": True}
    on_decoding([4], lambda _: folder.exists() and folder.rename(tmp_path / "b"))
    out = encode(folder, fields, complete=False, batch_size=1, accept_damaged=True)
    assert kit.captions(encode(tmp_path / "b", fields, out)) == kit.numbered(range(8))
