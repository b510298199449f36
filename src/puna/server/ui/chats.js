// The chats and the selected one. A new chat is in Web Storage until its first message, and then in IndexedDB.
//
// A chat is { id, title, updatedAt, settings, turns, leafId }. See turns.js for the last two.

import { eraseChat, readChats, writeChat } from "./database.js";
import { getStoredDraft, moveDraft } from "./drafts.js";
import { emitEvent } from "./events.js";
import { createStoredValue, generateId } from "./storage.js";
import { listBranchTurns } from "./turns.js";

const chatsById = new Map((await readChats()).map((chat) => [chat.id, chat]));
const deletedIds = new Set();
const storedNewChat = createStoredValue("newChat");
const defaultSettings = createStoredValue("settings", {});
const tabChannel = new BroadcastChannel("chats");
let selectedChat = getNewChat();

export const activeRequests = new Map(); // an AbortController for each chat that is generating, by chat id
export const activeReplies = new Set(); // the replies that this tab is generating

export const getSelectedChat = () => selectedChat;
export const listChats = () => [...chatsById.values()].sort((first, second) => second.updatedAt - first.updatedAt);

function getNewChat() {
  const chat = storedNewChat.get() ?? { id: generateId(), title: "", settings: {}, turns: [], leafId: null };
  chat.settings = { ...defaultSettings.get(), schema: chat.settings.schema, isComparing: chat.settings.isComparing };
  storedNewChat.set(chat);
  return chat;
}

// An unknown `id` selects the new chat.
export function selectChat(id) {
  selectedChat = chatsById.get(id) ?? getNewChat();
  emitEvent("selection");
}

export function addChat(chat) {
  chatsById.set(chat.id, chat);
  storedNewChat.set(null);
  history.replaceState(null, "", `#chat/${chat.id}`);
}

// Does nothing for a deleted chat, whose reply may still be ending.
export function saveChat(chat) {
  if (!chat.turns.length) return storedNewChat.set(chat);
  if (!chatsById.has(chat.id)) return;
  writeChat(chat);
  tabChannel.postMessage({ id: chat.id, chat });
  emitEvent("chats");
}

export const isChatStored = (chat) => chatsById.has(chat.id);

// New chats inherit the settings, except for a schema and a comparison.
export function updateSettings(changes) {
  selectedChat.settings = { ...selectedChat.settings, ...changes };
  const { schema, isComparing, ...inheritedSettings } = selectedChat.settings;
  defaultSettings.set(inheritedSettings);
  saveChat(selectedChat);
  emitEvent("settings");
}

function forgetChat(id) {
  activeRequests.get(id)?.abort();
  chatsById.delete(id);
  deletedIds.add(id);
  if (selectedChat.id !== id) return;
  if (location.hash !== "#models") history.replaceState(null, "", "#chat");
  selectChat(null);
}

export async function deleteChat(chat) {
  forgetChat(chat.id);
  getStoredDraft(chat).set(null);
  tabChannel.postMessage({ id: chat.id });
  await eraseChat(chat.id);
  emitEvent("chats");
}

const serializeTurn = (turn) => JSON.stringify(turn, (key, value) => (key === "nodes" ? undefined : value));
const countStreamingReplies = (turn) => turn.replies.filter(({ status }) => status === "streaming").length;

// Applies `otherCopy` to `chat`, except where this tab has more of a reply. Unchanged turns keep their identity.
function mergeChat(chat, otherCopy) {
  const ownTurnsById = new Map(chat.turns.map((turn) => [turn.id, turn]));
  let isCopyOutdated = false;
  const turns = otherCopy.turns.map((otherTurn) => {
    const ownTurn = ownTurnsById.get(otherTurn.id);
    const isGenerating = ownTurn?.replies.some((reply) => activeReplies.has(reply));
    const hasFinished = ownTurn && countStreamingReplies(ownTurn) < countStreamingReplies(otherTurn);
    isCopyOutdated ||= hasFinished;
    ownTurnsById.delete(otherTurn.id);
    return isGenerating || hasFinished || serializeTurn(ownTurn) === serializeTurn(otherTurn) ? ownTurn : otherTurn;
  });
  const { leafId } = chat;
  Object.assign(chat, otherCopy, { turns });
  if (!isCopyOutdated && !activeRequests.has(chat.id)) return;
  turns.push(...ownTurnsById.values());
  if (!listBranchTurns(chat).some(({ id }) => id === leafId)) chat.leafId = leafId; // this tab's reply stays visible
  if (isCopyOutdated) writeChat(chat); // the other tab has stored its copy
}

// Another tab has sent the first message of the new chat, which this tab may be writing in too.
async function replaceNewChat(takenChat) {
  if (storedNewChat.get()?.id === takenChat.id) storedNewChat.set(null);
  const movePromise = moveDraft(takenChat, getNewChat());
  if (selectedChat.id !== takenChat.id) return;
  selectChat(null);
  await movePromise;
  emitEvent("selection"); // the draft's images are now readable
}

// Follows another tab's changes, which a later save from this tab would otherwise overwrite. The message contains the
// chat, because the stored copy is outdated if storage is full, or if this tab has saved since.
tabChannel.onmessage = ({ data: { id, chat } }) => {
  if (deletedIds.has(id)) return;
  if (!chat) {
    forgetChat(id);
    eraseChat(id); // this tab may have saved it after the deletion
  } else if (chatsById.has(id)) {
    mergeChat(chatsById.get(id), chat);
    if (selectedChat.id === id) emitEvent("selection");
  } else {
    chatsById.set(id, chat);
    replaceNewChat(chat);
  }
  emitEvent("chats");
};

// Unlike `pagehide`, this event precedes the cancellation of requests, and leaves time for a transaction.
addEventListener("beforeunload", () => {
  for (const id of activeRequests.keys()) if (chatsById.has(id)) saveChat(chatsById.get(id));
});
