import pytest

from wdsprep.encoders.captioner.answers import as_plain_text, judged
from wdsprep.errors import UsageError
from wdsprep.recipe.loading import load_recipe, parse_assignment

LIST = "The sign reads OPEN. A dog sits by the door. The sign is red. A cat looks out. The door is green."


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("  A cat.\n", "A cat."),
        ("<think>Is it a cat? Is it a cat?</think>\n\nA cat.", "A cat."),
        ("It may be a cat.</think>A cat.", "A cat."),
        ('A sign says "ha ha ha ha ha".', 'A sign says "ha ha ha ha ha".'),
        ("{\n" + " " * 80 + '"subject": "cat"\n}', "{\n" + " " * 80 + '"subject": "cat"\n}'),
        (LIST, LIST),
        ("一只猫坐在窗台上", "一只猫坐在窗台上"),
    ],
)
def test_captions_pass(output, text):
    assert judged(output)[:2] == (text, "")


@pytest.mark.parametrize(
    ("output", "is_cut_off", "fault"),
    [
        ("", False, "empty"),
        (" ...\n", False, "empty"),
        ("<think>Hm.</think>", False, "empty"),
        ("A cat sits on a", True, "unfinished"),
        ("<think>The user wants", False, "unfinished"),
        ("A cat, " + "a bowl, " * 8, False, "looping"),
        ("A cat, " + "a bowl, " * 8, True, "looping"),
        ("一只猫" + "坐在窗台上" * 12, False, "looping"),
        ("".join(f"There is a book on the table. It is number {n}. " for n in range(4)), False, "looping"),
    ],
)
def test_faults_leave_no_text(output, is_cut_off, fault):
    assert judged(output, is_cut_off)[:2] == ("", fault)


@pytest.mark.parametrize("token", ["<image>", "<|im_end|>", "</s>", "[INST]", "[/INST]", "<start_of_turn>"])
def test_a_quoted_text_holds_no_control_token(token):
    plain = as_plain_text(f"a {token} b")
    assert token not in plain
    assert plain.replace("\u200b", "") == f"a {token} b"


def test_other_brackets_stay():
    assert as_plain_text("1 < 2 > 0 [sic] {x}") == "1 < 2 > 0 [sic] {x}"


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("captioners.txt=m", "txt is one already"),
        ("captioners.caption=m", "caption is one already"),
        ("captioners.long.url=localhost:8000", "http://localhost:8000/v1"),
        ("captioners.long.url=http://me:SECRET@localhost/v1", "takes no login"),
        ("captioners.long.url=http://localhost/v1?key=SECRET", "no query"),
        ("captioners.long.key_env=sk-SECRET", "and not the key"),
        ("captioners.long.api_key=SECRET", "unknown recipe field"),
        ("captioners.long.view=control", "no view of that name"),
        ("captioners.long.prompt={long}, but better", "a captioner before it"),
        ("captioners.long.prompt=Answer as {", "a brace"),
        ("captioners.short.prompt=Be brief.", "name either a `model`"),
    ],
)
def test_a_wrong_entry_is_explained_without_its_secret(assignment, words):
    with pytest.raises(UsageError) as refusal:
        load_recipe({"captioners": {"long": "m"}}, [parse_assignment(assignment)])
    assert words in str(refusal.value)
    assert "SECRET" not in str(refusal.value)


def test_where_a_server_is_means_nothing_but_that_there_is_one():
    def recipe(**fields):
        return load_recipe({"captioners": {"long": {"model": "m", **fields}}})

    here, there = recipe(url="http://127.0.0.1:1/v1"), recipe(url="http://127.0.0.1:2/v1", key_env="K", requests=1)
    assert (here.digest(), here.changes_from(there)) == (there.digest(), [])
    assert here.changes_from(recipe()) == [("captioners.long.served", False, True)]
