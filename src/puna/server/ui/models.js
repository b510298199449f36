// The list of stored models: inspect, check, unload and delete.

import { fetchJson, sendRequest } from "./api.js";
import { catalog, findLoadedModel, refreshModels } from "./catalog.js";
import { confirmDeletion, createButton, createElement, createPanelToggle, getElement, renderError, showToast, updateChildren } from "./dom.js";
import { subscribeToEvents } from "./events.js";
import { formatSize, joinFields } from "./format.js";
import { renderCheckResult, renderModelDetails } from "./model-details.js";

// A card keeps its open panels across refreshes, until its model changes.
let cardsByVersion = new Map();

// A pull can repair a model and leave its manifest unchanged.
export function discardModelCard(name) {
  const prefixes = [`${name} `, `${name}:latest `].map((prefix) => prefix.toLowerCase());
  for (const [version, { element }] of cardsByVersion) {
    if (!prefixes.some((prefix) => version.toLowerCase().startsWith(prefix))) continue;
    cardsByVersion.delete(version);
    element.remove();
  }
}

async function deleteModel(name, size) {
  if (!(await confirmDeletion(`Delete ${name} (${formatSize(size)}) from the server? This cannot be undone.`))) return;
  const response = await sendRequest("delete", { model: name }, { method: "DELETE" });
  const { warnings = [] } = await response.json().catch(() => ({}));
  await refreshModels();
  getElement("stored").prepend(...warnings.map(renderError));
  showToast(`Deleted ${name}`);
  getElement("pull-name").focus();
}

async function unloadModel(name) {
  await fetchJson("generate", { model: name, keep_alive: 0 });
  showToast(`${name} unloads once it is idle.`);
}

function createModelCard({ name, size, details = {}, capabilities = [] }) {
  const element = createElement("div", { className: "card" });
  const errorPanel = createElement("div", { className: "panel" });
  function createActionButton(label, runAction, className) {
    return createButton(label, () => {
      errorPanel.replaceChildren();
      runAction().catch((error) => errorPanel.replaceChildren(renderError(error.message)));
    }, className);
  }
  const badge = createElement("span", { className: "badge" }, "loaded");
  const unloadButton = createActionButton("Unload", () => unloadModel(name));
  const inspectButton = createPanelToggle("Inspect", element, () => renderModelDetails(name));
  const checkButton = createPanelToggle("Check", element, () => renderCheckResult(name));
  const deleteButton = createActionButton("Delete", () => deleteModel(name, size), "danger");
  const summary = joinFields(formatSize(size), details.family, details.parameter_size, details.quantization_level, ...capabilities);
  element.append(
    createElement("div", {}, createElement("strong", {}, name), badge, createElement("p", { className: "muted" }, summary)),
    createElement("div", { className: "actions" }, unloadButton, inspectButton, checkButton, deleteButton),
    errorPanel,
  );
  function updateLoadState() {
    const isLoaded = Boolean(findLoadedModel(name));
    if (!isLoaded && document.activeElement === unloadButton) inspectButton.focus();
    badge.hidden = unloadButton.hidden = !isLoaded;
  }
  updateLoadState();
  return { element, updateLoadState };
}

function renderModels() {
  cardsByVersion = new Map(catalog.stored.map((model) => {
    const version = `${model.name} ${model.digest} ${model.modified_at}`;
    return [version, cardsByVersion.get(version) ?? createModelCard(model)];
  }));
  const nodes = [...[catalog.error, ...catalog.warnings].filter(Boolean).map(renderError), ...[...cardsByVersion.values()].map(({ element }) => element)];
  const hint = "The store is empty. Enter the name of a model on Hugging Face or in Ollama's library.";
  updateChildren(getElement("stored"), nodes.length ? nodes : [createElement("p", { className: "muted" }, hint)]);
}

subscribeToEvents(["models"], renderModels);
subscribeToEvents(["loaded"], () => cardsByVersion.forEach((card) => card.updateLoadState()));
