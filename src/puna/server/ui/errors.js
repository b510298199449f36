// Rewords the server's errors for the page. The originals refer to API fields and command-line flags.

export class ConnectionError extends Error {
  constructor(message = "The server cannot be reached. Check that it is running.") {
    super(message);
  }
}

const REPLACEMENTS = [
  [
    /.*the prompt has (\d+ \w+).*its reply is (\d+) tokens \(set by `num_ctx`\).*/s,
    "The message is too long: $1, for a context of $2 tokens. Shorten it, or raise Context length in Settings.",
  ],
  [/.*the prompt has (\d+ \w+).*its reply is (\d+) tokens.*/s, "The message is too long: $1, for a context of $2 tokens. Shorten it."],
  [/^model '(.*)' not found$/, "The model $1 is not in the store. Pull it, or select another model."],
  [/^"(.*)" does not support images.*/s, "The model $1 does not accept images. Select a vision model, or start a new chat."],
  [/^the API key (\S+) lacks the scope `(\w+)`.*/s, "The API key “$1” lacks the scope “$2”. Ask for a key that has it."],
  [/^pull model manifest: file does not exist: (\S+) has/, "The registry $1 has"],
  [/pass --insecure/i, "select Plain HTTP"],
  [/\. select Plain/, ". Select Plain"],
  [/`num_ctx`/g, "Context length"],
  [/`num_predict`/g, "Max tokens"],
  [/`format`/g, "the JSON schema"],
  [/^[a-z]+ /, (word) => (word === "puna " ? word : word[0].toUpperCase() + word.slice(1))],
];

export const rewordError = (message) => REPLACEMENTS.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), message);
