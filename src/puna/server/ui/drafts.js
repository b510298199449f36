// A chat's unsent message, { text, images }. Each tab keeps its own draft, and starts from the latest of any tab.

import { readAsset, writeAsset } from "./database.js";
import { createStoredValue } from "./storage.js";

export function getStoredDraft({ id }) {
  const tabDraft = createStoredValue(`draft.${id}`, null, "sessionStorage");
  const latestDraft = createStoredValue(`draft.${id}`, { text: "", images: [] });
  return {
    get: () => tabDraft.get() ?? latestDraft.get(),
    set(draft) {
      tabDraft.set(draft);
      latestDraft.set(draft);
    },
  };
}

// Moves the draft that was written in this tab, if there is one.
export async function moveDraft(sourceChat, targetChat) {
  const tabDraft = createStoredValue(`draft.${sourceChat.id}`, null, "sessionStorage");
  const draft = tabDraft.get();
  if (!draft) return;
  tabDraft.set(null);
  getStoredDraft(targetChat).set(draft);
  await Promise.all(draft.images.map(async ({ id }) => writeAsset(targetChat.id, id, await readAsset(sourceChat.id, id))));
}
