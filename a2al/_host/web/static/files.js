// Files, in and out. A download is fetched here, since a link could neither send the token nor show a failure.

import { Problem, arriving, json, path, request } from "./api.js";
import { button } from "./controls.js";
import { el } from "./dom.js";
import { size } from "./format.js";

const BLOB_KEPT_MS = 60_000;

/** A blob's address has our origin, so its type must be one that no browser runs. */
export function save(content, name) {
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  el("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), BLOB_KEPT_MS);
}

/** Not by a slice, since a file that has gone may seem merely empty. */
function isReadable(file) {
  const reader = file.stream().getReader();
  return reader.read().then(() => reader.cancel()).then(() => true, () => false);
}

/** The fields that attach the file to a message. */
export async function upload(aid, file) {
  const stored = await json(path`/agents/${aid}/cas?name=${file.name}`, { method: "POST", body: file }).catch(async (error) => {
    // A fetch fails in the same way whether the host has gone or the file has.
    throw (await isReadable(file)) ? error : new Problem(`${file.name} cannot be read. If it has changed or moved, attach it again.`);
  });
  return { object_id: stored.object_id, name: stored.name };
}

export function attachment(aid, id, file) {
  const name = file?.name || id.slice(0, 12);
  const download = async () => save(await arriving((await request(path`/agents/${aid}/cas/${id}`)).blob()), name);
  return el(
    "div.file",
    el("div.about", el("bdi", name), file?.size > 0 && el("small", size(file.size))),
    button("Download", download, { label: `Download ${name}` }),
  );
}
