"""The `puna` command. A command's module is imported only when it runs."""

import gc
import os
import signal
import sys

from cyclopts import App

from puna import settings
from puna.cli.output import print_warnings
from puna.cli.stdio import StdoutError, prepare_standard_streams
from puna.errors import PunaError
from puna.system import raise_descriptor_limit
from puna.version import __version__

# Each command is implemented by the function `command` in the module of the same name in `commands/`.
COMMANDS = {
    "run": "Run a model",
    "batch": "Run a request for each line of a file",
    "serve": "Start the server",
    "launch": "Start a coding agent on a model",
    "create": "Create a model from a Modelfile, a directory or a GGUF",
    "convert": "Write a model as one GGUF file",
    "imatrix": "Measure an importance matrix for quantization",
    "show": "Show a model's details",
    "list": "List stored models",
    "ps": "List running models",
    "stop": "Unload a running model",
    "pull": "Download a model from a registry",
    "push": "Upload a model to a registry",
    "cp": "Copy a stored model",
    "rm": "Remove stored models",
    "prune": "Delete blobs that no model uses",
    "export": "Write a stored model as one archive",
    "import": "Import a model from an archive",
    "check": "Check models for corruption",
    "diff": "List the differences between two models",
    "repair": "Write a repaired copy of a GGUF",
    "split": "Split a GGUF into parts",
    "merge": "Merge the parts of a GGUF",
    "fit": "Show how a model would fit in memory",
    "tokenize": "Print the token ids of standard input",
    "eval": "Measure perplexity, and divergence from a reference model",
    "bench": "Measure a model's speed on this machine",
    "doctor": "Check this machine and puna's installation",
    "keys": "Add, list or remove named API keys",
    "completion": "Print a shell completion script",
}
ALIASES = {"list": "ls", "serve": "start"}
_MIN_DESCRIPTOR_LIMIT = 1024  # macOS allows 256 by default, and each shard of a model stays open
_COMMANDS_WITH_CLEANUP = ("launch", "create", "convert", "imatrix", "export", "import", "repair", "split", "merge")

app = App(name="puna", help="Run open language models.", version=f"puna version is {__version__}")
app.version_flags = ["--version", "-v"]
for order, (name, summary) in enumerate(COMMANDS.items()):
    module = "import_" if name == "import" else name
    app.command(f"puna.cli.commands.{module}:command", name=name, alias=ALIASES.get(name), help=summary, sort_key=order)


def main() -> None:
    gc.set_threshold(50_000)  # at the default threshold, collections take 10% of the startup time
    prepare_standard_streams()
    raise_descriptor_limit(_MIN_DESCRIPTOR_LIMIT)
    command_name = sys.argv[1] if len(sys.argv) > 1 else None
    if command_name not in ("create", "convert"):
        # Idle OpenBLAS threads spin, and only LoRA merging benefits from them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if command_name in _COMMANDS_WITH_CLEANUP:
        _install_exit_handlers()
    unknown_variables = settings.find_unknown_variables()
    print_warnings(f"ignoring the unknown variable {name}. {hint}" for name, hint in unknown_variables.items())
    try:
        _run_command(sys.argv[1:])
    except PunaError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except StdoutError as error:
        sys.exit(f"Error: cannot write to standard output: {error.strerror}. Redirect it to a writable file.")
    except BrokenPipeError:
        sys.exit(141)


def _run_command(arguments: list[str]) -> None:
    try:
        # As in Ollama, a bare --think does not consume the next argument.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        app(["--think=true" if argument == "--think" else argument for argument in arguments[:end]] + arguments[end:])
    finally:
        sys.stdout.flush()  # a failure at interpreter exit would print a traceback


def _install_exit_handlers() -> None:
    """Turn SIGTERM and SIGHUP into SystemExit, so that partial files are removed. An ignored signal stays ignored."""
    for signal_number in signal.Signals:
        if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
