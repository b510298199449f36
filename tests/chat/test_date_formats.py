"""`strftime_now` accepts glibc's unpadded directives, which Windows rejects."""

from datetime import datetime

from puna.chat.sandbox import compile_template, render_template


def test_unpadded_directives_render_as_with_glibc():
    template = compile_template("{{ strftime_now('%-d/%-m %d %B %-H:%M 100%%-d') }}")

    assert render_template(template, {}, datetime(2026, 3, 7, 0, 5)) == "7/3 07 March 0:05 100%-d"
