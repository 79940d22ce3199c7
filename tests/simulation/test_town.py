"""wow under its own simulation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from town_life import a_day_in_town

from wow_testing import simulate

HERE = Path(__file__).parent
PRINT_TIMELINES = """
from town_life import a_day_in_town
from wow_testing import SimulationFailed, simulate

async def scenario(simulation):
    await a_day_in_town(simulation)
    raise EOFError

for seed in {seeds}:
    try:
        simulate(scenario, seeds=[seed], shrink=False)
    except SimulationFailed as failure:
        print(*(f"{{seed}} {{line}}" for line in failure.timeline), sep="\\n")
"""


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, cwd=HERE, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_the_promises_hold_through_every_fault(first):
    simulate(a_day_in_town, seeds=range(first, first + 100))


def test_a_seed_gives_the_same_run_in_another_process_and_after_other_seeds():
    def timelines(seeds, hash_seed):
        output = python("-c", PRINT_TIMELINES.format(seeds=seeds), PYTHONHASHSEED=hash_seed)
        return sorted(output.splitlines(), key=lambda line: int(line.split()[0]))

    lines = timelines(range(32), "1")
    assert lines == timelines(range(31, -1, -1), "2")
    for fault in "crash", "power loss", "disk error", "full disk", "slow", "jump", "passivation":
        assert any("FAULT" in line and fault in line for line in lines), fault


def test_one_command_runs_any_number_of_seeds():
    output = python("run_seeds.py", "--first", "1000", "--seeds", "5", "--processes", "2")
    assert output.startswith("5 seeds, 0 failed")


def test_the_tutorial_finds_the_double_charge_and_passes_once_it_is_fixed():
    tutorial = HERE.parents[1] / "docs/tutorials/double_charge"
    output = python(f"{tutorial}.py")
    assert "charged [9000, 9000]" in output
    assert "Faults (1 of" in output
    assert output.endswith("seeds pass.\n")
