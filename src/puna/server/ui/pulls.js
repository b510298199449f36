// Pulls. Unfinished ones are recorded in Web Storage, and resume from their partial downloads after a reload.

import { streamJson } from "./api.js";
import { refreshModels } from "./catalog.js";
import { createButton, createElement, getElement, renderError } from "./dom.js";
import { ConnectionError } from "./errors.js";
import { formatSize } from "./format.js";
import { discardModelCard } from "./models.js";
import { createStoredValue } from "./storage.js";

const storedPulls = createStoredValue("pulls", []); // { model, insecure, error }, with no `error` while it runs
const cardsByModel = new Map();
const activeModels = new Set();

function savePull(model, pull) {
  storedPulls.set([...storedPulls.get().filter((other) => other.model !== model), ...(pull ? [pull] : [])]);
}

function formatProgress({ status, completed = 0, total }, baseline) {
  const bytesPerSecond = ((completed - baseline.completed) / (performance.now() - baseline.time)) * 1000;
  const rateText = bytesPerSecond > 0 && completed < total ? `, ${formatSize(bytesPerSecond)}/s, ${Math.ceil((total - completed) / bytesPerSecond)} s left` : "";
  return `${status}: ${formatSize(completed)} of ${formatSize(total)}${rateText}`;
}

function showCard(model, status, buttons, ...details) {
  if (!cardsByModel.has(model)) cardsByModel.set(model, getElement("pulls").appendChild(createElement("div", { className: "card" })));
  const card = cardsByModel.get(model);
  const hadFocus = card.contains(document.activeElement);
  const title = createElement("div", {}, createElement("strong", {}, model), status);
  card.replaceChildren(title, createElement("div", { className: "actions" }, buttons), ...details);
  if (hadFocus) buttons[0].focus();
}

function createDismissButton(model) {
  return createButton("Dismiss", () => {
    savePull(model, null);
    cardsByModel.get(model).remove();
    cardsByModel.delete(model);
    getElement("pull-name").focus();
  });
}

function showFailure({ model, insecure, error }) {
  const retryButton = createButton("Retry", () => pullModel(model, insecure || getElement("pull-insecure").checked));
  showCard(model, renderError(error), [retryButton, createDismissButton(model)]);
}

function createProgressView() {
  const element = createElement("div", { className: "panel" });
  const layers = new Map();
  function showLine(line) {
    if (!layers.has(line.status)) {
      const layer = { bar: createElement("progress"), text: createElement("span"), time: performance.now(), completed: line.completed ?? 0 };
      layers.set(line.status, layer);
      element.append(createElement("label", {}, layer.text, layer.bar));
    }
    const layer = layers.get(line.status);
    layer.bar.value = (line.completed ?? 0) / line.total;
    layer.text.textContent = formatProgress(line, layer);
  }
  return { element, showLine };
}

async function pullModel(model, insecure) {
  if (activeModels.has(model)) return;
  activeModels.add(model);
  savePull(model, { model, insecure });
  const controller = new AbortController();
  const status = createElement("p", { className: "muted" }, "Connecting");
  const progress = createProgressView();
  const warnings = [];
  showCard(model, status, [createButton("Cancel", () => controller.abort())], progress.element);
  try {
    for await (const line of streamJson("pull", { model, insecure }, controller.signal, (line) => line.status === "success")) {
      status.textContent = line.status;
      if (line.total) progress.showLine(line);
      if (line.status.startsWith("warning: ")) warnings.push(createElement("p", { className: "panel" }, line.status));
    }
    savePull(model, null);
    discardModelCard(model);
    showCard(model, createElement("p", { className: "good", role: "status" }, "Pulled"), [createDismissButton(model)], ...warnings);
  } catch (error) {
    const pull = { model, insecure, error: controller.signal.aborted ? "Cancelled. Retry resumes the download." : error.message };
    // A reload also ends the connection, and that pull must stay recorded as running.
    if (controller.signal.aborted || !(error instanceof ConnectionError)) savePull(model, pull);
    showFailure(pull);
    if (!controller.signal.aborted) getElement("pull-name").value ||= model;
  }
  activeModels.delete(model);
  await refreshModels();
}

getElement("pull").onsubmit = (event) => {
  event.preventDefault();
  const model = getElement("pull-name").value.trim();
  getElement("pull-name").value = "";
  if (model) pullModel(model, getElement("pull-insecure").checked);
};

for (const pull of storedPulls.get()) {
  if (pull.error) showFailure(pull);
  else pullModel(pull.model, pull.insecure);
}
