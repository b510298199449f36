// IndexedDB. The store `chats` is read whole at startup. The store `assets` has the large values that are read on
// demand, under [chat id, asset id]: images, and each reply's prompt and logprobs.

import { showStorageWarning } from "./storage.js";

const unsavedAssets = new Map();

const databasePromise = new Promise((resolve, reject) => {
  const request = indexedDB.open("puna", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("assets");
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Resolves to the result of the request that `createRequest` makes, or to undefined after showing a warning.
async function runTransaction(storeName, mode, createRequest) {
  try {
    const transaction = (await databasePromise).transaction(storeName, mode);
    const request = createRequest(transaction.objectStore(storeName));
    transaction.commit(); // an automatic commit comes later, and a reload would abort it
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    showStorageWarning(error);
  }
}

export const readChats = async () => (await runTransaction("chats", "readonly", (store) => store.getAll())) ?? [];
export const writeChat = (chat) => runTransaction("chats", "readwrite", (store) => store.put(chat));

export function eraseChat(id) {
  return Promise.all([
    runTransaction("chats", "readwrite", (store) => store.delete(id)),
    runTransaction("assets", "readwrite", (store) => store.delete(IDBKeyRange.bound([id], [id, []]))),
  ]);
}

export async function readAsset(chatId, assetId) {
  return unsavedAssets.get(assetId) ?? runTransaction("assets", "readonly", (store) => store.get([chatId, assetId]));
}

export async function writeAsset(chatId, assetId, value) {
  unsavedAssets.set(assetId, value);
  if (await runTransaction("assets", "readwrite", (store) => store.put(value, [chatId, assetId]))) unsavedAssets.delete(assetId);
}

export const eraseAsset = (chatId, assetId) => runTransaction("assets", "readwrite", (store) => store.delete([chatId, assetId]));
