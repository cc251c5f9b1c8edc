"""A mock hub, and `yoke` as its client."""

import subprocess

import pytest
from mock_hub import MockHub


@pytest.fixture
def hub():
    server = MockHub()
    yield server
    server.close()


@pytest.fixture
def environment(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}


@pytest.fixture
def yoke(programs, environment, tmp_path_factory):
    """Runs a command on the CPU, which must leave no temporary file."""
    temporary = tmp_path_factory.mktemp("t")

    def run(*arguments, **variables):
        command = [programs.parents[1] / "bin/yoke", *map(str, arguments), "--devices", "cpu"]
        variables = environment | {"TMPDIR": str(temporary)} | variables
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert not list(temporary.iterdir())
        return done

    return run
