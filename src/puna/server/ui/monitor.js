// Shows throughput, memory and the loaded models by polling /api/stats and /api/ps.

import { fetchJson } from "./api.js";
import { refreshModels, setLoadedModels } from "./catalog.js";
import { createElement, getElement } from "./dom.js";
import { ConnectionError } from "./errors.js";
import { formatCount, formatRate, formatSize, joinFields } from "./format.js";
import { createPlot, WINDOW_MS } from "./plot.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 10_000;

// Divides the engine's token counter by its own time counter. The time between polls would give a wrong rate, since a
// prefill chunk is counted all at once. The figure is the mean since the server was last idle, over at most a minute.
function createRateMeter(id, tokenField, secondsField) {
  const plot = createPlot(id, formatRate);
  const computeRate = (first, last) => Math.max(0, last[tokenField] - first[tokenField]) / (last[secondsField] - first[secondsField]);
  let samples = [];
  let meanRate = 0;
  return {
    addSample({ engine, requests }) {
      const previous = samples.at(-1) ?? engine;
      const hasProgress = engine[secondsField] - previous[secondsField] > 1e-6; // less is rounding in the server's sums
      if (hasProgress) meanRate = computeRate(samples[0], engine);
      plot.addSample(hasProgress ? computeRate(previous, engine) : 0, meanRate);
      samples = requests ? [...samples, engine].slice(-WINDOW_MS / POLL_INTERVAL_MS) : [engine];
      getElement(id).classList.toggle("idle", !hasProgress);
    },
    clear() {
      samples = [];
      meanRate = 0;
      plot.clear();
    },
  };
}

const meters = [createRateMeter("speed", "decode_tokens", "decode_seconds"), createRateMeter("prefill", "prompt_tokens", "prefill_seconds")];
const memoryPlot = createPlot("memory", formatSize);

function renderStatus(models, statusText) {
  const entries = models.map((model) => createElement(
    "p",
    {},
    createElement("strong", {}, model.name),
    createElement("small", {}, joinFields(formatSize(model.size), model.backend, `context ${formatCount(model.context_length)}`)),
  ));
  getElement("loaded").replaceChildren(...entries, createElement("small", {}, statusText));
  setLoadedModels(models);
}

function formatEngineStatus({ engine }, models) {
  return models.length ? joinFields(`${engine.running} running`, `${engine.waiting} waiting`, `${formatSize(engine.cache_bytes)} cache`) : "No model is loaded.";
}

// Returns whether the server responded. A key may lack the scope for either route.
async function pollServer() {
  const results = await Promise.allSettled(["stats", "ps"].map((route) => fetchJson(route, undefined, { timeoutMs: POLL_TIMEOUT_MS })));
  const [stats, { models } = { models: [] }] = results.map(({ value }) => value);
  const errors = results.flatMap(({ reason }) => reason ?? []);
  const connectionError = errors.find((error) => error instanceof ConnectionError);
  const connectionText = connectionError?.message ?? "";
  if (getElement("connection").textContent !== connectionText) getElement("connection").textContent = connectionText;
  if (connectionError) {
    for (const figure of [...meters, memoryPlot]) figure.clear();
    renderStatus([], "Disconnected");
    return false;
  }
  for (const meter of meters) {
    if (stats) meter.addSample(stats);
    else meter.clear();
  }
  const sizesByWorker = new Map(models.map((model) => [model.pid, model.size])); // models with one base share a worker
  memoryPlot.addSample([...sizesByWorker.values()].reduce((sum, bytes) => sum + bytes, 0));
  renderStatus(models, errors[0]?.message ?? formatEngineStatus(stats, models));
  return true;
}

export async function runMonitor() {
  for (let wasConnected = true; ; await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS))) {
    if (document.hidden) continue;
    const isConnected = await pollServer();
    if (isConnected && !wasConnected) refreshModels();
    wasConnected = isConnected;
  }
}
