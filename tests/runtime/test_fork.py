"""Models in a forked child process."""

import subprocess
import sys

PROGRAM = """
import os, signal, sys, puna

model = puna.load(sys.argv[1])
expected = model.generate("Hi", num_predict=4, temperature=0).content
stream = model.stream("Hi", num_predict=10**9, shift=True, ignore_eos=True)
next(stream)
if not (pid := os.fork()):
    signal.alarm(100)
    for use_model in (lambda: model.chat("Hi"), lambda: model.logits([1]), lambda: model.tokenize("Hi"), model.stats,
                      lambda: list(stream)):
        try:
            use_model()
        except puna.PunaError as error:
            print("after `fork`" in str(error))
    model.close()
    sys.exit(0)
stream.close()
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
print(model.generate("Hi", num_predict=4, temperature=0).content == expected)
"""


def test_model_after_fork_raises_in_the_child_and_works_in_the_parent(tiny_directory):
    result = subprocess.run([sys.executable, "-c", PROGRAM, tiny_directory], capture_output=True, text=True)
    assert result.stdout.split() == ["True"] * 5 + ["0", "True"], result.stderr
    assert "Traceback" not in result.stderr
