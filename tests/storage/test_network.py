import kit
import pytest
import servers

import wdsprep
from wdsprep import UsageError

DATA = kit.tar_bytes(kit.pairs(range(12)))
NO_VAE = {"vae": "none", "image.keep": True}


@pytest.fixture
def begun(site, encode):
    """A job whose second tar is still to do, and will be requested exactly once more if all goes well."""
    site.add("0.tar", DATA), site.add("1.tar", DATA)
    source = f"{site.url}/{{0..1}}.tar"
    out = encode(source, NO_VAE, part=(0, 2))
    site.log.clear()
    return source, out


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        ([servers.cut(5000), servers.cut(7000)], [None, "bytes=5000-", "bytes=12000-"]),
        ([servers.status(502)], [None, None]),
        ([servers.stall], [None, "bytes=3000-"]),
        ([servers.cut(5000), servers.cut(None, ranges=False)], [None, "bytes=5000-"]),
    ],
    ids=["cut twice", "502", "stall", "range answered with 200"],
)
def test_a_broken_stream_resumes_at_its_offset(site, begun, encode, monkeypatch, faults, ranges):
    monkeypatch.setenv("WDSPREP_NETWORK_TIMEOUT", "2")
    source, out = begun
    site.faults["1.tar"] = list(faults)
    encode(source, NO_VAE, out)
    assert [hit.range for hit in site.hits("1.tar")] == ranges
    assert kit.digests(out) == kit.digests(encode(source, NO_VAE))


def test_bytes_of_two_versions_are_never_mixed(site, begun, encode):
    def replaced(request, data):
        site.files["1.tar"] = DATA.replace(b"caption", b"CAPTION")
        request.serve(data, sent=9000)

    site.faults["1.tar"] = [replaced]
    encode(begun[0], NO_VAE, begun[1], complete=False)
    assert "changed while" in encode.result.failures[f"{site.url}/1.tar"]
    assert kit.captions(encode(begun[0], NO_VAE, begun[1]))[12:] == [f"CAPTION {i}" for i in range(12)]


def test_retry_after_is_honoured(site, begun, encode):
    site.faults["1.tar"] = [servers.status(429, Retry_After=1)]
    encode(begun[0], NO_VAE, begun[1])
    first, second = site.hits("1.tar")
    assert second.at - first.at >= 1


def test_a_missing_shard_fails_alone_and_signatures_stay_out_of_the_output(site, tmp_path, cli):
    site.add("0.tar", DATA), site.add("2.tar", DATA)
    source = site.url.replace("://", "://me:s3cret@") + "/{0..2}.tar?signature=s3cret"
    flags = ["--out", tmp_path / "out", "--vae", "none"]
    run = cli("encode", source, *flags, status=1)
    assert f"{site.url}/1.tar: the server answers 404" in run.out
    assert b"s3cret" not in kit.everything_in(tmp_path / "out") + (run.out + run.err).encode()
    site.add("1.tar", DATA)
    cli("encode", source.replace("s3cret", "renewed"), *flags)
    assert kit.manifest(tmp_path / "out")["samples"] == 36


def test_a_wrong_url_is_an_early_error(site, encode):
    with pytest.raises(UsageError, match="404.*check the URL"):
        encode(f"{site.url}/{{0..3}}.tar")


def test_a_pipe_that_fails_fails_its_unit_and_keeps_its_token(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = encode([f"pipe:TOKEN=s3cret cat {source}/000.tar", f"pipe:cat {source}/001.tar; exit 3"], complete=False)
    assert "status 3" in encode.result.failures[f"pipe:{source}/001.tar"]
    assert kit.captions(out) == kit.numbered([0, 1])
    assert b"s3cret" not in kit.everything_in(out)


def test_a_list_of_shards_never_runs_a_command(tmp_path, encode):
    with pytest.raises(UsageError, match="only the command line"):
        encode(kit.write(tmp_path / "list.txt", f"pipe:touch {tmp_path}/ran"))
    assert not (tmp_path / "ran").exists()


def test_the_hub_is_listed_once_and_read_at_one_commit_with_the_token(hub, encode, tmp_path):
    kit.write(tmp_path / "token", "hf_allowed")
    hub.gated = True
    files = {f"{n:02d}.tar": kit.tar_bytes(kit.pairs([n])) for n in range(25)}
    commit = hub.commit(files)

    def main_moves_on(request, data):
        hub.commit(dict.fromkeys(files, DATA))
        request.serve(data, sent=600)

    hub.faults["03.tar"] = [main_moves_on]
    hub.faults["api/datasets/own/name/revision/main"] = [servers.status(429, Retry_After=0)]
    out = encode("hf://datasets/own/name/{00..24}.tar", NO_VAE, workers=3)
    assert kit.captions(out) == kit.numbered(range(25))
    assert (len(hub.hits("/revision/")), len(hub.hits("/tree/"))) == (2, 2)  # one retry; two pages
    assert all(commit in hit.path and hit.token == "Bearer hf_allowed" for hit in hub.hits("/resolve/"))
    assert [hit.range for hit in hub.cdn.hits("03.tar")] == [None, "bytes=600-"]
    assert {hit.token for hit in hub.cdn.log} == {None}
    assert b"hf_allowed" not in kit.everything_in(out)


def test_the_token_goes_to_the_hub_alone(hub, site, encode, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_allowed")
    encode(site.add("datasets/own/name/resolve/main/0.tar", DATA), NO_VAE)
    assert {hit.token for hit in site.log} == {None}


@pytest.mark.parametrize(("token", "step"), [("", "hf auth login"), ("hf_other", "your token has no access")])
@pytest.mark.parametrize("what", ["dataset", "model"])
def test_a_gate_says_which_step_is_missing(hub, encode, monkeypatch, tmp_path, token, step, what):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.gated = bool(hub.commit({"0.tar": DATA}))
    with pytest.raises(UsageError, match=step):
        if what == "dataset":
            encode("hf://datasets/own/name")
        else:
            encode(kit.write(tmp_path / "0.tar", DATA), {"vae.model": "own/name"})


@pytest.mark.parametrize(
    ("source", "message"),
    [("own/other", "check the name"), ("own/name@v9", "no revision v9"), ("own/name/*.zip", "holds 0.tar")],
)
def test_wrong_hub_addresses(hub, encode, source, message):
    hub.commit({"0.tar": DATA})
    with pytest.raises(UsageError, match=message):
        encode(f"hf://datasets/{source}")


def test_a_hub_model_stays_at_the_revision_that_the_dataset_began_with(hub, encode, tmp_path, vae_path):
    files = {f"vae/{path.name}": path.read_bytes() for path in vae_path.iterdir()}
    commit, source = hub.commit(files), kit.write_tars(tmp_path / "in", 2, 2)
    out = encode(source, {"vae.model": "own/name"}, part=(0, 2))
    hub.commit(files | {"vae/diffusion_pytorch_model.safetensors": b"replaced"})
    assert kit.digests(encode(source, {"vae.model": "own/name"}, out)) == kit.digests(encode(source))
    assert kit.manifest(out)["models"]["latent"]["revision"] == commit


@pytest.mark.slow
def test_output_to_s3_under_torchrun(bucket, tmp_path, encode, small):
    source = kit.write_tars(tmp_path / "in", 6, 3)
    table = kit.write(tmp_path / "t.csv", "key,text\n" + "".join(f"{i:05d},new {i}\n" for i in range(18)))
    fields = {"join.table": table, "join.on": "key", "join.caption": "text"}
    encode(source, fields | {"limit": 4}, f"{bucket.url}/out")
    flags = ["--join", table, "--join-on", "key", "--join-caption", "text", "--limit", 17]
    kit.finish(kit.start(source, "--out", f"{bucket.url}/out", *small, *flags, launcher=kit.ranks(2)))
    bucket.client.get(f"{bucket.url}/out/", str(tmp_path / "copy"), recursive=True)
    assert kit.digests(tmp_path / "copy") == kit.digests(encode(source, fields | {"limit": 17}))
    assert kit.manifest(tmp_path / "copy")["samples"] == 17


def test_a_joins_index_does_not_stay_in_tmpdir(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(kit.write(tmp_path / "tmp/mine", "").parent))
    table = kit.write(tmp_path / "t.csv", "key\n00000\n00002\n")
    fields, source = {"vae": "none", "join.table": table, "join.on": "key"}, kit.write_tars(tmp_path / "in", 2, 2)
    for part, complete in ((0, 2), False), (None, True):
        wdsprep.prepare(source, bucket.url, set=fields | {"image.size": 32}, part=part, quiet=True)
        assert bucket.client.exists(f"{bucket.url}/manifest.json") == complete
        assert [path.name for path in (tmp_path / "tmp").rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    "source",
    [
        "pipe:rclone cat :s3,secret_access_key=SECRET:bucket/0.tar",
        "pipe:curl user:SECRET@example.com/0.tar",
        "pipe:curl -H 'Authorization: Bearer SECRET' 'https://example.com/0.tar?sig=SECRET'",
        "abfs://container/0.tar?sig=SECRET",
        "sftp://me:SECRET@example.com/0.tar",
    ],
)
def test_a_sources_name_leaves_its_secret_out(source):
    from wdsprep.storage.addresses import public_name

    assert "SECRET" not in public_name(source)
    assert public_name(source).endswith("/0.tar")


@pytest.mark.slow
def test_a_cached_model_needs_no_hub_to_resume(hub, encode, tmp_path, vae_path):
    hub.commit({f"vae/{path.name}": path.read_bytes() for path in vae_path.iterdir()})
    source = kit.write_tars(tmp_path / "in", 2, 1)
    out = encode(source, {"vae.model": "own/name"}, part=(0, 2))
    hub.every = servers.status(503)
    assert len(kit.digests(encode(source, {"vae.model": "own/name"}, out))) == 2


def test_a_stalled_listing_is_tried_again(hub, encode, monkeypatch):
    monkeypatch.setenv("WDSPREP_NETWORK_TIMEOUT", "1")
    commit = hub.commit({"0.tar": DATA})
    hub.faults[f"api/datasets/own/name/tree/{commit}"] = [lambda request, _: request.server.closing.wait(30)]
    assert len(kit.captions(encode("hf://datasets/own/name", NO_VAE))) == 12


@pytest.mark.parametrize("status", [503, 403])
def test_a_passing_fault_is_accepted_only_when_it_stays(site, encode, status):
    urls = [site.add(f"{n}.tar", kit.tar_bytes(kit.pairs([n]))) for n in range(3)]
    site.faults["1.tar"], site.faults["2.tar"] = [servers.status(status)] * 99, [servers.status(status)] * 99
    out = encode(urls, {"vae": "none"}, complete=False, accept_damaged=True)
    site.faults["1.tar"].clear()
    assert kit.captions(encode(urls, {"vae": "none"}, out, accept_damaged=True)) == kit.numbered([0, 1])
    assert [entry["source"] for entry in kit.manifest(out)["damaged"]] == urls[2:]


def test_a_remote_zip_is_not_asked_for_each_sample(site, encode):
    files = {
        name: data + b" " * 70_000 if name.endswith("jpg") else data for name, data in kit.pairs(range(30)).items()
    }
    url = site.add("a.zip", kit.zip_bytes(files, 0))
    assert kit.captions(encode(url, {"vae": "none"})) == kit.numbered(range(30))
    assert len(site.log) < 15
