"""`puna completion`."""

from typing import Literal


def command(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a script that completes commands, flags and model names. Load it with `source <(puna completion bash)`.

    Parameters
    ----------
    shell
        The shell that will read it.
    """
    from puna.cli.main import app

    print(app.generate_completion(shell=shell))
