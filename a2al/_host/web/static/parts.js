// The pieces of layout that views share.

import { el } from "./dom.js";
import { short } from "./format.js";

export const page = (title, lead, ...content) =>
  el("div.page", el("header", el("h1", title), el("p.muted", lead)), ...content);

export const card = (title, ...content) => el("section.card", { "aria-label": title }, el("h2", title), ...content);

export const fold = (title, ...content) => el("details", el("summary", title), ...content);

export const tag = (text, look = "") => el("span", { class: `tag ${look}` }, text);

export const actions = (...controls) => el("div.actions", ...controls);

/** A row of a list: what it is about, and what can be done with it. */
export const row = (content, ...controls) => el("li.row", el("div.about", content), actions(...controls));

/** A name may be a peer's own choice, so its AID goes with it. */
export const who = (aid, name) =>
  el("span.who", { title: aid }, name && el("bdi", name), name && " ", el("code", short(aid)));

/** Pairs of a term and its value. A list of values is shown one to a line. */
export const facts = (pairs) =>
  el(
    "dl",
    pairs.flatMap(([term, value]) => [
      el("dt", term),
      el("dd", Array.isArray(value) ? (value.length ? value.map((one) => el("code", one)) : "None") : value),
    ]),
  );

export const listingTags = ({ protocols, tags }) =>
  el("div.tags", (protocols ?? []).map((one) => tag(one, "good")), (tags ?? []).map((one) => tag(one)));
