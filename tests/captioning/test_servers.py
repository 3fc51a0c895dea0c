"""Captions from servers that fail in every way."""

import itertools
import json
import random
import threading
import time

import chats
import kit
import pytest
from chats import column, described

from benchmarks.chat_server import completion
from stress.storm.store import free_port
from wdsprep.errors import UsageError

KEY = "sk-a-dummy-key-4711"


def test_every_caption_is_on_its_own_picture_whatever_the_server_does(tmp_path, caption, mock, new_mock):
    """It answers out of order, fails a fifth of its requests, and is killed once."""
    source, chance = chats.write_tars(tmp_path / "in", 6, 20), random.Random(0)
    answered, killing = [], threading.Lock()

    def unsteady(request):
        time.sleep(chance.random() / 50)
        if (
            request.number not in range(20) and chance.random() < 0.2
        ):  # the first tar is done before the server is killed
            return chance.choice([(429, {}), (500, {}), (503, {}), (200, "<html>"), None])
        return ...

    def unsteady_until_killed(request):
        if len(answered) >= 70:
            return mock.close() if killing.acquire(blocking=False) else None
        if (reply := unsteady(request)) is ...:
            answered.append(request.number)
        return reply

    mock.rule = unsteady_until_killed
    out = caption(source, complete=False)
    assert answered[1:] != sorted(answered[1:])
    assert not kit.samples(out)
    finished = [tar for tar in range(6) if set(range(20 * tar, 20 * tar + 20)) <= set(answered[:-8])]
    assert finished

    other = new_mock()
    other.rule = unsteady
    caption(source, other.fields(), out=out)
    assert column(out) == described(range(120))
    assert kit.captions(out) == [f"alt {number}" for number in range(120)]
    asked_again = other.asked().keys() & set(answered)
    assert not {number // 20 for number in asked_again}.intersection(finished)
    assert len(asked_again) <= 8  # only those whose answers were on their way
    assert not (out / ".wdsprep/captions").exists()

    caption(source, other.fields(), out=out)
    assert not other.requests


@pytest.mark.slow
def test_requests_are_in_flight_together_on_all_servers_and_go_on_without_one(tmp_path, caption, mock, new_mock):
    other, together = new_mock(), threading.Barrier(16, timeout=60)
    turns, killing = itertools.count(), threading.Lock()

    def wait_for_the_others(request):
        if request.number is not None and next(turns) < 16:
            together.wait()
        return ...

    def then_die(request):
        wait_for_the_others(request)
        if request.number is None:
            return ...
        return other.close() if killing.acquire(blocking=False) else None

    mock.rule, other.rule = wait_for_the_others, then_die
    out = caption(chats.write_tars(tmp_path / "in", 4, 10), {"captioners.long.url": f"{mock.url},{other.url}/"})
    assert column(out) == described(range(40))
    assert not together.broken
    assert len(other.asked()) >= 8


@pytest.mark.slow
def test_a_stalled_request_is_sent_again(tmp_path, caption, mock):
    stalls, over = iter([True]), threading.Event()
    mock.rule = lambda request: over.wait(60) and None if request.number == 1 and next(stalls, False) else ...
    out = caption(chats.write_tars(tmp_path / "in", 1, 3), {"captioners.long.timeout": 1})
    over.set()
    assert column(out) == described(range(3))
    assert mock.asked()[1] > 1


def test_answers_that_are_no_captions_are_tried_again_and_then_missing(tmp_path, cli, mock):
    lasting = {
        0: completion(None),
        1: completion("A cat sits on", "length"),
        2: completion("A cat and " + "a dog and " * 9),
        3: (400, {"error": "too many pixels"}),
        4: (500, {}),
        5: completion("No.", "content_filter"),
    }

    def rule(request):
        if request.number == 6 and not request.body["temperature"]:
            return completion("")
        return lasting.get(request.number, ...)

    mock.rule, out = rule, tmp_path / "out"
    printed = cli(
        "encode", chats.write_tars(tmp_path / "in", 1, 14, False), "--out", out, "--vae", "none", *mock.flags()
    )
    assert column(out) == kit.captions(out) == [""] * 6 + described(range(6, 14))
    reasons = [sample["long.fault.txt"] for sample in kit.samples(out)]
    assert reasons == ["empty", "unfinished", "looping", "refused", "refused", "refused", *[""] * 8]
    asked = mock.asked()
    assert [asked[number] for number in (0, 1, 2, 6, 7)] == [3, 3, 3, 2, 1]
    assert "1 samples have no caption from long, since its answer reached max_tokens" in printed.out
    assert kit.manifest(out)["notes"]["long.txt_missing"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 60])
def test_a_run_stops_if_most_answers_are_cut_off(tmp_path, caption, mock, count):
    mock.rule = lambda request: completion("A cat", "length") if request.body["max_tokens"] < 600 else ...
    source, out = chats.write_tars(tmp_path / "in", 3, count // 3), tmp_path / "out"
    for _ in range(2):
        with pytest.raises(UsageError, match=r"reach max_tokens .* Raise captioners.long.max_tokens"):
            caption(source, out=out)
    assert column(caption(source, {"captioners.long.max_tokens": 600}, out=out)) == described(range(count))


@pytest.mark.slow
def test_a_server_that_turns_everything_down_costs_no_caption(tmp_path, caption, mock):
    source, turns = chats.write_tars(tmp_path / "in", 2, 6), itertools.count()
    mock.rule = lambda request: ... if next(turns) < 5 else (400, {"error": "the context is shorter now"})
    out = caption(source, complete=False)
    mock.rule = lambda request: ...
    assert column(caption(source, out=out)) == described(range(12))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("absent", "it takes no connection"),
        ("one of two absent", "it takes no connection"),
        ("other model", "It serves a-model"),
        ("no /v1", "end in /v1"),
        ("no key", "Put its key into the environment variable WDSPREP_API_KEY"),
        ("only text", "not a multimodal model"),
        ("unset variable", "key_env names is not set"),
    ],
)
def test_a_wrong_server_is_an_error_before_any_unit(tmp_path, cli, mock, trouble, words):
    absent = f"http://127.0.0.1:{free_port()}/v1"
    assignment = {
        "absent": f"url={absent}",
        "one of two absent": f"url={mock.url},{absent}",
        "other model": "model=another",
        "no /v1": f"url={mock.url.removesuffix('/v1')}",
        "unset variable": "key_env=NO_SUCH_VARIABLE",
    }.get(trouble, "size=64")
    replies = {"no key": (401, {}), "only text": (400, {"error": "a-model is not a multimodal model"})}
    mock.rule = lambda request: replies.get(trouble, ...)
    source, out = chats.write_tars(tmp_path / "in", 1, 2), tmp_path / "out"
    flags = ["--vae", "none", *mock.flags(), "--set", f"captioners.long.{assignment}"]
    assert words in cli("encode", source, "--out", out, *flags, status=2).err
    assert not mock.asked()
    assert not list(out.rglob("*.json"))


@pytest.mark.slow
def test_the_key_is_sent_and_neither_it_nor_the_url_is_stored(tmp_path, cli, mock, monkeypatch):
    source, out = chats.write_tars(tmp_path / "in", 1, 4), tmp_path / "out"
    monkeypatch.setenv("OPENAI_API_KEY", "that-of-another-service")
    cli("encode", source, "--out", tmp_path / "open", "--vae", "none", *mock.flags())
    assert not any("Authorization" in request.headers for request in mock.requests)

    monkeypatch.setenv("WDSPREP_API_KEY", f"{KEY}\n")
    mock.asked()
    mock.rule = lambda request: (400, {"error": f"bad request with {request.headers}"})
    refused = cli("encode", source, "--out", out, "--vae", "none", *mock.flags(), status=2)
    mock.rule = lambda request: ...
    printed = cli("encode", source, "--out", out, "--vae", "none", *mock.flags())
    assert {request.headers["Authorization"] for request in mock.requests} == {f"Bearer {KEY}"}
    assert KEY not in refused.err + printed.out + printed.err
    assert KEY.encode() not in kit.everything_in(out)
    assert b"127.0.0.1" not in kit.everything_in(out)
    record = kit.manifest(out)["models"]["long"]
    assert (record["model"], record["served"], record["max_tokens"]) == ("a-model", True, 512)
    assert record["prompt"] == mock.requests[-1].prompt


@pytest.mark.slow
def test_a_url_in_a_stored_dataset_is_never_called(tmp_path, cli, caption, mock):
    out = caption(chats.write_tars(tmp_path / "in", 1, 2))
    for path in [out / "manifest.json", *out.glob(".wdsprep/plans/*")]:
        stored = json.loads(path.read_text())
        stored["recipe"]["captioners"]["long"]["url"] = [mock.url]
        path.write_text(json.dumps(stored))
    mock.asked()
    printed = cli("encode", out, "--out", tmp_path / "new", "--set", "captioners.long.prompt=Again.", status=2)
    assert "name it with --set captioners.long.url=URL" in printed.err
    assert not mock.requests


@pytest.mark.slow
def test_two_ranks_share_the_units_and_go_on_after_a_kill(tmp_path, mock):
    source, out = chats.write_tars(tmp_path / "in", 8, 5), tmp_path / "out"
    arguments, over = [source, "--out", out, "--vae", "none", *mock.flags()], threading.Event()
    mock.rule = lambda request: over.wait(120) and None if (request.number or 0) >= 20 else ...
    job = kit.start(*arguments)
    kit.wait_for(lambda: len(list(out.glob(".wdsprep/captions/*/*.json"))) == 4)
    job.kill()
    job.wait()
    mock.rule = lambda request: ...
    over.set()
    mock.asked()
    kit.finish(kit.start(*arguments, launcher=kit.ranks(2)))
    assert column(out) == described(range(40))
    assert mock.asked() == dict.fromkeys(range(20, 40), 1)
