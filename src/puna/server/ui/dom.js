// The page builds nodes and never parses HTML, so text from a model or a server stays text.

const TOAST_DURATION_MS = 2500;
let toastTimer;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const createButton = (label, onclick, className = "") => createElement("button", { type: "button", className, onclick }, label);

export function createIconButton(iconName, label, onclick) {
  const icon = createSvgElement("svg", {}, createSvgElement("use", { href: `#icon-${iconName}` }));
  return Object.assign(createButton(icon, onclick, "quiet"), { ariaLabel: label, title: label });
}

export const renderError = (message) => createElement("p", { className: "error", role: "alert" }, message);

// Leaves the nodes that are already children in the document, so that they keep their focus and selection.
export function updateChildren(parent, nodes) {
  for (const child of [...parent.childNodes]) if (!nodes.includes(child)) child.remove();
  for (const [index, node] of nodes.entries()) {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  }
}

// Returns a button that toggles a panel at the end of `parent`. `renderPanel` runs each time that it opens.
export function createPanelToggle(label, parent, renderPanel, className) {
  let panel = null;
  async function togglePanel() {
    button.ariaExpanded = String(!panel);
    panel?.remove();
    panel = panel ? null : createElement("div", { className: "panel" }, createElement("progress", { ariaLabel: "Loading" }));
    if (!panel) return;
    const openedPanel = parent.appendChild(panel);
    openedPanel.replaceChildren(await renderPanel().catch((error) => renderError(error.message)));
    openedPanel.scrollIntoView({ block: "nearest" });
  }
  const button = Object.assign(createButton(label, togglePanel, className), { ariaExpanded: "false" });
  return button;
}

// Resolves to the value of the button that closed `dialog`, or to "" for Escape.
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

export async function confirmDeletion(question) {
  getElement("confirm-text").textContent = question;
  return (await showDialog(getElement("confirm-dialog"))) === "delete";
}

export function showToast(message) {
  getElement("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getElement("toast").replaceChildren(), TOAST_DURATION_MS);
}

// `execCommand` comes first, because `navigator.clipboard` is missing on a plain HTTP origin other than loopback.
export async function copyText(text) {
  function writeText(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", writeText);
  const wasCopied = document.execCommand("copy");
  document.removeEventListener("copy", writeText);
  try {
    if (!wasCopied) await navigator.clipboard.writeText(text);
    showToast("Copied");
  } catch {
    showToast("The browser refused access to the clipboard.");
  }
}

// A touch keyboard has no Shift+Enter, so there Enter starts a new line.
export const isSubmitKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
