"""`--fail-on-skip` fails every kind of skip, except an expected one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_MODULE = """
import pytest

def test_passing(): pass
def test_call(): pytest.skip("no program")
def test_expected(): pytest.skip("no data (expected)")

@pytest.mark.skipif(True, reason="no device")
def test_marker(): pass

@pytest.mark.xfail
def test_xfail(): assert False
"""


@pytest.mark.parametrize(
    ("options", "exit_status", "summary"),
    [
        ([], 0, "1 passed, 4 skipped, 1 xfailed in"),
        (["--fail-on-skip"], 1, "1 failed, 1 passed, 1 skipped, 1 xfailed, 2 errors in"),
    ],
)
def test_unexpected_skips_fail_only_with_the_option(tmp_path, options, exit_status, summary):
    (tmp_path / "test_functions.py").write_text(TEST_MODULE)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "--continue-on-collection-errors"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    result = subprocess.run([*command, *options], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == exit_status, result.stdout + result.stderr
    assert summary in result.stdout
