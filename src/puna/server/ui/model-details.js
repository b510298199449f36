// The panels of a stored model: its properties with its memory fit, and the result of a check.

import { fetchJson } from "./api.js";
import { catalog, findLoadedModel } from "./catalog.js";
import { createElement, renderError } from "./dom.js";
import { formatCount, formatSize } from "./format.js";

const FINDING_LABELS = { damage: "Damage", warnings: "Warning", proved: "Proved", unproved: "Not proved" };

export async function renderCheckResult(model) {
  const result = await fetchJson("check", { model });
  const checksums = Object.values(result.sha256 ?? {}).map((checksum) => createElement("li", {}, "SHA-256: ", createElement("code", {}, checksum)));
  const findings = Object.entries(FINDING_LABELS).flatMap(([key, label]) =>
    (result[key] ?? []).map((message) => createElement("li", { className: key }, `${label}: ${message}`)),
  );
  const verdict = result.ok ? "No damage found" : "Damaged";
  return createElement("div", {}, createElement("strong", { className: result.ok ? "good" : "error" }, verdict), createElement("ul", {}, findings, checksums));
}

function renderProperties(entries) {
  const rows = entries.filter(([, value]) => value).flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl", {}, rows);
}

// The plan is for a new load into the memory that is free now, so it does not decide the fit of a loaded model.
function renderFitVerdict(fit) {
  const loadedModel = findLoadedModel(fit.model);
  if (loadedModel) return createElement("p", { className: "good" }, `Loaded in ${formatSize(loadedModel.size)}, with ${formatCount(loadedModel.context_length)} tokens of context.`);
  if (fit.longest_context) return createElement("p", { className: "good" }, `Fits, with up to ${formatCount(fit.longest_context)} tokens of context.`);
  const hint = catalog.loaded.length ? " Loading it unloads idle models first." : "";
  return createElement("p", { className: "error" }, `Does not fit in the free memory.${hint}`);
}

function renderFit(fit) {
  const sizes = [
    ["Weights", fit.weights],
    ["Weights left on disk", fit.on_disk],
    [`KV cache, ${formatCount(fit.context)} tokens`, fit.cache],
    ["Scratch and process", fit.scratch + fit.process],
    ["Total", fit.total],
    ["Free now", fit.available],
    ["Added by an image", fit.vision?.total],
    ...fit.cards.map((gpu) => [gpu.name, gpu.total]),
  ];
  return createElement("div", {}, renderProperties(sizes.map(([name, bytes]) => [name, bytes && formatSize(bytes)])), renderFitVerdict(fit));
}

export async function renderModelDetails(model) {
  const description = await fetchJson("show", { model });
  const { details, model_info: info = {} } = description;
  const trainedLength = info[`${details.family}.context_length`];
  const properties = renderProperties([
    ["Architecture", details.family],
    ["Parameters", details.parameter_size],
    ["Quantization", details.quantization_level],
    ["Context length", description.serving_context_length && formatCount(description.serving_context_length)],
    ["Trained context", trainedLength && formatCount(trainedLength)],
    ["Adapters", description.adapters?.length && String(description.adapters.length)],
  ]);
  const fit = createElement("progress", { ariaLabel: "Planning memory" });
  fetchJson("fit", { model }).then(renderFit, (error) => renderError(error.message)).then((node) => fit.replaceWith(node));
  const texts = { "System message": description.system, Parameters: description.parameters, Template: description.template, License: description.license };
  const sections = Object.entries(texts).map(([name, text]) => text && createElement("details", {}, createElement("summary", {}, name), createElement("pre", {}, text)));
  return createElement(
    "div",
    { className: "model-details" },
    createElement("div", {}, createElement("h3", {}, "Model"), properties),
    createElement("div", { className: "fit" }, createElement("h3", {}, "Memory"), fit),
    sections,
  );
}
