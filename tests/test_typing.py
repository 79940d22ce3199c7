"""Users' code, as a type checker sees it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_mypy_finds_only_the_expected_errors_in_the_typing_cases_and_tutorials():
    paths = [*ROOT.glob("tests/typing/*.py"), *ROOT.glob("docs/tutorials/*.py")]
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *paths]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
