// Calls to the host. The token is kept for this tab alone, and travels only in a header.

const TOKEN = "a2al-token";
const READ_TIMEOUT_MS = 20_000;

/** A failure that the person is told of. Anything else that is thrown is a bug. */
export class Problem extends Error {}
export class HostGone extends Problem {}
export class NeedsToken extends Problem {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** A template tag that escapes what is put into a path. */
export const path = (fixed, ...parts) => String.raw(fixed, ...parts.map(encodeURIComponent));

/** What a fetch, or the reading of a body, gives. These fail only if the connection does. */
export function arriving(promise) {
  return promise.catch((cause) => {
    throw new HostGone("The host does not answer.", { cause });
  });
}

export async function request(url, options = {}) {
  const headers = new Headers(options.headers);
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const response = await arriving(fetch(url, { ...options, headers, cache: "no-store" }));
  if (response.ok) return response;
  if (response.status === 401) throw new NeedsToken("The host asks for its token.");
  const isJson = response.headers.get("content-type") === "application/json";
  const { detail } = isJson ? await arriving(response.json()) : {};
  throw new Problem(detail ?? `The host answered with status ${response.status}.`);
}

export const json = async (url, options) => arriving((await request(url, options)).json());

export const get = (url) => json(url, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

export const send = (method, url, body = {}) =>
  json(url, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

export const post = (url, body) => send("POST", url, body);

export const tool = (name, args) => post("/mcp/call", { tool: name, args });

/** One of the messaging tools, as that agent. */
export const messaging = (aid, name, args) => post(path`/mcp/call?messaging=${aid}`, { tool: name, args });
