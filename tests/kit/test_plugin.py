"""The kit as another project meets it."""

import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent


def python(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def run_pytest(directory, source, *options):
    (directory / "test_it.py").write_text(source)
    return python(directory, "-m", "pytest", "-q", "-W", "error", *options).stdout


def test_a_project_that_does_not_use_wow_loads_neither_it_nor_trio(tmp_path):
    source = "import sys\ndef test_it(): assert not {'wow', 'trio'} & set(sys.modules)"
    assert "1 passed" in run_pytest(tmp_path, source, "-p", "no:trio", "-p", "no:anyio")


def test_the_manual_passes_as_a_test_file_and_a_when_with_no_then_fails(tmp_path):
    manual = (TESTS.parent / "docs/testing.md").read_text("utf-8")
    source = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    source += "def test_nothing(wow_store): assert given(LOAN).when(Borrow(1))"
    output = run_pytest(tmp_path, source, "-o", "trio_mode=true")
    assert "1 failed, 1 passed" in output
    assert "when Borrow(days=1): the outcome was never checked" in output


def test_the_kit_works_without_pytest_and_warns_of_a_when_with_no_then(tmp_path):
    script = (
        "import sys; sys.modules['pytest'] = None\n"
        "from wow_testing import *; import bank\n"
        "given(bank.account).when(bank.Open())"
    )
    result = python(tmp_path, "-c", script)
    assert result.returncode == 0, result.stderr
    assert "never checked" in result.stderr
