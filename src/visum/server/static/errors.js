// Errors in the page's words. The server's speak to programs, of fields, routes and flags.

export const CHAT = "v1/chat/completions"; // the one route that is sent the earlier turns

const CHAT_TOO_LARGE =
  "That is more than the server takes at once, with the chat's earlier files. Use smaller files, or a new chat.";
const BY_STATUS = {
  401: "The server needs another API key. Enter it above, then try again.",
  404: "The server no longer has this model. Reload the page to see those that it has.",
  413: "That is more than the server takes at once. Use a smaller file.",
  429: "The server is busy. Try again in a moment.",
};
const FIELD = / \((?:messages\[\d+\]\S*|file|-\w|--[\w-]+)\)/g;
const FOR_PROGRAMS = /(?:^|[ (])--\w|`|\/v1\/|\bdpi\b/;

export class Problem extends Error {
  constructor(error, path) {
    super(reword(error, path === CHAT));
    this.code = error.code;
  }
}

function reword({ message, code, type, n_prompt_tokens: needed, n_ctx: context }, isChat) {
  if (code === 413 && isChat) return CHAT_TOO_LARGE;
  if (type !== "exceed_context_size_error") return BY_STATUS[code] ?? plainWords(message);
  const sizes = `it needs ${needed} tokens or more, and there is room for ${context}`;
  return isChat
    ? `This chat is too long for the model: ${sizes}. Start a new chat, or send less text and fewer pictures or pages.`
    : `This is too much for the model: ${sizes}. Use a smaller picture, or less text.`;
}

// A message gives the cause and then remedies, of which some cannot be had from the page.
export function plainWords(message) {
  const [cause, ...remedies] = message.replace(FIELD, "").split(/(?<=\.) (?=[A-Z])/);
  const text = [cause, ...remedies.filter((remedy) => !FOR_PROGRAMS.test(remedy))].join(" ");
  return text.replace(/^(?:the|page|pages:|there|part|video)(?= )/, (word) => word[0].toUpperCase() + word.slice(1));
}
