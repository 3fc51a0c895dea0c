import ast
import subprocess
import sys

import kit

import wdsprep

LAYERS = [
    {"errors", "records", "limits", "text", "processes", "plugins"},
    {"media", "storage"},
    {"dataset"},
    {"loader", "jobs"},
    {"sources", "encoders"},
    {"recipe"},
    {"plan", "pipeline"},
    {"run", "export", "audit", "remixing", "deriving", "changing", "captioning"},
    {"commands"},
    {"encode", "__main__", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_go_one_way():
    upward = []
    for path in (kit.ROOT / "wdsprep").rglob("*.py"):
        own = path.relative_to(kit.ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
                    if parts[0] == "wdsprep" and len(parts) > 1 and LEVEL[parts[1]] > LEVEL[own]:
                        upward.append(f"{path.name} imports {parts[1]}")
    assert upward == []


def loaded_after(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    )


def test_the_public_names_load_no_model_library():
    assert not loaded_after("from wdsprep import *") & {"diffusers", "transformers", "open_clip", "timm"}


def test_help_loads_nothing_heavy():
    code = "from wdsprep.commands import run; run(['encode', '--help'])"
    assert not loaded_after(code) & {"torch", "numpy", "wdsprep.recipe"}


def test_a_finished_job_reruns_without_heavy_imports(tmp_path, encode, small):
    out = encode(kit.write_tars(tmp_path / "in", 1, 2))
    arguments = [str(x) for x in ("encode", tmp_path / "in", "--out", out, *small)]
    loaded = loaded_after(f"from wdsprep.commands import run; assert run({arguments}) == 0")
    assert not loaded & {"torch", "numpy", "PIL"}


def test_every_public_name_is_documented():
    docs = (kit.ROOT / "docs" / "python.md").read_text()
    assert [name for name in wdsprep.__all__ if f"wdsprep.{name}" not in docs or not getattr(wdsprep, name)] == []
