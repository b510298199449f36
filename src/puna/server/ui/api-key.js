// The API key, and the dialog that asks for it. Concurrent requests share one dialog.

import { getElement } from "./dom.js";
import { ConnectionError } from "./errors.js";
import { createStoredValue } from "./storage.js";

const rememberedKey = createStoredValue("apiKey");
const sessionKey = createStoredValue("apiKey", null, "sessionStorage");
const dialog = getElement("key-dialog");
let pendingPrompt = null;

export const getApiKey = () => sessionKey.get() ?? rememberedKey.get();
export const buildAuthorizationHeaders = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

function saveApiKey(key, isRemembered) {
  rememberedKey.set(isRemembered ? key : null);
  sessionKey.set(isRemembered ? null : key);
  getElement("forget-key").hidden = !key;
}

async function findKeyError(key) {
  try {
    const response = await fetch("api/version", { headers: buildAuthorizationHeaders(key) });
    return response.status === 401 ? "The server rejected that key." : "";
  } catch {
    return new ConnectionError().message;
  }
}

// Resolves once the server has accepted a key.
export function promptForApiKey() {
  pendingPrompt ??= new Promise((resolve) => {
    dialog.onsubmit = async (event) => {
      event.preventDefault();
      const key = getElement("key").value.trim();
      const message = await findKeyError(key);
      getElement("key-error").textContent = message;
      if (message) return getElement("key").select();
      saveApiKey(key, getElement("remember-key").checked);
      getElement("key").value = "";
      pendingPrompt = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return pendingPrompt;
}

dialog.onclose = () => pendingPrompt && dialog.showModal();
getElement("key").oninput = () => getElement("key-error").replaceChildren();
getElement("forget-key").hidden = !getApiKey();
getElement("forget-key").onclick = () => saveApiKey(null, false);
