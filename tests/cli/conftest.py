import json

import attrs
import pytest
from fixtures import market

from wow._cli import run


@attrs.frozen
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out.isascii()
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WOW_OPERATOR_TOKEN", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def cli(*arguments):
        capsys.readouterr()
        return Ran(run([str(it) for it in arguments]), *capsys.readouterr())

    return cli


@pytest.fixture
def store(location, tmp_path):
    """The location of a stopped store with every kind of thing in it."""
    market.run(market.populate, location, tmp_path / "model.db")
    return location


@pytest.fixture
def file_store(tmp_path):
    """The same, for what does not depend on the kind of store."""
    market.run(market.populate, tmp_path / "market.db", tmp_path / "model.db")
    return str(tmp_path / "market.db")
