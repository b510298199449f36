"""What is recorded of a release, and read again from the current code, through public interfaces only."""

import json
import subprocess
import sys

import puna

TEXT = "The ﬁrst 12345 things in Malmö <|im_start|> <extra> the  end\n"
TOKEN_IDS = [1, 70, 261, 15, 200, 262, 33, 99]
# `check` exits with 1 on the corrupt file, so the exit status is recorded too.
JSON_COMMANDS = {
    "check": "check custom.gguf --json",
    "check corrupt": "check corrupt.gguf --json",
    "check split": "check split-00001-of-00003.gguf --json",
    "check store": "check --json",
    "fit": "fit created --json",
    "bench": "bench created --prompt 8 --depth 0 --streams 2 --tokens 2 --rounds 1 --threads 1 --json",
}


def run_puna(*arguments, check=True):
    result = subprocess.run([sys.executable, "-m", "puna", *arguments], capture_output=True, text=True)
    assert not (check and result.returncode), result.stderr
    return result


def run_json_command(name):
    result = run_puna(*JSON_COMMANDS[name].split(), check=False)
    assert result.stdout, result.stderr
    return {"exit_status": result.returncode, "output": json.loads(result.stdout)}


def evaluate_model(name):
    with puna.load(name) as model:
        return {
            "token_ids": model.tokenize(TEXT),
            "logits": [round(float(logit), 4) for logit in model.logits(TOKEN_IDS)[0]],
            "chat_prompt_tokens": model.chat("Hello", num_predict=1).done.prompt_tokens,
        }


def fetch_responses(server):
    """The JSON of each route. `/api/stats` is requested last, so that it describes a loaded model."""
    responses = {
        "/api/show": server.post("/api/show", model="created"),
        "/api/language": server.post("/api/language", model="created"),
    }
    server.post("/api/generate", model="created", prompt="Hello", stream=False, options={"num_predict": 2})
    return responses | {"/api/stats": server.get_stats()}
