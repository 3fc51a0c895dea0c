"""The manual's links lead somewhere, and its reference tables name all that the code has."""

import dataclasses
import inspect
import re
import typing

import kit
import pydantic
import pytest
import typer
from manual import pages

import wdsprep
from wdsprep import commands
from wdsprep.dataset.columns import Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.recipe import Recipe

CODE = "\n".join(path.read_text() for path in (kit.ROOT / "wdsprep").rglob("*.py"))
SUBCOMMANDS = typer.main.get_command(commands.app).commands


def first_cells(text):
    return "\n".join(re.findall(r"^\|([^|]+)\|", text, re.MULTILINE))


def words_in_code_style(text):
    return {word for span in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"\w+", span)}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", pages.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", pages.prose(page)):
        target = pages.PAGES[page].parent / (file or page)
        if not target.exists() or (anchor and anchor not in anchors(target.name)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert {"README.md", *re.findall(r"docs/(\w+\.md)", pages.section("README.md", "Manual"))} == pages.PAGES.keys()


def test_the_readmes_ratios_are_those_of_the_benchmarks():
    ratio = re.compile(r"\b\d+(?:\.\d+)?x\b")
    headlines = set(ratio.findall(pages.section("README.md", "Speed")))
    assert headlines
    assert headlines <= set(ratio.findall(pages.text("performance.md") + pages.text("training.md")))


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_flag(name):
    flags = {flag for parameter in SUBCOMMANDS[name].params for flag in parameter.opts if flag.startswith("--")}
    assert set(re.findall(r"--\w[\w-]*", first_cells(pages.section("commands.md", f"wdsprep {name}")))) == flags


def test_every_environment_variable():
    listed = first_cells(pages.section("commands.md", "Environment variables"))
    assert set(re.findall(r"WDSPREP_\w+", listed)) == set(re.findall(r'"(WDSPREP_\w+)"', CODE))


def test_every_make_target():
    targets = re.search(r"^\.PHONY: (.+)", (kit.ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert set(re.findall(r"make ([\w-]+)", first_cells(pages.section("commands.md", "make")))) == set(targets)


def test_every_skip_reason():
    listed = words_in_code_style(first_cells(pages.text("skips.md")))
    raised = set(re.findall(r'(?:Rejected\(\s*|problem ?= ?\(|group\.problem = |Skip\(\w+, )"(\w+)"', CODE))
    from_img2dataset = {"failed_to_download", "failed_to_resize"}
    assert len(raised) > 20
    assert raised - listed == set()
    assert {reason for reason in listed if f'"{reason}"' not in CODE} == from_img2dataset


def field_names(annotation):
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        inner = [field.annotation for field in annotation.model_fields.values()]
        return set(annotation.model_fields).union(*map(field_names, inner))
    return set().union(*map(field_names, typing.get_args(annotation)))


def test_every_recipe_field():
    homes = "recipes.md", "sources.md", "views.md", "pipelines.md", "plugins.md", "failures.md", "commands.md"
    homes += ("captioners.md", "scores.md", "video.md")
    assert field_names(Recipe) - words_in_code_style("".join(map(pages.prose, homes))) == set()


def test_every_field_of_the_manifest_and_every_role():
    described = pages.section("format.md", "manifest.json")
    assert Manifest.model_fields.keys() - words_in_code_style(first_cells(described)) == set()
    assert field_names(Manifest.model_fields["shards"].annotation) - words_in_code_style(described) == set()
    assert set(Role) - words_in_code_style(described) == set()


def test_every_argument_and_result_in_python():
    for function in ("prepare", "remix"):
        arguments = inspect.signature(getattr(wdsprep, function)).parameters.keys()
        assert words_in_code_style(first_cells(pages.section("python.md", function))) == arguments
    fields = {field.name for field in dataclasses.fields(wdsprep.Result)}
    assert words_in_code_style(first_cells(pages.section("python.md", "Result"))) == fields
