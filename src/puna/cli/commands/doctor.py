"""`puna doctor`."""

from puna.cli.output import sanitize_text
from puna.errors import PunaError


def command() -> None:
    """Describe this machine, test the kernels, and give a next step for each problem. Exits 1 if a check fails."""
    from puna.tools.doctor import CHECKS, run_check

    title_width = max(map(len, CHECKS)) + 3
    failed_titles = []
    for title, check in CHECKS.items():
        findings = list(run_check(check))
        lines = []
        for finding in findings:
            lines += [finding.text, f"-> {finding.next_step}"] if finding.next_step else [finding.text]
        for index, line in enumerate(lines):
            print(f"{'' if index else title:<{title_width}}{sanitize_text(line)}", flush=True)
        if any(finding.is_failure for finding in findings):
            failed_titles.append(title)
    if failed_titles:
        raise PunaError(f"these checks failed: {', '.join(failed_titles)}. Follow the steps marked with -> above.")
