// Makes requests with the operator's token, and reads the server's event stream.

// The server sends an event every 10 seconds. A broken SSH tunnel gives no error, so silence counts as a lost connection.
const SILENCE_MS = 45_000;

export class Refusal extends Error {}
export class Unauthorized extends Refusal {}

let offeredToken = null;

// A link's token replaces the stored one only once the server has accepted it.
export function offerToken(token) {
  if (localStorage.getItem("token")) offeredToken = token;
  else localStorage.setItem("token", token);
}

// The token is in local storage, which is specific to a port. A cookie would be sent to every port of the host.
export async function api(path, options = {}) {
  const candidate = offeredToken;
  const headers = { Authorization: `Bearer ${candidate ?? localStorage.getItem("token") ?? "none"}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (candidate !== null) {
    if (offeredToken === candidate) offeredToken = null;
    if (response.status === 401) return api(path, options);
    if (response.ok) localStorage.setItem("token", candidate);
  }
  if (response.ok) return response;
  // 502 and above come from a proxy whose server is down.
  if (response.status > 501) throw new Error(response.statusText);
  throw new (response.status === 401 ? Unauthorized : Refusal)(await response.text());
}

function browserId() {
  if (!localStorage.getItem("browser")) localStorage.setItem("browser", Math.random());
  return localStorage.getItem("browser");
}

// Yields each event's kind and data. They are read through fetch, since EventSource cannot send a token.
export async function* events(page, signal) {
  const query = new URLSearchParams({ page, ...(document.hidden && { hidden: browserId() }) });
  const silence = new AbortController();
  const response = await api(`changes?${query}`, { signal: AbortSignal.any([signal, silence.signal]) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    // A hidden tab may be frozen, and then its timer would fire before it has read what came meanwhile.
    const timer = setTimeout(() => document.hidden || silence.abort(), SILENCE_MS);
    const { value, done } = await reader.read().finally(() => clearTimeout(timer));
    if (done) return;
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) yield part.match(/^data: (\w+) ?(.*)/s).slice(1);
  }
}
