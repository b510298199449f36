// A chat's turns form a tree, so that editing or regenerating a message keeps the earlier version.
//
// A turn is { id, parentId, content, images, replies }, with one reply for each model that was asked.
// `chat.turns` is in order of creation, and `chat.leafId` is the last turn of the selected branch.

import { generateId } from "./storage.js";

export function listBranchTurns(chat, leafId = chat.leafId) {
  const turnsById = new Map(chat.turns.map((turn) => [turn.id, turn]));
  const turns = [];
  for (let turn = turnsById.get(leafId); turn; turn = turnsById.get(turn.parentId)) turns.unshift(turn);
  return turns;
}

export const listVersions = (chat, turn) => chat.turns.filter(({ parentId }) => parentId === turn.parentId);

export function addTurn(chat, fields) {
  const turn = { ...fields, id: generateId() };
  chat.turns.push(turn);
  chat.leafId = turn.id;
  chat.updatedAt = Date.now();
  return turn;
}

// Selects the branch that ends in the newest descendant of `turn`.
export function selectVersion(chat, turn) {
  const subtreeIds = new Set([turn.id]);
  for (const { id, parentId } of chat.turns) if (subtreeIds.has(parentId)) subtreeIds.add(id);
  chat.leafId = [...subtreeIds].at(-1);
}

export const hasOutput = (reply) => Boolean(reply.content || reply.thinking);

// Returns the reply that continues the conversation of `model` in `column`: its own, if it has one.
export function findReply(turn, model, column) {
  const candidates = [turn.replies[column], ...turn.replies].filter((reply) => reply && hasOutput(reply));
  return candidates.find((reply) => reply.model === model) ?? candidates[0];
}
