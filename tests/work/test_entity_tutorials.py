import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


@pytest.mark.parametrize("name", ["order", "transfer"])
def test_a_tutorial_prints_what_its_page_shows(name):
    command = [sys.executable, "-u", TUTORIALS / f"{name}.py"]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=60)
    (shown,) = re.findall(r"```text\n(.*?)```", (TUTORIALS / f"{name}.md").read_text("utf-8"), re.S)
    assert printed.split() == shown.split()
