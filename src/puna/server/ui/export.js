// Downloads the selected branch of a chat.

import { createElement } from "./dom.js";
import { buildMessages } from "./generation.js";
import { listBranchTurns } from "./turns.js";

const URL_LIFETIME_MS = 60_000;

function downloadFile(chat, extension, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  const stem = chat.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "chat";
  createElement("a", { href, download: `${stem}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), URL_LIFETIME_MS);
}

export function exportMarkdown(chat) {
  const sections = listBranchTurns(chat).flatMap((turn) => [
    "## User",
    ...turn.images.map(({ name }) => `(image: ${name})`),
    turn.content,
    ...turn.replies.flatMap((reply) => [`## ${reply.model}`, reply.content, reply.error && `(error: ${reply.error})`]),
  ]);
  const system = chat.settings.system ? ["## System", chat.settings.system] : [];
  downloadFile(chat, "md", "text/markdown", `${[`# ${chat.title}`, ...system, ...sections].filter(Boolean).join("\n\n")}\n`);
}

// Each conversation has /api/chat's `model` and `messages`. A comparison has two.
export async function exportJson(chat) {
  const turns = listBranchTurns(chat);
  const columns = [0, 1].flatMap((column) => turns.findLast(({ replies }) => replies[column])?.replies[column].model ?? []);
  const conversations = await Promise.all(columns.map(async (model, column) => ({ model, messages: await buildMessages(chat, turns, model, column) })));
  downloadFile(chat, "json", "application/json", JSON.stringify({ title: chat.title, conversations }, null, 2));
}
