// A chat's images. A turn or a draft has { id, name, size }, and the bytes are an asset.

import { readAsset, writeAsset } from "./database.js";
import { createElement } from "./dom.js";
import { generateId } from "./storage.js";

export async function storeImage(chat, file) {
  const image = { id: generateId(), name: file.name, size: file.size };
  // An ArrayBuffer, since a stored File would still depend on the file on disk.
  await writeAsset(chat.id, image.id, { type: file.type, bytes: await file.arrayBuffer() });
  return image;
}

async function readImage(chat, image) {
  const asset = await readAsset(chat.id, image.id);
  if (!asset) throw new Error(`The image ${image.name} is no longer in the browser's storage. Start a new chat.`);
  return new Blob([asset.bytes], { type: asset.type });
}

export async function readImageBase64(chat, image) {
  const reader = new FileReader();
  reader.readAsDataURL(await readImage(chat, image));
  await new Promise((resolve) => (reader.onloadend = resolve));
  return reader.result.slice(reader.result.indexOf(",") + 1);
}

export function renderThumbnail(chat, image) {
  const element = createElement("img", { className: "thumbnail", alt: image.name });
  element.onload = element.onerror = () => URL.revokeObjectURL(element.src);
  readImage(chat, image).then((blob) => (element.src = URL.createObjectURL(blob)), () => {}); // `alt` remains
  return element;
}
