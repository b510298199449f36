// A figure of the monitor: its value, and a plot of the last minute.

import { createElement, createSvgElement, getElement } from "./dom.js";

export const WINDOW_MS = 60_000;

export function createPlot(id, formatValue) {
  let samples = [];
  const output = getElement(id).querySelector("output");
  const area = createSvgElement("polygon");
  const line = createSvgElement("polyline");
  const peakLabel = createElement("span");
  getElement(id).append(
    createSvgElement("svg", { viewBox: `0 0 ${WINDOW_MS} 100`, preserveAspectRatio: "none", "aria-hidden": true }, area, line),
    createElement("small", {}, createElement("span", {}, "last minute"), peakLabel),
  );

  function render(now, displayedValue) {
    const peak = Math.max(0, ...samples.map(({ value }) => value));
    const getX = ({ time }) => WINDOW_MS - (now - time);
    const points = samples.map((sample) => `${getX(sample)},${99 - (90 * sample.value) / (peak || 1)}`).join(" ");
    line.setAttribute("points", points);
    area.setAttribute("points", points && `${getX(samples[0])},100 ${points} ${WINDOW_MS},100`);
    output.value = displayedValue ? formatValue(displayedValue) : "–";
    peakLabel.textContent = peak ? `peak ${formatValue(peak)}` : "";
  }

  return {
    addSample(value, displayedValue = value) {
      const now = performance.now();
      samples = [...samples.filter(({ time }) => now - time < WINDOW_MS), { time: now, value }];
      render(now, displayedValue);
    },
    clear() {
      samples = [];
      render(0, 0);
    },
  };
}
