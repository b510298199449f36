import os
import re
import subprocess
from pathlib import Path

import pytest

from puna import settings
from puna.errors import RequestError
from tests.support.processes import PUNA_COMMAND


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PUNA_")}
    monkeypatch.setattr(os, "environ", environment | {"XDG_CONFIG_HOME": str(tmp_path)})

    def write_file(content):
        path = tmp_path / "puna/config.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def test_the_table_lists_every_variable_that_is_read():
    accessors = Path(settings.__file__).read_text().partition("\ndef ")[2]
    prefixed_names = re.findall(r'_get_(?:prefixed_env|duration)\("(\w+)"', accessors)
    names = {*re.findall(r'"PUNA_(\w+)"', accessors), *prefixed_names} - {"CONFIG"}

    assert {f"PUNA_{name}" for name in names} == set(settings.SETTING_TYPES)


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\n"), ("", "\r\n"), ("\ufeff", "\r\n")])
def test_the_file_sets_values_of_every_type(write_config, bom, newline):
    lines = ['host = "[::1]:80"', 'models = "store"', 'api_key = ["a",', '"b"]', "threads = 3", "verify = false"]
    lines += ['max_memory = "2GiB"', "prefix_cache = 0", 'keep_alive = "1h30m"', "load_timeout = 1.5"]
    path = write_config(bom + newline.join(lines))

    assert settings.get_host() == "[::1]:80"
    assert settings.get_models_directory() == path.parent / "store"
    assert settings.get_api_keys() == ["a", "b"]
    assert settings.get_thread_count() == 3
    assert not settings.is_verification_enabled()
    assert settings.get_max_memory() == 2**31
    assert settings.get_prefix_cache_bytes() == 0
    assert settings.get_keep_alive() == 5400
    assert settings.get_load_timeout() == 1.5


@pytest.mark.parametrize("prefix", ["PUNA", "OLLAMA"])
def test_a_variable_overrides_the_file(write_config, prefix):
    write_config('host = "file"\nmax_queue = 1\nkeep_alive = 1\nthreads = 1')
    os.environ |= {f"{prefix}_HOST": "variable", f"{prefix}_MAX_QUEUE": "2", f"{prefix}_KEEP_ALIVE": "2"}
    os.environ["OLLAMA_THREADS"] = "2"  # not a setting

    for _ in range(2):
        assert (settings.get_host(), settings.get_max_queue(), settings.get_keep_alive()) == ("variable", 2, 2)
        assert settings.get_thread_count() == 1
        settings.export_config_file()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("max_memroy = 1", "unknown key 'max_memroy'. Did you mean max_memory?"),
        ("PUNA_HOST = 'a'", "unknown key 'PUNA_HOST'. Did you mean host?"),
        ("[server]\nhost = 'a'", "unknown key 'server'. Write every key at the top level."),
        ("threads = '4'", "threads has an invalid type or value. Set it to a non-negative integer."),
        ("threads = true", "threads has an invalid type"),
        ("threads = -1", "threads has an invalid type"),
        ("verify = 0", "verify has an invalid type"),
        ("api_key = ['secret,b']", "api_key has an invalid type"),
        ('api_key = ["secret\\u0000"]', "api_key contains a NUL"),
        ("max_memory = 'large'", "max_memory: 'large' is not a size"),
        ("keep_alive = nan", "keep_alive: 'nan' is not a duration"),
        ("host = 'a'\nthreads 4", "line 2"),
        ("host = 'a'".encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_an_error_names_the_file_and_the_cause(write_config, content, expected):
    path = write_config(content)

    with pytest.raises(RequestError, match=f"^{re.escape(str(path))}: .*{re.escape(expected)}") as raised:
        settings.get_host()
    assert "secret" not in str(raised.value)


def test_only_a_configured_file_must_exist(write_config, tmp_path):
    assert settings.get_host() is None
    write_config("host = 'file'")
    os.environ["PUNA_CONFIG"] = "off"
    assert settings.get_host() is None
    os.environ["PUNA_CONFIG"] = str(tmp_path / "missing.toml")
    with pytest.raises(RequestError, match=r"missing\.toml: No such file"):
        settings.get_host()


def test_a_command_warns_about_unknown_variables_only():
    names = ["PUNA_MAX_MEM", "PUNA_ZZZ", "PUNA_TEST_X", "PUNA_ARM_ROOT", "PUNA_SERVICE_HOST", "PUNA_PORT_80_TCP"]
    environment = os.environ | dict.fromkeys(names, "1") | {"PUNA_HOST": "127.0.0.1:0"}

    result = subprocess.run([*PUNA_COMMAND, "list"], env=environment, capture_output=True, text=True, check=True)

    assert result.stderr.splitlines() == [
        "Warning: ignoring the unknown variable PUNA_MAX_MEM. Did you mean PUNA_MAX_MEMORY?",
        "Warning: ignoring the unknown variable PUNA_ZZZ. See docs/settings.md for the valid names.",
    ]
