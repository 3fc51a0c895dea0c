import contextlib

import chats
import pytest


@pytest.fixture
def new_mock():
    with contextlib.ExitStack() as servers:
        yield lambda *arguments: servers.enter_context(contextlib.closing(chats.Mock(*arguments)))


@pytest.fixture
def mock(new_mock):
    return new_mock()


@pytest.fixture
def caption(encode, mock):
    """`encode` with the mock as the captioner `long`, and with no other model."""

    def run(sources, fields=None, **options):
        return encode(sources, mock.fields() | (fields or {}), recipe={"vae": "none"}, **options)

    return run
