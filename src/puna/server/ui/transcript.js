// The selected chat's turns, with editing, regeneration and the choice between versions.

import { catalog, listChatModels } from "./catalog.js";
import { activeReplies, getSelectedChat, saveChat } from "./chats.js";
import { checkReadiness, focusMessageBox, submitTurn } from "./composer.js";
import { copyText, createButton, createElement, createIconButton, getElement, isSubmitKey, updateChildren } from "./dom.js";
import { subscribeToEvents } from "./events.js";
import { createReply, generateReplies } from "./generation.js";
import { renderThumbnail } from "./images.js";
import { createReplyView } from "./reply.js";
import { getSelectedModels } from "./settings.js";
import { addTurn, listBranchTurns, listVersions, selectVersion } from "./turns.js";

const SCROLL_MARGIN_PX = 40;
const scroller = getElement("scroller");
const transcript = getElement("transcript");
let viewsByTurn = new Map();
let followsEnd = true;
let lastScrollTop = 0;
let frameId = 0;

// Replaces `element` with a text box until the user saves or cancels.
function openEditor(chat, element, text, saveLabel, onSave) {
  const previousFocus = document.activeElement;
  const textBox = createElement("textarea", { value: text, ariaLabel: "Edited message", rows: Math.min(text.split("\n").length + 2, 16) });
  function closeEditor() {
    editor.replaceWith(element);
    previousFocus.focus();
  }
  function saveText() {
    if (!textBox.value.trim() || !checkReadiness(chat)) return;
    onSave(textBox.value);
    focusMessageBox();
  }
  textBox.onkeydown = (event) => {
    if (event.key === "Escape") closeEditor();
    if (!isSubmitKey(event)) return;
    event.preventDefault();
    saveText();
  };
  const buttons = createElement("div", { className: "actions" }, createButton(saveLabel, saveText, "primary"), createButton("Cancel", closeEditor));
  const editor = createElement("div", { className: "editor" }, textBox, buttons);
  element.replaceWith(editor);
  textBox.focus();
}

// The selected model answers, so that a failed request can be retried with another. Other columns are kept.
function regenerateReply(chat, turn, column) {
  if (!checkReadiness(chat)) return;
  const models = getSelectedModels();
  const reply = createReply(models.length === turn.replies.length || !column ? models[column] : turn.replies[column].model);
  const isOnlyError = turn === chat.turns.at(-1) && turn.replies.every(({ error, content }) => error && !content);
  if (isOnlyError) chat.turns.pop(); // it has no output to keep as a version
  generateReplies(chat, addTurn(chat, { ...turn, replies: turn.replies.with(column, reply) }), [reply]);
  focusMessageBox();
}

function saveEditedReply(chat, turn, column, content) {
  const { model, isJson } = turn.replies[column];
  addTurn(chat, { ...turn, replies: turn.replies.with(column, { ...createReply(model), content, isJson, status: "edited" }) });
  saveChat(chat);
}

function renderVersionButtons(chat, turn) {
  const versions = listVersions(chat, turn);
  const index = versions.indexOf(turn);
  function createStepButton(iconName, label, step) {
    return createIconButton(iconName, label, () => {
      const version = versions.at((index + step) % versions.length);
      selectVersion(chat, version);
      saveChat(chat);
      viewsByTurn.get(version).element.querySelector(`[title="${label}"]`).focus();
    });
  }
  if (versions.length < 2) return [];
  const position = createElement("small", { className: "version" }, `${index + 1}/${versions.length}`);
  return [createStepButton("previous", "Previous version", -1), position, createStepButton("next", "Next version", 1)];
}

function createTurnView(chat, turn) {
  const editMessage = () => openEditor(chat, message, turn.content, "Send", (content) => submitTurn(chat, { ...turn, content }));
  const message = createElement(
    "div",
    { className: "message" },
    createElement("article", { className: "user" }, turn.images.map((image) => renderThumbnail(chat, image)), turn.content),
    createElement(
      "div",
      { className: "actions" },
      renderVersionButtons(chat, turn),
      createIconButton("copy", "Copy message", () => copyText(turn.content)),
      createIconButton("edit", "Edit message", editMessage),
    ),
  );
  const replyViews = turn.replies.map((reply, column) => createReplyView(chat, reply, {
    regenerateReply: () => regenerateReply(chat, turn, column),
    editReply: () => openEditor(chat, replyViews[column].element, reply.content, "Save", (content) => saveEditedReply(chat, turn, column, content)),
  }));
  const replies = createElement("div", { className: "replies" }, replyViews.map(({ element }) => element));
  return { element: createElement("div", { className: replyViews.length > 1 ? "turn comparison" : "turn" }, message, replies), replyViews };
}

function renderTranscript() {
  const chat = getSelectedChat();
  const turns = listBranchTurns(chat);
  if (!viewsByTurn.has(turns.at(-1))) followsEnd = turns.at(-1) === chat.turns.at(-1) || !viewsByTurn.has(turns[0]);
  viewsByTurn = new Map(turns.map((turn) => [turn, viewsByTurn.get(turn) ?? createTurnView(chat, turn)]));
  updateChildren(transcript, [...viewsByTurn.values()].map(({ element }) => element));
  for (const { replyViews } of viewsByTurn.values()) for (const view of replyViews) view.update();
  getElement("welcome").hidden = turns.length > 0;
  getElement("no-models").hidden = !catalog.isListed || listChatModels().length > 0;
  getElement("greeting").hidden = !listChatModels().length;
  getElement("listing-error").textContent = catalog.error;
}

function updateReplies() {
  frameId = 0;
  const streamingTurn = [...viewsByTurn.keys()].findLast(({ replies }) => replies.some((reply) => activeReplies.has(reply)));
  for (const view of viewsByTurn.get(streamingTurn)?.replyViews ?? []) view.update();
}

// The view follows new output until the user scrolls up.
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < SCROLL_MARGIN_PX;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastScrollTop);
  lastScrollTop = scroller.scrollTop;
};
transcript.addEventListener("click", ({ target }) => target.closest("[aria-expanded], summary") && (followsEnd = false));
const resizeObserver = new ResizeObserver(() => followsEnd && scroller.scrollTo({ top: scroller.scrollHeight }));
resizeObserver.observe(transcript);
resizeObserver.observe(scroller);
subscribeToEvents(["selection", "chats", "models"], renderTranscript);
subscribeToEvents(["reply"], () => (frameId ||= requestAnimationFrame(updateReplies)));
