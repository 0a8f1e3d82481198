// The calls to the server.

const KEEPALIVE_BYTES = 60_000; // browsers refuse to send a larger request past the end of its page

// A key is sent in a header and kept by origin. A cookie would also go to every other port of this machine.
// The owner's key dies with its process, so all tabs may share it. An API key lasts, so only its tab keeps it.
const key = () => sessionStorage.getItem("key") ?? localStorage.getItem("key") ?? "";

class Refusal extends Error {
  constructor(error) {
    super(error.message);
    this.type = error.type;
  }
}

/** Exchange the ticket in the address, if there is one, for the owner's key. */
export async function enter() {
  const ticket = location.hash.slice(1);
  if (!ticket) return;
  history.replaceState(null, "", location.pathname);
  localStorage.setItem("key", (await call("enter", { ticket })).key);
}

export function useKey(apiKey) {
  sessionStorage.setItem("key", apiKey);
}

/** An error in words for the user. Fetch reports every failure of the connection as a TypeError. */
export function explain(error) {
  if (!(error instanceof TypeError)) return error.message;
  return "ds4mlx has stopped answering. Run the command that opened this page again.";
}

async function post(path, fields, { signal, outlivesPage }) {
  const headers = { "x-api-key": key(), "content-type": "application/json" };
  const body = JSON.stringify(fields);
  const keepalive = outlivesPage && new Blob([body]).size < KEEPALIVE_BYTES;
  const response = await fetch(`page/${path}`, { method: "POST", headers, body, signal, keepalive });
  if (!response.ok) throw new Refusal((await response.json()).error);
  return response;
}

export async function call(path, fields = {}, how = {}) {
  return (await post(path, fields, how)).json();
}

/** The events of a reply, each as {type, event, stats}. Aborting `signal` stops the reply. */
export async function* replyEvents(request, signal) {
  const response = await post("reply", { ...request, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const message = JSON.parse(line.slice("data: ".length));
      if (message.error) throw new Refusal(message.error);
      yield message;
    }
  }
}
