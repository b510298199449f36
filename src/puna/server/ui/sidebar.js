// The list of chats: search, rename, export and delete.

import { deleteChat, getSelectedChat, isChatStored, listChats, saveChat } from "./chats.js";
import { confirmDeletion, createElement, createIconButton, getElement, showDialog, showToast, updateChildren } from "./dom.js";
import { subscribeToEvents } from "./events.js";
import { exportJson, exportMarkdown } from "./export.js";

const AGE_GROUPS = [["Today", 0], ["Yesterday", 1], ["Previous 7 days", 7], ["Older", Infinity]];
const DAY_MS = 86_400_000;
const rowsByChat = new WeakMap();

async function showChatOptions(chat) {
  getElement("chat-title").value = chat.title;
  const actionPromise = showDialog(getElement("chat-dialog"));
  getElement("chat-title").select();
  const action = await actionPromise;
  if (!isChatStored(chat)) return; // another tab has deleted it
  if (action === "rename") {
    chat.title = getElement("chat-title").value.trim();
    saveChat(chat);
  } else if (action === "markdown") {
    exportMarkdown(chat);
  } else if (action === "json") {
    exportJson(chat).catch((error) => showToast(error.message));
  } else if (action === "delete" && (await confirmDeletion(`Delete the chat “${chat.title}”? This cannot be undone.`))) {
    await deleteChat(chat);
    getElement("new-chat").focus();
  }
}

function renderRow(chat) {
  if (!rowsByChat.has(chat)) {
    const link = createElement("a", { href: `#chat/${chat.id}` });
    rowsByChat.set(chat, createElement("div", { className: "chat-row" }, link, createIconButton("more", "Options", () => showChatOptions(chat))));
  }
  const row = rowsByChat.get(chat);
  const [link, button] = row.children;
  if (link.title !== chat.title) link.textContent = link.title = chat.title;
  link.ariaCurrent = chat === getSelectedChat() && location.hash !== "#models" ? "page" : null;
  button.ariaLabel = `Options for ${chat.title}`;
  return row;
}

function matchesWords(chat, words) {
  const texts = [chat.title, ...chat.turns.flatMap((turn) => [turn, ...turn.replies].map(({ content }) => content))];
  return words.every((word) => texts.some((text) => text.toLowerCase().includes(word)));
}

export function renderChatList() {
  const words = getElement("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const chats = listChats().filter((chat) => !words.length || matchesWords(chat, words));
  const midnight = new Date().setHours(0, 0, 0, 0);
  const groups = Map.groupBy(chats, ({ updatedAt }) => AGE_GROUPS.find(([, dayCount]) => updatedAt >= midnight - dayCount * DAY_MS)[0]);
  const nodes = [...groups].flatMap(([label, members]) => [createElement("h2", {}, label), ...members.map(renderRow)]);
  updateChildren(getElement("chat-list"), nodes.length ? nodes : [createElement("h2", {}, words.length ? "No chat matches." : "No chats yet.")]);
}

getElement("search").oninput = renderChatList;
subscribeToEvents(["selection", "chats"], renderChatList);
