// The images of the next message, which the user pastes, drops or selects.

import { hasCapability } from "./catalog.js";
import { getSelectedChat } from "./chats.js";
import { eraseAsset } from "./database.js";
import { createButton, getElement, renderError } from "./dom.js";
import { getStoredDraft } from "./drafts.js";
import { subscribeToEvents } from "./events.js";
import { renderThumbnail, storeImage } from "./images.js";
import { getSelectedModels } from "./settings.js";

const MAX_TOTAL_BYTES = 23e6; // in base64, this fills the server's request body limit

const acceptsImages = () => getSelectedModels().some((name) => hasCapability(name, "vision"));

function updateDraftImages(chat, update) {
  const storedDraft = getStoredDraft(chat);
  storedDraft.set({ ...storedDraft.get(), images: update(storedDraft.get().images) });
  renderAttachments();
}

function removeImage(chat, image) {
  updateDraftImages(chat, (images) => images.filter(({ id }) => id !== image.id));
  eraseAsset(chat.id, image.id);
  getElement("message").focus();
}

export function renderAttachments() {
  const chat = getSelectedChat();
  const buttons = getStoredDraft(chat).get().images.map((image) => Object.assign(
    createButton(renderThumbnail(chat, image), () => removeImage(chat, image)),
    { title: "Remove", ariaLabel: `Remove ${image.name}` },
  ));
  getElement("attachments").replaceChildren(...buttons);
}

async function attachFiles(files) {
  const chat = getSelectedChat();
  try {
    for (const file of files) {
      if (!acceptsImages()) throw new Error("This model does not accept images. Select a vision model.");
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
      if (getStoredDraft(chat).get().images.reduce((total, { size }) => total + size, file.size) > MAX_TOTAL_BYTES) {
        throw new Error(`${file.name} exceeds the limit of ${MAX_TOTAL_BYTES / 1e6} MB of images. Resize it.`);
      }
      const image = await storeImage(chat, file);
      updateDraftImages(chat, (images) => [...images, image]);
    }
  } catch (error) {
    renderAttachments();
    getElement("attachments").append(renderError(error.message));
  }
}

function attachTransferredFiles(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attachFiles([...transfer.files]);
}

getElement("message").onpaste = (event) => {
  // Office programs copy text together with a picture of it.
  const isRichText = ["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type));
  if (!isRichText) attachTransferredFiles(event, event.clipboardData);
};
getElement("chat").ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
getElement("chat").ondrop = (event) => attachTransferredFiles(event, event.dataTransfer);
getElement("attach").onclick = () => getElement("image-files").click();
getElement("image-files").onchange = ({ target }) => {
  attachFiles([...target.files]);
  target.value = "";
  getElement("message").focus();
};
subscribeToEvents(["selection", "settings", "models"], () => (getElement("attach").hidden = !acceptsImages()));
