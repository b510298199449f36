// The selected chat's models and settings.

import { catalog, hasCapability, listChatModels } from "./catalog.js";
import { getSelectedChat, updateSettings } from "./chats.js";
import { getElement } from "./dom.js";
import { subscribeToEvents } from "./events.js";
import { joinFields } from "./format.js";

const form = getElement("settings");
const fields = [...form.querySelectorAll("[name]")];
const LABELS = { temperature: "Temperature", seed: "Seed", num_predict: "Max tokens", num_ctx: "Context" };

// Returns one name, two for a comparison, or none. A chat with messages never changes its model unless the user does.
export function getSelectedModels() {
  const { settings, turns } = getSelectedChat();
  const names = listChatModels();
  const resolveName = (name, defaultName) => (names.includes(name) || (name && turns.length) ? name : defaultName);
  const model = resolveName(settings.model, names[0]);
  if (!model) return [];
  return settings.isComparing ? [model, resolveName(settings.secondModel, names.find((name) => name !== model) ?? model)] : [model];
}

function findSchemaError(text) {
  try {
    return !text.trim() || JSON.parse(text)?.constructor === Object ? "" : "The schema must be a JSON object.";
  } catch (error) {
    return `The schema is not valid JSON: ${error.message}`;
  }
}

function setSettingsVisible(isVisible) {
  form.hidden = !isVisible;
  getElement("show-settings").ariaExpanded = String(isVisible);
}

// Opens the settings at the first invalid field, if there is one.
export function validateSettings() {
  if (form.checkValidity()) return true;
  setSettingsVisible(true);
  return form.reportValidity();
}

function renderSelector(select, selectedName) {
  const names = listChatModels();
  const options = names.map((name) => new Option(name, name));
  if (selectedName && !names.includes(selectedName)) {
    options.unshift(new Option(catalog.isListed ? `${selectedName} (not in the store)` : selectedName, selectedName));
  }
  if (!options.length) options.push(new Option("No model", ""));
  // Replacing the options would close an open list.
  if (String(options.map(({ text }) => text)) !== String([...select.options].map(({ text }) => text))) select.replaceChildren(...options);
  select.value = selectedName ?? options[0].value;
}

function renderSettings() {
  const { settings } = getSelectedChat();
  const models = getSelectedModels();
  renderSelector(getElement("model"), models[0]);
  renderSelector(getElement("second-model"), models[1]);
  getElement("second-model").hidden = !settings.isComparing;
  getElement("compare").ariaPressed = String(Boolean(settings.isComparing));
  getElement("think-switch").hidden = !models.some((name) => hasCapability(name, "thinking"));
  getElement("think").checked = settings.think !== false;
  getElement("active-settings").textContent = joinFields(
    settings.system && "System message",
    settings.schema?.trim() && "JSON schema",
    ...Object.entries(LABELS).map(([name, label]) => settings[name] && `${label} ${settings[name]}`),
  );
  const schemaError = findSchemaError(settings.schema ?? "");
  form.elements.schema.setCustomValidity(schemaError);
  getElement("schema-error").textContent = schemaError;
}

for (const control of form.elements) control.oninput = () => updateSettings({ [control.name]: control.value });
form.onsubmit = (event) => event.preventDefault();
getElement("think").onchange = ({ target }) => updateSettings({ think: target.checked });
getElement("compare").onclick = () => updateSettings({ isComparing: !getSelectedChat().settings.isComparing });
getElement("show-settings").onclick = () => setSettingsVisible(form.hidden);
subscribeToEvents(["selection"], () => {
  for (const field of fields) field.value = getSelectedChat().settings[field.name] ?? "";
});
subscribeToEvents(["selection", "settings", "models"], renderSettings);
