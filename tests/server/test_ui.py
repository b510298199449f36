"""The web page, in headless browsers against a real server.

Tests that take `any_tab` run in Chromium and Firefox, and the others in Chromium. They are in one module, so that
each browser starts once.
"""

import json
import re

import pytest

from puna.server.api_keys import add_key
from puna.store import Store
from tests.support.browser import (
    PHONE_VIEWPORT,
    click_button,
    expect,
    launch_chromium,
    launch_firefox,
    open_page,
    playwright,
    pull_model,
    reload_page,
    select_model,
    send_message,
    wait_for_replies,
)
from tests.support.images import make_solid_png, to_base64
from tests.support.model_store import HELLO, SUPPRESS_EOS_BIAS, THINKING_TEXT, UNICODE_TEXT, add_model, populate_store
from tests.support.registry import MockRegistry
from tests.support.scripted import write_scripted_directory
from tests.support.scripted_vision import write_scripted_vision_directory
from tests.support.server import run_server, wait_until

CODE = 'if x:\n    print("<b>")'
MARKUP = [
    "## Title\n",
    "<img src=x onerror=alert(1)> **bold**",
    " [a](javascript:alert(1))\n",
    f"```python\n{CODE}\n```\n",
    "\n    for y:\n        z\n\n",
    f"{'| Population ' * 8}|\n{'|--:' * 8}|\n{'| 1,234,567.89 ' * 8}|",
]
IMAGE_REPLY = "A red square."


@pytest.fixture(scope="module")
def driver():
    with playwright.sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="module")
def chromium_tab(driver):
    return launch_chromium(driver)


@pytest.fixture(scope="module")
def firefox_tab(driver, peers_directory):
    return launch_firefox(driver, peers_directory)


@pytest.fixture(params=["chromium", "firefox"])
def any_tab(request):
    return request.getfixturevalue(f"{request.param}_tab")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ui")
    root = populate_store(directory)
    add_model(root, "markup", write_scripted_directory(directory / "markup", MARKUP))
    add_model(root, "vision", write_scripted_vision_directory(directory / "vision", ["A red", " square."]))
    return Store(root)


@pytest.fixture(scope="module")
def server(store):
    with run_server(store.root.parent) as server:
        yield server


@pytest.fixture
def page(chromium_tab, server):
    with open_page(chromium_tab, server) as page:
        yield page


def read_rate(page, figure_id):
    match = re.fullmatch(r"([\d,.]+) tokens/s", page.locator(f"#{figure_id} output").text_content())
    return float(match[1].replace(",", "")) if match else 0


def assert_monitor_matches_api(page, server, model):
    """Both sides use the engine's timestamps, so the machine's load changes them equally."""
    server.wait_until_idle()
    for _ in range(2):  # once the second poll starts, the monitor has sampled the idle server
        with page.expect_request("**/api/stats"):
            pass

    body = {"prompt": "many words " * 60, "logit_bias": SUPPRESS_EOS_BIAS, "options": {"num_predict": 50}}
    reply = server.post("/api/generate", model=model, stream=False, **body)

    prefill_count = reply["prompt_eval_count"] - reply["prompt_eval_cached_count"]
    expected = [
        reply["eval_count"] / reply["eval_duration"] * 1e9,
        prefill_count / reply["prompt_eval_duration"] * 1e9,
    ]
    wait_until(lambda: [read_rate(page, "speed"), read_rate(page, "prefill")] == pytest.approx(expected, rel=0.1))


def test_a_first_session_from_an_empty_store(any_tab, store, tmp_path):
    (tmp_path / "red.png").write_bytes(make_solid_png("red"))
    with (
        MockRegistry() as registry,
        run_server(tmp_path, PUNA_API_KEY="right") as server,
        open_page(any_tab, server) as page,
    ):
        server.http.headers["Authorization"] = "Bearer right"
        hello, vision = (registry.publish(store, store.get_model(name), f"team/{name}") for name in ("hello", "vision"))
        expect(page.locator("#key")).to_be_focused()
        expect(page.locator("#key-error")).to_be_hidden()
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#key-error")).to_have_text("The server rejected that key.")
        page.fill("#key", "right")
        page.press("#key", "Enter")

        page.get_by_role("link", name="Pull a model").click()
        for name in (hello, vision):
            expect(pull_model(page, name)).to_contain_text("Pulled")
        page.click("#new-chat")
        send_message(page, hello, "First question")
        wait_for_replies(page, 1)
        page.click("#new-chat")
        reload_page(page)
        page.get_by_role("link", name="First question").click()
        expect(page.locator(".content")).to_have_text(HELLO)

        select_model(page, vision)
        page.set_input_files("#image-files", tmp_path / "red.png")
        expect(page.locator("#attachments img")).to_have_count(1)
        send_message(page, vision, "What is this?")
        click_button(reply := wait_for_replies(page, 2), "Prompt")
        expect(reply.locator(".content")).to_have_text(IMAGE_REPLY)
        expect(reply.locator(".prompt")).to_contain_text("<image>")
        expect(page.locator("article.user img")).to_have_js_property("naturalWidth", 8)

        page.click("#new-chat")
        page.click("#compare")
        select_model(page, vision, "#second-model")
        send_message(page, hello)
        wait_for_replies(page, 2)
        expect(page.locator(".content")).to_have_text([HELLO, IMAGE_REPLY])
        left, right = (article.bounding_box() for article in page.locator("article.assistant").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

        assert_monitor_matches_api(page, server, hello)

        page.click("#models-link")
        for answer, expected_count in (("Cancel", 2), ("Delete", 1)):
            click_button(page.locator("#stored .card", has_text=vision), "Delete")
            click_button(page.locator("#confirm-dialog"), answer)
            expect(page.locator("#stored .card")).to_have_count(expected_count)
        assert [model["name"] for model in server.http.get("/api/tags").json()["models"]] == [hello]

        server.process.kill()
        expect(page.locator("#connection")).to_contain_text("cannot be reached")
        expect(page.locator("#monitor output")).to_have_text(["–"] * 3)
        expect(page.locator("#loaded")).to_have_text("Disconnected")


def tab_to(page, selector, key="Tab"):
    for _ in range(30):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"30 presses of {key} did not reach {selector}")


def test_a_dark_phone_by_keyboard_alone(any_tab, server):
    with open_page(any_tab, server, PHONE_VIEWPORT) as page:
        expect(page.locator("#model")).to_contain_text("markup:latest")
        expect(page.locator("#message")).to_be_focused()
        tab_to(page, "#model", "Shift+Tab")
        page.keyboard.press("m")
        expect(page.locator("#model")).to_have_value("markup:latest")
        tab_to(page, "#message")
        page.keyboard.type("Hi\n")
        content = wait_for_replies(page, 1).locator(".content")

        expect(content.locator("td")).to_have_count(8)
        expect(page.locator("#message")).to_be_focused()
        expect(page.locator("body")).to_have_css("background-color", "rgb(28, 26, 24)")
        expect(content.locator("p")).to_have_text("<img src=x onerror=alert(1)> bold [a](javascript:alert(1))")
        expect(content.locator("img, a, b")).to_have_count(0)
        expect(content.locator("strong")).to_have_text("bold")
        expect(content.locator(".keyword")).to_have_text("if")
        assert content.locator("pre").all_text_contents() == [CODE, "for y:\n    z"]
        assert content.locator("td").first.bounding_box()["height"] < 45  # one line
        assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= innerWidth)")

        tab_to(page, ".code:has(.keyword) button", "Shift+Tab")
        page.keyboard.press("Enter")
        tab_to(page, "#message")
        page.keyboard.press("Control+v")
        expect(page.locator("#message")).to_have_value(CODE)

        tab_to(page, "#show-sidebar", "Shift+Tab")
        page.keyboard.press("Enter")
        tab_to(page, "#models-link")
        page.keyboard.press("Enter")
        expect(page.locator("#sidebar")).to_be_hidden()
        expect(page.locator("#pull-name")).to_be_focused()


def test_a_reply_shows_its_prompt_as_sent_and_its_probabilities(page, server):
    server.http.post("/api/copy", json={"source": "unicode", "destination": "changing"})
    page.click("#new-chat")  # lists the models again
    expect(send_message(page, "hello").locator("footer")).to_contain_text("4 tokens")
    reply = send_message(page, "changing", "And <b>you</b>?")
    expect(wait_for_replies(page, 2).locator(".content")).to_have_text(UNICODE_TEXT)
    turns = [("user", "Hi"), ("assistant", HELLO), ("user", "And <b>you</b>?")]
    body = {"model": "changing", "messages": [{"role": role, "content": text} for role, text in turns]}
    rendered = server.post("/api/chat", **body, _debug_render_only=True)["_debug_info"]["rendered_template"]
    server.http.request("DELETE", "/api/delete", json={"model": "changing"})
    reload_page(page)

    click_button(reply, "Prompt")
    first = page.locator("article.assistant").first
    click_button(first, "Probabilities")
    first.locator(".tokens span").first.press("ArrowRight")

    assert reply.locator(".prompt").text_content() == rendered
    expect(page.locator("article.user").last).to_have_text("And <b>you</b>?")
    expect(first.locator(".tokens span")).to_have_text(["Hello", " there,", " world!"])
    expect(first.locator(".alternatives div")).to_have_count(5)
    expect(first.locator(".alternatives .chosen")).to_have_text('" there,"100.0%')
    click_button(reply, "Regenerate")
    expect(reply.get_by_role("alert")).to_contain_text("The model changing:latest is not in the store")


def test_thinking_is_separate_from_content(page):
    reply = send_message(page, "thinker")

    expect(reply.locator(".content")).to_have_text(HELLO)
    expect(reply.locator("details div")).to_have_text(THINKING_TEXT)
    expect(page.locator("#think")).to_be_visible()


def edit_message(page, button, text):
    button.click()
    page.get_by_label("Edited message").fill(text)
    page.keyboard.press("Enter")


def test_editing_and_regenerating_keep_earlier_versions(page):
    send_message(page, "hello", "One")
    edit_message(page, wait_for_replies(page, 1).get_by_label("Edit reply"), "Edited")
    with page.expect_request("**/api/chat") as sent:
        send_message(page, "hello", "Two")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["One", "Edited", "Two"]
    reply = wait_for_replies(page, 2)

    select_model(page, "unicode")
    click_button(reply, "Regenerate")
    expect(page.locator(".content")).to_have_text(["Edited", UNICODE_TEXT])
    wait_for_replies(page, 2)
    edit_message(page, page.get_by_label("Edit message").first, "Three")
    expect(page.locator("article.user")).to_have_text(["Three"])
    wait_for_replies(page, 1)
    reload_page(page)
    click_button(page, "Previous version")

    expect(page.locator("article.user")).to_have_text(["One", "Two"])
    expect(page.locator(".version")).to_have_text(["2/3", "2/2"])
    click_button(reply, "Copy reply")
    page.press("#message", "Control+v")
    expect(page.locator("#message")).to_have_value(UNICODE_TEXT)


def export_chat(page, title, button_name):
    click_button(page, f"Options for {title}")
    with page.expect_download() as download:
        click_button(page, button_name)
    return download.value.path().read_text()


def test_chats_are_renamed_searched_exported_and_deleted(page, server):
    for model, text in (("hello", "Apples"), ("unicode", "Pears")):
        page.click("#new-chat")
        send_message(page, model, text)
        wait_for_replies(page, 1)
    links = page.locator("#chat-list a")
    with page.context.new_page() as other_tab:
        other_tab.goto(f"{server.url}/ui")
        expect(other_tab.locator("#chat-list a")).to_have_text(["Pears", "Apples"])
        click_button(page, "Options for Apples")
        page.keyboard.type("Fruit\n")
        expect(other_tab.locator("#chat-list a")).to_have_text(["Pears", "Fruit"])
    page.fill("#search", "WORLD")
    expect(links).to_have_text(["Fruit"])

    messages = [{"role": "user", "content": "Apples"}, {"role": "assistant", "content": HELLO}]
    expected_json = {"title": "Fruit", "conversations": [{"model": "hello:latest", "messages": messages}]}
    expected_markdown = f"# Fruit\n\n## User\n\nApples\n\n## hello:latest\n\n{HELLO}\n"
    assert json.loads(export_chat(page, "Fruit", "Export JSON")) == expected_json
    assert export_chat(page, "Fruit", "Export Markdown") == expected_markdown
    click_button(page, "Options for Fruit")
    click_button(page.locator("#chat-dialog"), "Delete")
    click_button(page.locator("#confirm-dialog"), "Delete")
    expect(links).to_have_count(0)
    reload_page(page)
    expect(links).to_have_text(["Pears"])


def mock_chat_stream(page):
    """Replace the page's /api/chat responses with a stream that the test writes through `write_chunk`."""
    script = """() => {
        const sendRequest = fetch;
        const stream = new TextEncoderStream();
        window.chatWriter = stream.writable.getWriter();
        fetch = async (url, options) =>
            options.body?.includes("top_logprobs") ? new Response(stream.readable) : sendRequest(url, options);
    }"""
    page.evaluate(script)


def write_chunk(page, content, done=False):
    script = "async ([line, done]) => { await chatWriter.write(line); if (done) await chatWriter.close(); }"
    page.evaluate(script, [json.dumps({"message": {"content": content}, "done": done}) + "\n", done])


def test_two_tabs_keep_their_drafts_and_concurrent_replies(page, server):
    with page.context.new_page() as other_tab:
        other_tab.goto(f"{server.url}/ui")
        select_model(other_tab, "hello")
        other_tab.fill("#message", "Two")
        mock_chat_stream(page)
        mock_chat_stream(other_tab)
        send_message(page, "hello", "One")
        write_chunk(page, "First")
        expect(other_tab.locator("#chat-list a")).to_have_text(["One"])
        expect(other_tab.locator("#message")).to_have_value("Two")

        other_tab.click("#chat-list a")
        expect(other_tab.locator(".content")).to_have_text(["First"])
        send_message(other_tab, "hello", "Three")
        write_chunk(other_tab, "Second", done=True)
        wait_for_replies(other_tab, 2)
        expect(page.locator("#stop")).to_be_visible()
        page.fill("#search", "Second")
        expect(page.locator("#chat-list a")).to_have_count(1)  # this tab has received the other's reply
        write_chunk(page, " reply", done=True)
        expect(other_tab.locator(".content").first).to_have_text("First reply")
    reload_page(page)

    expect(page.locator(".content")).to_have_text(["First reply", "Second"])


def test_a_reload_during_a_reply_keeps_its_text(page):
    mock_chat_stream(page)
    page.evaluate("void (setInterval = () => {})")  # disables the periodic save
    reply = send_message(page, "hello")
    write_chunk(page, "Partial")
    expect(reply.locator(".content")).to_have_text("Partial")
    page.evaluate("dispatchEvent(new Event('beforeunload'))")
    reload_page(page)

    expect(reply.locator(".content")).to_have_text("Partial")
    expect(reply.locator("footer")).to_contain_text("Incomplete")


def test_a_draft_that_exceeds_the_storage_quota_shows_a_warning(page):
    page.evaluate("void (Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); })")
    page.fill("#message", "Hi")

    expect(page.locator("#storage-warning")).to_contain_text("storage is full")


def test_a_draft_and_a_schema_survive_a_reload(page):
    select_model(page, "hello")
    page.click("#show-settings")
    page.fill("[name=schema]", '{"const": ')
    page.fill("#message", "Hi")
    page.press("#message", "Enter")
    expect(page.locator("#schema-error")).to_contain_text("not valid JSON")
    page.fill("[name=schema]", '{"const": {"a": "*b*"}}')
    page.fill("[name=temperature]", "0")
    reload_page(page)

    expect(page.locator("#message")).to_have_value("Hi")
    expect(page.locator("#model")).to_have_value("hello:latest")
    with page.expect_request("**/api/chat") as sent:
        page.click("#send")

    assert sent.value.post_data_json["options"] == {"temperature": 0}
    expect(wait_for_replies(page, 1).locator(".content pre")).to_have_text(re.compile(r'^\{\s*"a":\s*"\*b\*"\s*\}$'))


def test_a_double_click_on_send_leaves_the_reply_streaming_until_stop(page):
    unbounded_fields = {"logit_bias": SUPPRESS_EOS_BIAS, "shift": True}
    script = """(fields) => {
        const sendRequest = fetch;
        const addFields = (body) => JSON.stringify({ ...JSON.parse(body), ...fields });
        fetch = (url, options) =>
            sendRequest(url, url === "api/chat" ? { ...options, body: addFields(options.body) } : options);
    }"""
    page.evaluate(script, unbounded_fields)
    select_model(page, "tiny")
    page.fill("#message", "Hi")
    page.dblclick("#send")
    reply = page.locator("article.assistant")

    expect(page.locator("#message")).to_be_focused()
    expect(reply.locator(".content")).not_to_be_empty()
    expect(page.locator("#speed small")).to_contain_text(re.compile("peak [1-9]"))
    expect(page.locator("#memory output")).to_have_text(re.compile(r"[1-9][\d.]* [MG]B"))
    expect(page.locator("#loaded")).to_contain_text("1 running")
    page.click("#stop")

    expect(reply.locator("footer")).to_contain_text("Stopped")
    expect(page.locator("#loaded")).to_contain_text("0 running")
    expect(page.locator("#message")).to_be_focused()


def test_an_error_is_worded_for_the_page_and_can_be_retried(page):
    page.click("#show-settings")
    page.fill("[name=num_ctx]", "32")
    reply = send_message(page, "hello", "many words " * 10)

    expected = r"^The message is too long: \d+ tokens, for a context of 32 tokens\. Shorten it, or raise Context length"
    expect(reply.get_by_role("alert")).to_have_text(re.compile(expected))
    expect(reply).not_to_contain_text("stopped", ignore_case=True)
    page.fill("[name=num_ctx]", "")
    click_button(reply, "Retry")
    expect(reply.locator(".content")).to_have_text(HELLO)
    expect(page.locator("article.user")).to_have_text("many words " * 10)


def transfer_image(page, event_type, data):
    script = """([type, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
        const event = type === "paste"
            ? new ClipboardEvent(type, { clipboardData: transfer, bubbles: true })
            : new DragEvent(type, { dataTransfer: transfer, bubbles: true });
        document.getElementById("message").dispatchEvent(event);
    }"""
    page.evaluate(script, [event_type, list(data)])


def test_pasted_and_dropped_images_survive_a_reload_and_are_sent(page):
    images = [make_solid_png(color) for color in ("red", "green", "blue")]
    select_model(page, "hello")
    transfer_image(page, "paste", images[0])
    expect(page.locator("#attachments")).to_contain_text("does not accept images")
    select_model(page, "vision")
    expect(page.locator("#attach")).to_be_visible()
    for count, (event_type, data) in enumerate(zip(("paste", "drop", "paste"), images, strict=True), 1):
        transfer_image(page, event_type, data)
        expect(page.locator("#attachments img")).to_have_count(count)
    page.get_by_role("button", name="Remove paste.png").first.click()
    reload_page(page)

    with page.expect_request("**/api/chat") as sent:
        reply = send_message(page, "hello")

    assert sent.value.post_data_json["messages"][0]["images"] == list(map(to_base64, images[1:]))
    expect(page.locator("article.user img").first).to_have_js_property("naturalWidth", 8)
    expect(reply.get_by_role("alert")).to_contain_text("hello:latest does not accept images")


def test_a_pull_survives_a_reload_and_clears_the_verdict_of_a_check(page, store, tmp_path):
    other = Store(tmp_path / "store")
    add_model(other.root, "far", write_scripted_directory(tmp_path / "far", ["Far", " away"]))
    page.click("#models-link")
    with MockRegistry() as registry:
        name = f"{registry.host}/team/model:latest"
        pull_card = pull_model(page, name)
        expect(pull_card.get_by_role("alert")).to_contain_text("has no model")
        expect(page.locator("#pull-name")).to_have_value(name)
        reload_page(page)
        registry.publish(other, other.get_model("far"))
        registry.faults.append("slow")
        click_button(pull_card, "Retry")
        expect(pull_card.locator("progress").first).to_be_visible()
        wait_until(lambda: not registry.faults)
        reload_page(page)
        expect(pull_card).to_contain_text("Pulled")

        card = page.locator("#stored .card", has_text=name)
        model = store.get_model(name)
        weights = store.get_blob_path(model, max(model.manifest.blobs, key=lambda layer: layer.size))
        weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
        click_button(card, "Check")
        expect(card.locator(".damage").first).to_contain_text("Damage")
        pull_model(page, name)
        expect(card).not_to_contain_text("Damage")
        click_button(card, "Check")
        expect(card).to_contain_text("No damage found")


def test_a_model_is_inspected_and_unloaded(page, server):
    server.post("/api/generate", model="hello")
    page.click("#models-link")
    card = page.locator("#stored .card", has_text="hello:latest")

    click_button(card, "Unload")
    expect(card.locator(".badge")).to_be_hidden()
    click_button(card, "Inspect")

    expect(card.locator(".fit")).to_contain_text("Fits, with up to 2,048 tokens of context.")
    expect(card.locator("dd").first).to_have_text("llama")
    assert "hello:latest" not in server.http.get("/api/ps").text


def test_a_key_without_the_metrics_scope_is_asked_for_once(chromium_tab, store, tmp_path):
    secret = add_key(tmp_path / "keys.json", "ada", ["inference"])
    with (
        run_server(tmp_path, PUNA_MODELS=store.root, PUNA_API_KEYS_FILE=tmp_path / "keys.json") as server,
        open_page(chromium_tab, server) as page,
    ):
        page.fill("#key", secret)
        page.press("#key", "Enter")
        expect(page.locator("#loaded")).to_contain_text("lacks the scope “metrics”")
        page.evaluate("sessionStorage.clear()")  # as in a new tab
        page.reload()

        expect(page.locator("#model")).to_contain_text("hello:latest")
        click_button(page, "Forget the API key")
        expect(page.locator("#key")).to_be_visible()
        expect(page.locator("#key-error")).to_be_hidden()


def test_the_page_works_where_site_data_is_blocked(chromium_tab, server):
    script = """
        for (const name of location.pathname === "/ui" ? ["localStorage", "sessionStorage", "indexedDB"] : []) {
            Object.defineProperty(window, name, { get() { throw new Error("blocked"); } });
        }"""
    with chromium_tab.add_init_script(script), open_page(chromium_tab, server) as page:
        expect(send_message(page, "hello").locator(".content")).to_have_text(HELLO)
        expect(page.locator("#storage-warning")).to_contain_text("a reload will lose new messages")


def test_only_static_ui_files_are_served(server):
    policy = server.http.get("/ui/", follow_redirects=True).headers["content-security-policy"]
    sources = {source for directive in policy.split("; ") if "-src " in directive for source in directive.split()[1:]}

    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'", "blob:"}
    for name in ("__init__.py", "markdown.py", "..%2Fapp.py", "missing.js"):
        assert server.http.get(f"/ui/{name}").status_code == 404
