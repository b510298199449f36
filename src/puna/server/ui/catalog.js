// The server's stored and loaded models.

import { fetchJson } from "./api.js";
import { emitEvent } from "./events.js";

export const catalog = { isListed: false, stored: [], loaded: [], warnings: [], error: "" };
let refreshCount = 0;

export async function refreshModels() {
  const refreshNumber = ++refreshCount;
  const changes = await fetchJson("tags").then(
    ({ models, warnings = [] }) => ({ isListed: true, stored: models, warnings, error: "" }),
    (error) => ({ error: error.message }),
  );
  if (refreshNumber !== refreshCount) return;
  Object.assign(catalog, changes);
  emitEvent("models");
}

export function setLoadedModels(models) {
  catalog.loaded = models;
  emitEvent("loaded");
}

export const findLoadedModel = (name) => catalog.loaded.find((model) => model.name === name);
export const hasCapability = (name, capability) => catalog.stored.find((model) => model.name === name)?.capabilities?.includes(capability) ?? false;

// A model that lists no capabilities is included, so that selecting it shows why it cannot run.
export const listChatModels = () => catalog.stored.filter(({ capabilities }) => capabilities?.includes("completion") ?? true).map(({ name }) => name);
