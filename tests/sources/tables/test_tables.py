import csv
import gzip
import io
import json

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep import UsageError
from wdsprep.dataset.conditions import parse_condition
from wdsprep.limits import Limits
from wdsprep.sources.fields import whole_number
from wdsprep.sources.tables.delimited import ENTRY
from wdsprep.sources.tables.table import read_table

A, B = "http://example.com/w_1,h_2/a.jpg", "http://example.com/b.jpg"
CLEAN = [(A, 'it’s "one", too'), (B, "two")]
QUOTED = '"it’s ""one"", too"'


def read(data, name="t.csv"):
    data = data.encode() if isinstance(data, str) else data
    table = read_table(io.BufferedReader(io.BytesIO(data)), name, ["url"], Limits())
    url, caption = table.column(None, ["url"], "--url-col"), table.column(None, ["caption"])
    return [(row[url], row.get(caption)) for row in table.rows()]


CSV = f'url,caption\n"{A}",{QUOTED}\n{B},two\n'
FORMS = {
    "plain": CSV,
    "bom and crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16": CSV.encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "in a code fence": f"```csv\n{CSV}```\n",
    "gzip": gzip.compress(CSV.encode()),
    "semicolons": f"sep=;\nURL;Caption\n{A};{QUOTED}\n{B};two",
    "title and blanks": f'My url list,\n\n url , caption\n,\n"{A}",{QUOTED}\n\n{B},two,\n',
    "tabs, quoted": f"url\tcaption\n{A}\t{QUOTED}\n{B}\ttwo\n",
    "tabs, no header": f"{CLEAN[0][1]}\t{A}\ntwo\t{B}\n",
    "json lines": "\n\n".join(json.dumps({"url": u, "caption": c}) for u, c in CLEAN),
    "json array": json.dumps([{"url": u, "caption": c} for u, c in CLEAN], indent=1),
    "parquet": kit.parquet_bytes({"URL": [A, B], "caption": [c for _, c in CLEAN]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows(form):
    assert read(FORMS[form]) == CLEAN


def test_bare_quotes_in_a_tsv_swallow_no_row():
    captions = ['"open and never closed', 'a 5" nail', '"quoted" word', '"whole"', 'closed only"']
    assert read("".join(f"{text}\t{B}\n" for text in captions), "t.tsv") == [(B, text) for text in captions]


def test_a_text_list_keeps_the_commas_of_its_urls():
    assert read(f"# mine\n{A}\r\n\n{B}\n", "urls.txt") == [(A, None), (B, None)]


@given(st.lists(st.text('ab ,;"\n', max_size=8), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_reads_what_the_csv_module_writes(captions, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("url", "caption"), *((B, x) for x in captions)])
    assert read(text.getvalue()) == [(B, x) for x in captions]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"address,text\n{B},x\n", "no column url; it has address, text. Name one with --url-col"),
        (f"url,caption\n{B},one, two\n", "line 2: 3 values for the columns url, caption"),
        (f'url,caption\n{B},"open\n{B},two\n', "line 3"),
        ("url,url\n", "two columns named url"),
        ('{"url": "a"}\n{"url": \n', "line 2 is not valid JSON"),
        (kit.zip_bytes({"xl/workbook.xml": ""}), "save it as CSV"),
    ],
    ids=range(6),
)
def test_what_is_ambiguous_is_an_error(data, message):
    with pytest.raises(UsageError, match=message):
        read(data)


def test_a_cut_compressed_table_is_never_taken_for_whole():
    import zstandard

    from wdsprep.errors import SourceError

    text = ("url\n" + "".join(f"{B}?{n}\n" for n in range(40_000))).encode()
    for pack in (zstandard.compress, gzip.compress):
        assert len(read(data := pack(text[:99]) + pack(text[99:]))) == 40_000
        with pytest.raises(SourceError, match="cut off"):
            read(data[: len(data) // 2])


def test_a_caption_that_looks_like_a_header_is_none():
    data = io.BufferedReader(io.BytesIO(b"file_name\ttext\na.jpg\tforest, path, trees\n"))
    assert read_table(data, "m.tsv", ["file_name", "path"], Limits()).columns == ["file_name", "text"]


def test_a_bare_quote_swallows_no_row():
    rows = read(f'url\tcaption\tsize\n{A}\t"open\n{B}\tclosed"\t5\n', "t.tsv")
    assert rows == [(A, '"open'), (B, 'closed"')]


def test_one_word_captions_in_a_csv_without_a_header():
    assert read(f"{B},cat\n{B},dog\n") == [(B, "cat"), (B, "dog")]


@pytest.mark.parametrize(
    ("name", "text", "entries"),
    [
        ("l.txt", "a, b\nkey\n", ["a, b", "key"]),
        ("l.txt", f"first\n{B}\n", ["first", B]),
        ("l.csv", '# mine\n\n"Key"\n"a, b"\nc\n', ["a, b", "c"]),
        ("l.csv", "sep=,\nkey\na\n", ["a"]),
        ("l.txt", "", []),
    ],
)
def test_a_plain_list_loses_no_entry_to_a_title(name, text, entries):
    table = read_table(io.BufferedReader(io.BytesIO(text.encode())), name, ["key"], Limits(), may_be_a_list=True)
    assert [row[ENTRY] for row in table.rows()] == entries


@pytest.mark.parametrize(("cell", "number"), [("１２", 12), ("－３．０", -3), ("\u22127", -7), ("5²", None)])
def test_full_width_digits_and_the_minus_sign_are_numbers(cell, number):
    assert whole_number(cell) == number
    assert parse_condition(f"n == {number or 52}").holds({"n": cell}) == bool(number)
