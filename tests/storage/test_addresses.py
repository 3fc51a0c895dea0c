"""Which parts of a URL are credentials."""

import json
from urllib.parse import quote

import pytest

from wdsprep.storage.addresses import without_credentials

A = "https://host.example/a.jpg"
SIGNED = {
    f"{A}?X-Amz-Algorithm=AWS4&X-Amz-Credential=SECRET%2F1&X-Amz-Date=1&X-Amz-Signature=SECRET": A,
    f"{A}?versionId=7&AWSAccessKeyId=SECRET&Signature=SECRET&Expires=1": f"{A}?versionId=7",
    f"{A}?X-Goog-Credential=SECRET&X-Goog-Expires=9&X-Goog-Signature=SECRET&generation=3": f"{A}?generation=3",
    f"{A}?sv=2024&sp=r&se=2030&sr=b&sig=SECRET/x%3D": A,
    f"{A}?Policy=x&Signature=SECRET__&Key-Pair-Id=SECRET": A,
    f"{A}?x-oss-process=image/resize&OSSAccessKeyId=SECRET&Signature=SECRET": f"{A}?x-oss-process=image/resize",
    f"{A}?__token__=exp=1~hmac=SECRET.": A,
    f"{A}?alt=media&token=SECRET#top": f"{A}?alt=media#top",
    f"{A}?w=200&s={'5ec2e7' * 6}": f"{A}?w=200",
    f"{A}?ex=65&is=64&hm={'5ec2e7' * 10}": A,
    f"{A}#access_token=SECRET": A,
    "https://host.example/get?api_key=SECRET&id=5": "https://host.example/get?id=5",
    "https://host.example/it's my café.jpg?sig=SECRET": "https://host.example/it's my café.jpg",
    f"{A}?name=my photo.png&X-Amz-Signature=SECRET": f"{A}?name=my photo.png",
    f'{A}?rscd=inline; filename="a.jpg"&sig=SECRET': f'{A}?rscd=inline; filename="a.jpg"',
    f"{A}?x=1;token=SECRET": f"{A}?x=1",
    "https://bob:SECRET@host.example/a.jpg": A,
    "https://SECRET@host.example/a.jpg": A,
    "https://bob@mail.example:SECRETé@host.example/a.jpg": A,
    "https://bob:SE/CRET@host.example/a.jpg": A,
    f"https://cdn.example/?url={A}?sig=SECRET": f"https://cdn.example/?url={A}",
    f"https://cdn.example/?url={quote(f'{A}?sig=SECRET', '')}&w=9": f"https://cdn.example/?url={quote(A, '')}&w=9",
}


@pytest.mark.parametrize(("signed", "public"), SIGNED.items())
def test_credentials_go_from_a_url_and_from_json_in_any_spelling(signed, public):
    assert without_credentials(signed) == without_credentials(public) == public
    plain = json.dumps({"url": signed, "sizes": [signed], "text": 'a "b"? c@d'})
    escaped = plain.replace("/", r"\/").replace("&", r"\u0026").replace("=", r"\u003d")
    for text in (plain, escaped) if "%3A" not in signed else (plain,):
        wanted = {"url": public, "sizes": [public], "text": 'a "b"? c@d'}
        assert json.loads(without_credentials(text)) == wanted
        assert json.loads(json.loads(without_credentials(json.dumps(text)))) == wanted


@pytest.mark.parametrize(
    "text",
    [
        f"{A}?id=5&s=200&key=photos/5&v=3&expires=1&sp=2&&",
        f"{A}?",
        "https://host.example:8080/a@2x.jpg",
        "http://[::1]/a@2x.jpg",
        "abfs://container@account.example/a.jpg",
        '{"site":"https://host.example","mail":"a:b@host.example"}',
        "what?token=a word",
    ],
)
def test_what_only_names_the_picture_stays(text):
    assert without_credentials(text) == text


def test_the_text_around_a_url_stays():
    assert without_credentials(f"HTTP 403 ({A}?sig=SECRET), twice") == f"HTTP 403 ({A}), twice"
    assert without_credentials(f'<img src="{A}?sig=SECRET&amp;w=1">') == f'<img src="{A}?w=1">'


@pytest.mark.parametrize("name", ["token", "sign"])
def test_pictures_that_only_a_token_names_stay_apart(name):
    first, second = (without_credentials(f"https://host.example/get?{name}=SECRET{n}") for n in range(2))
    assert first != second
    assert "SECRET" not in first
    assert without_credentials(first) == first
