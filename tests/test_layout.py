import ast
import subprocess
import sys
from pathlib import Path

import pytest

import advms

PACKAGE = Path(advms.__file__).parent
LAYERS = [
    {"version", "errors", "devices", "seeds", "progress", "threat", "region", "inputs", "columns", "pool"},
    *({name} for name in ("models", "store", "workers", "data", "attacks", "evaluation", "training", "report")),
    {"prediction", "demonstration"},
    {"studies"},
    {"deploy"},
    {"cli", "__main__"},
]


def layer(name):
    return next(number for number, names in enumerate(LAYERS) if name in names)


def test_imports_run_one_way():
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = layer(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("advms."):
                assert layer(node.module.split(".")[1]) <= own, f"{file} imports {node.module}"


def modules_after(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_does_not_import_torch():
    code = "from advms.cli import main\nfor name in main.commands: main([name, '--help'], standalone_mode=False)"
    assert not modules_after(code) & {"torch", "numpy"}


def test_the_core_imports_no_optional_library():
    loaded = modules_after(
        "import torch\nsys.modules.pop('tqdm', 0)\nfrom advms import attack, evaluate, load_pool, train"
    )
    assert not loaded & {"PIL", "click", "platformdirs", "pooch", "pyarrow", "scipy", "tqdm"}


@pytest.mark.parametrize("name", advms.__all__)
def test_public_names_load_and_have_docstrings(name):
    assert getattr(advms, name).__doc__
