"""The wheel, and the dependencies that it declares."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"wow", "wow_testing"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The built wheel, unpacked away from the checkout."""
    directory = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def imported_libraries(package):
    modules = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    modules.discard("annotationlib")  # It is in the standard library from Python 3.14.
    modules.discard("typing_extensions")  # Only type checkers import it, and they bring their own.
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - PACKAGES


def names_of(requirements):
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    return {name.removesuffix("-api").replace("-", "_") for name in names}


def test_the_wheel_holds_two_typed_packages_and_nothing_else(installed):
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == PACKAGES
    assert {path.parent.name for path in installed.glob("*/py.typed")} == PACKAGES


def test_the_wheel_runs_the_bank_tutorial_outside_the_checkout(installed, tmp_path):
    shutil.copy(ROOT / "docs/tutorials/bank.py", tmp_path)
    script = "import bank, trio, wow; print(wow.__file__); trio.run(bank.main)"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    lines = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    ).splitlines()
    assert Path(lines[0]).is_relative_to(installed)
    assert lines[-1] == "Account(owner='Corner Shop', cents=2000)"


def test_every_required_library_is_imported():
    # tzdata holds no code: zoneinfo finds it.
    assert names_of(PROJECT["dependencies"]) - {"tzdata"} <= imported_libraries("wow")


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_every_imported_library_is_declared_for_users(package):
    declared = names_of(PROJECT["dependencies"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        if extra not in {"benchmarks", "dev"}:
            declared |= names_of(requirements)
    assert imported_libraries(package) <= declared
