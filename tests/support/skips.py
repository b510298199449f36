"""The pytest plugin behind `--fail-on-skip`, with which CI cannot pass by skipping tests."""

import pytest

# A skip whose reason ends with this suffix stays a skip.
EXPECTED_SUFFIX = " (expected)"


def fail_unexpected_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, reason = report.longrepr
        if not reason.endswith(EXPECTED_SUFFIX):
            report.outcome = "failed"
            report.longrepr = f"{path}:{line_number}: unexpected skip. {reason}"
    return report


class SkipChecker:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return fail_unexpected_skip((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return fail_unexpected_skip((yield))
