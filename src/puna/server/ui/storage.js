// Small JSON values in Web Storage, through getItem and setItem only: as a property, an item can collide with a
// method such as `key`. A browser that blocks site data throws on every access, so a value then stays in memory.

import { getElement } from "./dom.js";

const unsavedValues = new Map();

export function showStorageWarning(error) {
  const cause = error?.name === "QuotaExceededError" ? "The browser's storage is full" : "The browser blocks site data";
  getElement("storage-warning").textContent = `${cause}, so a reload will lose new messages. Export the chats that you need.`;
}

export function createStoredValue(name, defaultValue = null, storageName = "localStorage") {
  const itemName = `puna.${name}`;
  const memoryKey = `${storageName} ${name}`;
  return {
    get() {
      if (unsavedValues.has(memoryKey)) return unsavedValues.get(memoryKey) ?? defaultValue;
      try {
        return JSON.parse(window[storageName].getItem(itemName)) ?? defaultValue;
      } catch {
        return defaultValue;
      }
    },
    set(value) {
      try {
        if (value === null) window[storageName].removeItem(itemName);
        else window[storageName].setItem(itemName, JSON.stringify(value));
        unsavedValues.delete(memoryKey);
      } catch (error) {
        unsavedValues.set(memoryKey, value);
        showStorageWarning(error);
      }
    },
  };
}

// `crypto.randomUUID` is missing on a plain HTTP origin other than loopback.
export const generateId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
