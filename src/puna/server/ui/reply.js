// The view of one reply: its thinking, content, error, metrics and buttons.

import { activeReplies, saveChat } from "./chats.js";
import { copyText, createButton, createElement, createIconButton, createPanelToggle, renderError } from "./dom.js";
import { formatCount, formatRate, joinFields } from "./format.js";
import { readLogprobs, readPrompt } from "./generation.js";
import { MarkdownView } from "./markdown.js";
import { renderTokens } from "./tokens.js";

const STATUS_LABELS = { streaming: "Incomplete", stopped: "Stopped", edited: "Edited", failed: "" };

function formatMetrics(metrics) {
  const { eval_count: tokenCount = 0, prompt_eval_count: promptCount = 0, prompt_cached_count: cachedCount } = metrics;
  return joinFields(
    `${formatCount(tokenCount)} tokens`,
    tokenCount > 1 && formatRate(((tokenCount - 1) / metrics.eval_duration) * 1e9),
    `${formatCount(promptCount)} prompt tokens${cachedCount ? `, ${formatCount(cachedCount)} cached` : ""}`,
    metrics.done_reason === "length" && (metrics.out_of_memory ? "truncated: out of memory" : "truncated at the token limit"),
    metrics.dropped_messages && `${metrics.dropped_messages} old messages dropped`,
  );
}

async function renderPrompt(chat, reply) {
  const prompt = await readPrompt(chat, reply);
  return prompt === undefined ? createElement("small", {}, "No prompt was recorded.") : createElement("pre", { className: "prompt" }, prompt);
}

function renderFooter(chat, reply, article, actions) {
  const hasFailed = reply.status === "failed";
  return createElement(
    "footer",
    { className: "actions" },
    reply.content && createIconButton("copy", "Copy reply", () => copyText(reply.content)),
    reply.content && createIconButton("edit", "Edit reply", actions.editReply),
    hasFailed ? createButton("Retry", actions.regenerateReply) : createIconButton("redo", "Regenerate", actions.regenerateReply),
    reply.status !== "edited" && createPanelToggle("Prompt", article, () => renderPrompt(chat, reply), "quiet"),
    reply.hasLogprobs && createPanelToggle("Probabilities", article, async () => renderTokens((await readLogprobs(chat, reply)) ?? []), "quiet"),
    createElement("small", {}, STATUS_LABELS[reply.status] ?? formatMetrics(reply.metrics)),
  );
}

// Returns { element, update }. `actions` has the callbacks `editReply` and `regenerateReply`.
export function createReplyView(chat, reply, actions) {
  let wasStreaming = false;
  // A tab that only displays the chat must not save its copy, which may be outdated.
  const markdown = new MarkdownView(reply, () => wasStreaming && saveChat(chat));
  const thinkingText = createElement("div");
  const thinking = createElement("details", { className: "thinking", open: !reply.content }, createElement("summary", {}, "Thinking"), thinkingText);
  const article = createElement("article", { className: "assistant" }, createElement("h3", {}, reply.model), thinking, markdown.element);
  let hadContent = Boolean(reply.content);
  let hasFooter = false;

  function update() {
    const isStreaming = activeReplies.has(reply);
    wasStreaming ||= isStreaming;
    article.ariaBusy = String(isStreaming);
    thinking.hidden = !reply.thinking;
    if (thinkingText.textContent !== reply.thinking) thinkingText.textContent = reply.thinking;
    if (reply.content && !hadContent) thinking.open = false;
    hadContent = Boolean(reply.content);
    markdown.update(isStreaming);
    if (isStreaming || hasFooter) return;
    hasFooter = true;
    if (reply.error) article.append(renderError(reply.error));
    article.append(renderFooter(chat, reply, article, actions));
  }

  return { element: article, update };
}
