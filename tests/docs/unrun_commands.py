"""The commands in the manual's `sh` blocks, which test_examples.py cannot run, with the reason for each."""

REASONS_BY_PATTERN = {
    r"python3 -m venv |source \.venv/|pip install ": "installs from the network, as scripts/install does",
    r"(printf .* \| )?sudo |docker ": "needs root and systemd, or a Docker engine",
    r"puna launch ": "tests/agents runs each agent",
    r"ray start |puna serve --ray ": "tests/integrations runs a cluster",
    r"\w+_API_BASE=.* aider |lm_eval ": "needs a large third-party program",
    r"(\w+=\w+ )?scripts/test": "runs the tests",
}
