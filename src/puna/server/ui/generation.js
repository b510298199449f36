// Requests replies, and streams them into a chat.
//
// A reply is { id, model, content, thinking, isJson, status, error, metrics, nodes }. `status` is "streaming" (also
// after a reload has interrupted it), "done", "stopped", "failed" or "edited". `nodes` caches the parsed Markdown.

import { fetchJson, streamJson } from "./api.js";
import { activeReplies, activeRequests, isChatStored, saveChat } from "./chats.js";
import { readAsset, writeAsset } from "./database.js";
import { emitEvent } from "./events.js";
import { readImageBase64 } from "./images.js";
import { generateId } from "./storage.js";
import { findReply, listBranchTurns } from "./turns.js";

const SAVE_INTERVAL_MS = 1000;
const OPTION_NAMES = ["temperature", "seed", "num_predict", "num_ctx"];

export const createReply = (model) => ({ id: generateId(), model, content: "", thinking: "", status: "streaming" });
export const readPrompt = (chat, reply) => readAsset(chat.id, `${reply.id}.prompt`);
export const readLogprobs = (chat, reply) => readAsset(chat.id, `${reply.id}.logprobs`);

// Returns /api/chat's `messages` for `turns`. A turn with no output is skipped, unless it is the last.
export async function buildMessages(chat, turns, model, column) {
  const { system } = chat.settings;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    const reply = findReply(turn, model, column);
    if (!reply && turn !== turns.at(-1)) continue;
    const images = await Promise.all(turn.images.map((image) => readImageBase64(chat, image)));
    messages.push({ role: "user", content: turn.content, images: images.length ? images : undefined });
    if (reply) messages.push({ role: "assistant", content: reply.content, thinking: reply.thinking || undefined });
  }
  return messages;
}

async function buildRequest(chat, turn, reply) {
  const { settings } = chat;
  const turns = [...listBranchTurns(chat, turn.parentId), { ...turn, replies: [] }];
  return {
    model: reply.model,
    messages: await buildMessages(chat, turns, reply.model, turn.replies.indexOf(reply)),
    options: Object.fromEntries(OPTION_NAMES.filter((name) => settings[name]).map((name) => [name, Number(settings[name])])),
    format: settings.schema?.trim() ? JSON.parse(settings.schema) : undefined,
    think: settings.think === false ? false : undefined, // unset enables thinking if the model supports it
  };
}

// The prompt is recorded now, because the model, its template or the date may differ when the user opens it.
async function recordPrompt(chat, reply, body, signal) {
  const response = await fetchJson("chat", { ...body, _debug_render_only: true }, { signal }).catch(() => null);
  if (response && isChatStored(chat)) await writeAsset(chat.id, `${reply.id}.prompt`, response._debug_info.rendered_template);
}

async function streamReply(chat, turn, reply, signal) {
  const logprobs = [];
  let promptPromise;
  let outcome;
  try {
    const body = await buildRequest(chat, turn, reply);
    reply.isJson = Boolean(body.format);
    promptPromise = recordPrompt(chat, reply, body, signal);
    const chunks = streamJson("chat", { ...body, logprobs: true, top_logprobs: 5 }, signal, (chunk) => chunk.done);
    for await (const { message, logprobs: newLogprobs = [], ...metrics } of chunks) {
      reply.content += message.content;
      reply.thinking += message.thinking ?? "";
      logprobs.push(...newLogprobs);
      outcome = { status: "done", metrics };
      emitEvent("reply", reply);
    }
  } catch (error) {
    outcome = signal.aborted ? { status: "stopped" } : { status: "failed", error: error.message };
  }
  await promptPromise;
  if (logprobs.length && isChatStored(chat)) await writeAsset(chat.id, `${reply.id}.logprobs`, logprobs);
  Object.assign(reply, outcome, { hasLogprobs: logprobs.length > 0 });
}

// Generates `replies`, which belong to `turn`, concurrently. It continues if the user selects another chat.
export async function generateReplies(chat, turn, replies) {
  const controller = new AbortController();
  const saveTimer = setInterval(() => saveChat(chat), SAVE_INTERVAL_MS);
  let pendingCount = replies.length;
  activeRequests.set(chat.id, controller);
  for (const reply of replies) activeReplies.add(reply);
  saveChat(chat);
  await Promise.all(replies.map(async (reply) => {
    await streamReply(chat, turn, reply, controller.signal);
    activeReplies.delete(reply);
    if (!--pendingCount) activeRequests.delete(chat.id);
    saveChat(chat);
  }));
  clearInterval(saveTimer);
}
