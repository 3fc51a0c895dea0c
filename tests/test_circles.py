"""No module of the package imports itself, however indirectly, lazily or only for its types."""

import ast
import graphlib
import importlib.util

import kit
import pytest

# The package's front names the public objects and loads none of them, so any module may read `__version__` there.
FRONT = "wdsprep"


def imports_among(root, package):
    """For each module, the package's modules that it imports anywhere in its text."""
    paths = {}
    for path in sorted((root / package).rglob("*.py")):
        paths[".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")] = path
    return {module: (set(named_in(path, root, paths)) & paths.keys()) - {module} for module, path in paths.items()}


def named_in(path, root, modules):
    folder = ".".join(path.relative_to(root).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), folder)
            for alias in node.names:
                yield f"{origin}.{alias.name}" if f"{origin}.{alias.name}" in modules else origin


def circles(imports):
    """Each is cut when it is found, so that all are listed and not only the first."""
    found = []
    while True:
        try:
            graphlib.TopologicalSorter({module: sorted(others) for module, others in imports.items()}).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" imports ".join(circle))
            imports[circle[0]].remove(circle[1])
        else:
            return found


def test_the_package_has_no_circle_of_imports():
    found = circles(imports_among(kit.ROOT, "wdsprep") | {FRONT: set()})
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "way_back",
    [
        "import toy.a",
        "from toy import a",
        "from .a import thing",
        "def later():\n    from toy.a import thing",
        "if TYPE_CHECKING:\n    from toy.a import Thing",
    ],
)
def test_a_circle_is_found_however_it_is_closed(tmp_path, way_back):
    modules = {"a.py": "from toy.inner import thing", "inner/__init__.py": "import toy.b", "b.py": way_back}
    for name, text in modules.items():
        kit.write(tmp_path / "toy" / name, text)
    (circle,) = circles(imports_among(tmp_path, "toy"))
    assert set(circle.split(" imports ")) == {"toy.a", "toy.inner", "toy.b"}
