// When to read again. The host says only that something has changed, and the page then reads what it shows.

import { Problem, arriving, request } from "./api.js";

const RETRY_MS = 1000;
const POLL_MS = 3000; // connections and publishing are not stored, so nothing announces them
const SILENCE_MS = 40_000; // the host sends a keepalive every 15 s

let read;
let isReading = false;
let isStale = false;
let stream = null;

/** Call `reader` now, and whenever there may be something new. */
export function follow(reader) {
  read = reader;
  setInterval(() => document.hidden || refresh(), POLL_MS);
  setInterval(() => document.hidden || stream || refresh(), RETRY_MS);
  // A browser has six connections to a host for all its tabs, so one that is out of sight gives its own up.
  document.addEventListener("visibilitychange", () => (document.hidden ? stream?.abort() : refresh()));
  refresh();
}

/** Reads never overlap, so an old answer cannot replace a newer one. */
export async function refresh() {
  isStale = true;
  if (isReading) return;
  isReading = true;
  try {
    while (isStale) {
      isStale = false;
      if ((await read()) && !stream && !document.hidden) listen();
    }
  } finally {
    isReading = false;
  }
}

/** By fetch, because an EventSource cannot send the token in a header. */
async function listen() {
  const own = (stream = new AbortController());
  let watchdog;
  try {
    const pieces = (await request("/host/changes", { signal: own.signal })).body.getReader();
    do {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => own.abort(), SILENCE_MS);
      refresh();
    } while (!(await arriving(pieces.read())).done);
  } catch (error) {
    if (!(error instanceof Problem)) throw error; // the next read finds out what is wrong, and says so
  } finally {
    clearTimeout(watchdog);
    stream = null;
  }
}
