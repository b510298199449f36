"""The pytest plugin that skips, on Windows, the tests of features that Windows or Wine lacks."""

import ctypes
from pathlib import Path

import pytest

from tests.support.skips import EXPECTED_SUFFIX

# The names of tests, with or without their parameters, by the missing feature.
WINDOWS_SKIPS = {
    "fork": ["test_operation_is_atomic_under_fault_at_any_write"],
    "RLIMIT_FSIZE": ["test_write_failure_is_reported_without_traceback"],
    "PROT_NONE": ["test_kernels_link_in_fragmented_address_space"],
    "symlinks without a privilege": ["test_pull_of_manifest_list_fetches_one_child"],
    "pseudo-terminals": ["test_progress_bar_shows_rate_and_remaining_time"],
    "SIGTERM": [
        "test_sigterm_drains_requests_and_stops_all_workers",
        "test_close_drains_requests_even_if_the_worker_receives_sigterm",
        "test_killed_merge_leaves_no_files",
    ],
}


def pytest_collection_modifyitems(items):
    for feature, names in WINDOWS_SKIPS.items():
        for item in items:
            if item.name in names or item.originalname in names:
                item.add_marker(pytest.mark.skip(f"Windows has no {feature}{EXPECTED_SUFFIX}"))


@pytest.fixture(autouse=True)
def _skip_symlink_tests_under_wine(monkeypatch):
    """Wine 8 reports success without creating the symlink."""
    if hasattr(ctypes.windll.ntdll, "wine_get_version"):
        monkeypatch.setattr(Path, "symlink_to", _skip_symlink_test)


def _skip_symlink_test(link, *_, **__):
    if not link.name.endswith("current"):  # pytest's own link to its newest temporary directory
        pytest.skip(f"Wine has no symlinks{EXPECTED_SUFFIX}")
