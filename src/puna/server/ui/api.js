// Client for the routes under /api. A 401 opens the API key dialog, and the request is retried.

import { buildAuthorizationHeaders, getApiKey, promptForApiKey } from "./api-key.js";
import { ConnectionError, rewordError } from "./errors.js";

const STREAM_LOST_MESSAGE = "The connection to the server was lost.";

function throwConnectionError() {
  throw new ConnectionError();
}

export async function sendRequest(route, body, options = {}) {
  const key = getApiKey();
  const response = await fetch(`api/${route}`, {
    method: options.method ?? (body ? "POST" : "GET"),
    headers: buildAuthorizationHeaders(key),
    body: body && JSON.stringify(body),
    signal: options.timeoutMs ? AbortSignal.timeout(options.timeoutMs) : options.signal,
  }).catch(throwConnectionError);
  if (response.status === 401) {
    if (key === getApiKey()) await promptForApiKey();
    return sendRequest(route, body, options);
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    if (typeof error === "string") throw new Error(rewordError(error));
    if (response.status >= 502) throwConnectionError(); // from a reverse proxy
    throw new Error(`The server returned status ${response.status}.`);
  }
  return response;
}

export const fetchJson = async (route, body, options) => (await sendRequest(route, body, options)).json().catch(throwConnectionError);

// Yields the lines of a response, up to the one for which `isLast` is true. An earlier end is an error.
export async function* streamJson(route, body, signal, isLast) {
  const reader = (await sendRequest(route, body, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  let isComplete = false;
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done && isComplete) return;
    if (done) throw new ConnectionError(STREAM_LOST_MESSAGE);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter(Boolean)) {
      const chunk = JSON.parse(line);
      if (chunk.error) throw new Error(rewordError(chunk.error));
      isComplete = isLast(chunk);
      yield chunk;
    }
  }
}
