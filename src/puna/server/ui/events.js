// Events between modules, so that state does not import its views.
//
//   chats      a chat was added, changed or deleted
//   selection  another chat was selected, or another tab changed the selected one
//   reply      a reply received tokens; the argument is the reply
//   settings   the selected chat's settings changed
//   models     the list of stored models changed
//   loaded     the list of loaded models was polled

const target = new EventTarget();

export const emitEvent = (name, detail) => target.dispatchEvent(new CustomEvent(name, { detail }));

export function subscribeToEvents(names, listener) {
  for (const name of names) target.addEventListener(name, (event) => listener(event.detail));
}
