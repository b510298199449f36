// The message box: its draft, Send and Stop.

import { renderAttachments } from "./attachments.js";
import { activeRequests, addChat, getSelectedChat } from "./chats.js";
import { getElement, isSubmitKey, showToast } from "./dom.js";
import { getStoredDraft } from "./drafts.js";
import { subscribeToEvents } from "./events.js";
import { createReply, generateReplies } from "./generation.js";
import { getSelectedModels, validateSettings } from "./settings.js";
import { addTurn } from "./turns.js";

const MAX_TITLE_LENGTH = 80;
const messageBox = getElement("message");

export const focusMessageBox = () => messageBox.focus();

// Returns whether a request can start in `chat`, and shows the cause if it cannot.
export function checkReadiness(chat) {
  const obstacle = activeRequests.has(chat.id) ? "Wait for the reply, or stop it." : !getSelectedModels().length && "Pull a model first.";
  if (obstacle) showToast(obstacle);
  return !obstacle && validateSettings();
}

// Adds a turn with `fields`, and asks the selected models.
export function submitTurn(chat, fields) {
  const models = getSelectedModels();
  const turn = addTurn(chat, { ...fields, replies: models.map(createReply) });
  chat.settings = { ...chat.settings, model: models[0], secondModel: models[1] ?? chat.settings.secondModel };
  generateReplies(chat, turn, turn.replies);
}

function resizeMessageBox() {
  messageBox.style.height = "auto";
  messageBox.style.height = `${messageBox.scrollHeight}px`;
}

function renderDraft() {
  const { text } = getStoredDraft(getSelectedChat()).get();
  if (messageBox.value !== text) messageBox.value = text; // an assignment would end an IME composition
  resizeMessageBox();
  renderAttachments();
}

function sendMessage(event) {
  event.preventDefault();
  focusMessageBox();
  const chat = getSelectedChat();
  const content = messageBox.value;
  const { images } = getStoredDraft(chat).get();
  if (!(content.trim() || images.length) || !checkReadiness(chat)) return;
  if (!chat.turns.length) {
    chat.title = [...(content.trim().replace(/\s+/g, " ") || images[0].name)].slice(0, MAX_TITLE_LENGTH).join("");
    addChat(chat);
  }
  getStoredDraft(chat).set(null);
  renderDraft();
  submitTurn(chat, { parentId: chat.leafId, content, images });
}

function stopReply() {
  activeRequests.get(getSelectedChat().id)?.abort();
  focusMessageBox();
}

// Send stays in its position and Stop appears beside it, so that a double click cannot stop the reply.
function renderButtons() {
  const isGenerating = activeRequests.has(getSelectedChat().id);
  getElement("stop").hidden = !isGenerating;
  getElement("send").classList.toggle("inactive", isGenerating || !getSelectedModels().length);
}

getElement("composer").onsubmit = sendMessage;
getElement("stop").onclick = stopReply;
messageBox.onkeydown = (event) => {
  if (isSubmitKey(event)) sendMessage(event);
  if (event.key === "Escape" && !event.isComposing) stopReply();
};
messageBox.oninput = () => {
  const storedDraft = getStoredDraft(getSelectedChat());
  storedDraft.set({ ...storedDraft.get(), text: messageBox.value });
  resizeMessageBox();
};
subscribeToEvents(["selection"], renderDraft);
subscribeToEvents(["selection", "chats", "models"], renderButtons);
