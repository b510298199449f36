// The logprobs view: tokens shaded by probability, and the top alternatives to the focused token.

import { createElement } from "./dom.js";

const formatProbability = (entry) => `${(100 * Math.exp(entry.logprob)).toFixed(1)}%`;

// A token that is not valid UTF-8 by itself is shown as byte escapes.
function formatToken(entry) {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(entry.bytes ?? []));
  } catch {
    return entry.bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function renderAlternatives(sampled) {
  const top = sampled.top_logprobs ?? [];
  const isSampled = (entry) => String(entry.bytes) === String(sampled.bytes);
  return (top.some(isSampled) ? top : [...top, sampled]).map((entry) =>
    createElement(
      "div",
      { className: isSampled(entry) ? "chosen" : "" },
      createElement("code", {}, JSON.stringify(formatToken(entry))),
      createElement("progress", { value: Math.exp(entry.logprob) }),
      createElement("span", {}, formatProbability(entry)),
    ),
  );
}

export function renderTokens(logprobs) {
  const detail = createElement("div", { className: "alternatives" });
  let selected;
  const tokens = logprobs.map((entry) => {
    const token = createElement("span", { tabIndex: -1, title: formatProbability(entry) }, formatToken(entry));
    token.style.setProperty("--uncertainty", 1 - Math.exp(entry.logprob));
    token.onfocus = token.onmouseenter = () => {
      if (selected) Object.assign(selected, { className: "", tabIndex: -1 });
      selected = Object.assign(token, { className: "selected", tabIndex: 0 });
      detail.replaceChildren(...renderAlternatives(entry));
    };
    return token;
  });
  tokens[0]?.onfocus();
  // The tokens are one tab stop, and the arrow keys move between them.
  const onkeydown = ({ key }) => ({ ArrowLeft: selected.previousSibling, ArrowRight: selected.nextSibling })[key]?.focus();
  return createElement("div", { className: "probabilities" }, createElement("pre", { className: "tokens", onkeydown }, tokens), detail);
}
