"""/api/markdown's tree. The expected HTML is written from the CommonMark and GitHub Flavored Markdown rules."""

# ruff: noqa: E501 - an expected document reads best on one line

from html import escape

import pytest

from puna.errors import RequestError
from puna.server.api.native.markdown import MAX_TEXT_LENGTH
from puna.server.ui.markdown import parse_markdown

EXPECTED_HTML = {
    "a *b* **c *d* e** ~~f~~ `*g*` \\*h": "<p>a <em>b</em> <strong>c <em>d</em> e</strong> <s>f</s> <code>*g*</code> *h</p>",
    "snake_case_name, 2 * 3 * 4, setup.py": "<p>snake_case_name, 2 * 3 * 4, setup.py</p>",
    "***both***": "<p><em><strong>both</strong></em></p>",
    "# A\n***\nB\n---\n> b\nc  \nd": "<h1>A</h1><hr></hr><h2>B</h2><blockquote><p>b\nc<br></br>d</p></blockquote>",
    "3. a\n   - b\n\n4. c": "<ol start=3><li><p>a</p><ul><li>b</li></ul></li><li><p>c</p></li></ol>",
    "    if x:\n        y": "<pre>if x:\n    y</pre>",
    "- a\n  ```text\n  if x:\n      y\n  ```": "<ul><li>a<pre language=text>if x:\n    y</pre></li></ul>",
    "```\nnot *yet* closed": "<pre>not *yet* closed</pre>",
    "```py\nif 1: # <b>\n\t'a'\n```": "<pre language=py><span kind=keyword>if</span> <span kind=number>1</span>: <span kind=comment># &lt;b&gt;</span>\n\t<span kind=string>'</span><span kind=string>a</span><span kind=string>'</span></pre>",
    "| a | b |\n|-|-:|\n| 1 | \\| |": "<table><thead><tr><th>a</th><th align=right>b</th></tr></thead><tbody><tr><td>1</td><td align=right>|</td></tr></tbody></table>",
    "![x](http://localhost/a.png)": "<p><a href=http://localhost/a.png>x</a></p>",
    "[x][1] http://localhost/b.\n\n[1]: http://localhost/a": "<p><a href=http://localhost/a>x</a> <a href=http://localhost/b>http://localhost/b</a>.</p>",
    "[a](javascript:alert(1)) [b](/api/tags) ![c](data:image/png;base64,AA)": "<p>[a](javascript:alert(1)) [b](/api/tags) ![c](data:image/png;base64,AA)</p>",
    "<script>a</script> &copy;": "<p>&lt;script&gt;a&lt;/script&gt; ©</p>",
}  # fmt: skip


def serialize_node(node):
    if isinstance(node, str):
        return escape(node, quote=False)
    attributes = "".join(
        f" {name}={value}" for name, value in node.items() if value and name not in ("tag", "children")
    )
    return f"<{node['tag']}{attributes}>{''.join(map(serialize_node, node['children']))}</{node['tag']}>"


def join_text(nodes):
    return "".join(node if isinstance(node, str) else join_text(node["children"]) for node in nodes)


@pytest.mark.parametrize("text", EXPECTED_HTML)
def test_the_tree_follows_commonmark(text):
    assert "".join(map(serialize_node, parse_markdown(text))) == EXPECTED_HTML[text]


@pytest.mark.parametrize("language", ["python", "console", "json", "c", "yaml", "no-such-language"])
@pytest.mark.parametrize("code", ["\n\n  $ a = [1,\n\t2]  \n", "\ufeffx", "", "y" * 600])
def test_highlighting_keeps_every_character(language, code):
    assert join_text(parse_markdown(f"```{language}\n{code}\n```")) == code


def test_repeated_link_references_cannot_inflate_the_response():
    with pytest.raises(RequestError, match="the links in `text` exceed"):
        parse_markdown("[a] " * 200 + "\n\n[a]: http://localhost/" + "b" * 10_000)


def test_padded_table_rows_cannot_inflate_the_response(monkeypatch):
    monkeypatch.setattr("puna.server.ui.markdown._MAX_TOKEN_COUNT", 1000)

    with pytest.raises(RequestError, match="exceeds 1,000 Markdown tokens"):
        parse_markdown("|a" * 30 + "\n" + "|-" * 30 + "\n" + "a\n" * 30)


@pytest.mark.parametrize("text", ["[" * MAX_TEXT_LENGTH, ">" * 99 + "a\n" * 49_000], ids=["inline", "block"])
def test_parsing_stops_at_the_cpu_time_limit(monkeypatch, text):
    monkeypatch.setattr("puna.server.ui.markdown._PARSE_CPU_SECONDS", 0.02)

    with pytest.raises(RequestError, match="seconds of CPU time"):
        parse_markdown(text)


def test_the_route_limits_nesting_and_length(server):
    response = server.http.post("/api/markdown", json={"text": "a" * (MAX_TEXT_LENGTH + 1)})

    assert join_text(server.post("/api/markdown", text="*" * 3000 + "a" + "*" * 3000)["nodes"]) == "a"
    assert server.post("/api/markdown", text="") == {"nodes": []}
    assert response.status_code == 400
    assert "`text`" in response.json()["error"]
