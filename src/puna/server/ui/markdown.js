// Builds DOM nodes from the tree that /api/markdown returns, and keeps them up to date while a reply streams.

import { fetchJson } from "./api.js";
import { copyText, createElement, createIconButton, updateChildren } from "./dom.js";

// Parsing takes CPU time from generation. It pauses between requests, and new text is appended unparsed meanwhile.
const MIN_PAUSE_MS = 200;
const PAUSE_PER_REQUEST_MS = 10;
const MAX_PAUSE_MS = 3000;
const PLAIN_TEXT = /^[\p{L}\p{N} ,.'’"?!;]*$/u;

function renderCodeBlock(language, children) {
  const code = createElement("code", {}, children);
  const copyButton = createIconButton("copy", "Copy code", () => copyText(code.textContent));
  const caption = createElement("div", { className: "code-caption" }, createElement("span", {}, language), copyButton);
  return createElement("div", { className: "code" }, caption, createElement("pre", {}, code));
}

function renderNode(node) {
  if (typeof node === "string") return node;
  const children = node.children.map(renderNode);
  if (node.tag === "pre") return renderCodeBlock(node.language, children);
  const element = createElement(node.tag, {}, children);
  if (node.href) Object.assign(element, { href: node.href, title: node.href, target: "_blank", rel: "noreferrer" });
  if ("start" in node) element.start = node.start;
  if (node.kind ?? node.align) element.className = node.kind ?? node.align;
  return node.tag === "table" ? createElement("div", { className: "table" }, element) : element;
}

// Returns the element of `lastBlock` that the text after `parsedText` probably continues, or null.
function findOpenElement(lastBlock, parsedText) {
  if (!lastBlock || lastBlock.matches("hr")) return null;
  if (lastBlock.matches(".code")) return /(```|~~~)$/.test(parsedText.trimEnd()) ? null : lastBlock.querySelector("code");
  return lastBlock.matches("ul, ol") ? lastBlock.lastElementChild : lastBlock;
}

const wrapInFence = (json) => `~~~json\n${json}`; // no line of JSON can start with a tilde

// Shows `reply.content` in `element`. Call `update` when the reply changes. `onParsed` runs once `reply.nodes` is set.
export class MarkdownView {
  element = createElement("div", { className: "content" });
  #unparsedText = createElement("span", { className: "unparsed" });
  #blocks = []; // { json, element } for each top-level node
  #parsedLength = 0;
  #isParsing = false;
  #isStreaming = false;
  #endPause = null;
  #reply;
  #onParsed;

  constructor(reply, onParsed) {
    this.#reply = reply;
    this.#onParsed = onParsed;
    if (reply.nodes) this.#showNodes(reply.nodes, reply.content.length);
  }

  update(isStreaming) {
    this.#isStreaming = isStreaming;
    this.#showUnparsedText();
    if (!isStreaming) this.#endPause?.();
    if (!this.#isParsing) this.#parseUntilCurrent();
  }

  #needsParsing() {
    const newText = this.#reply.content.slice(this.#parsedLength);
    if (!this.#isStreaming) return Boolean(newText);
    return Boolean(newText) && !(this.#parsedLength && PLAIN_TEXT.test(newText));
  }

  async #parseUntilCurrent() {
    this.#isParsing = true;
    try {
      while (this.#needsParsing()) {
        const { content, isJson } = this.#reply;
        const startTime = performance.now();
        const { nodes } = await fetchJson("markdown", { text: isJson ? wrapInFence(content) : content });
        this.#showNodes(nodes, content.length);
        if (this.#isStreaming) await this.#pause(Math.min(MIN_PAUSE_MS + PAUSE_PER_REQUEST_MS * (performance.now() - startTime), MAX_PAUSE_MS));
      }
      this.#cacheNodes();
    } catch {
      await this.#pause(MAX_PAUSE_MS); // the text stays unparsed
    }
    this.#isParsing = false;
  }

  #pause(milliseconds) {
    return new Promise((resolve) => {
      this.#endPause = resolve;
      setTimeout(resolve, milliseconds);
    });
  }

  // A reply with the status "streaming" may still be growing in another tab.
  #cacheNodes() {
    if (this.#reply.nodes || this.#reply.status === "streaming" || !this.#reply.content) return;
    this.#reply.nodes = this.#blocks.map(({ json }) => JSON.parse(json));
    this.#onParsed();
  }

  // Unchanged blocks keep their elements, and so the user's selection.
  #showNodes(nodes, parsedLength) {
    this.#blocks = nodes.map((node, index) => {
      const json = JSON.stringify(node);
      return this.#blocks[index]?.json === json ? this.#blocks[index] : { json, element: renderNode(node) };
    });
    this.#parsedLength = parsedLength;
    this.element.classList.toggle("json", Boolean(this.#reply.isJson));
    updateChildren(this.element, this.#blocks.map(({ element }) => element));
    this.#showUnparsedText();
  }

  #showUnparsedText() {
    const { content } = this.#reply;
    if (content.length === this.#parsedLength) return this.#unparsedText.remove();
    const parsedText = content.slice(0, this.#parsedLength);
    const parent = findOpenElement(this.#blocks.at(-1)?.element, parsedText);
    // The parser drops trailing whitespace, or in a code block only the final newline.
    const shownText = parent?.matches("code") ? parsedText.replace(/\n$/, "") : parsedText.trimEnd();
    this.#unparsedText.textContent = parent ? content.slice(shownText.length) : content.slice(this.#parsedLength).replace(/^\n+/, "");
    (parent ?? this.element).append(this.#unparsedText);
  }
}
