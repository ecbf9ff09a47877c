// A list of conversations beside the open one. A narrow screen shows one or the other.

import { el, setOnly } from "./dom.js";
import { href } from "./route.js";

/** `makePane` is called once for each conversation, so each keeps its own draft. */
export function split(title, side, prompt, makePane) {
  const [holder, blank, panes] = [el("div.holder"), el("div.blank", el("p.muted", prompt)), new Map()];
  const element = el("div.split", el("div.side", el("h1", title), side), holder);
  return {
    element,
    open(id) {
      if (id && !panes.has(id)) panes.set(id, makePane(id));
      element.classList.toggle("open", Boolean(id));
      setOnly(holder, panes.get(id)?.element ?? blank);
      return panes.get(id);
    },
  };
}

export const choice = (address, isOpen, title, detail, unread) =>
  el(
    "li",
    el(
      "a.choice",
      { href: address, "aria-current": isOpen && "true" },
      el("span.about", el("bdi", title), detail && el("small", detail)),
      unread > 0 && el("b.count", { title: "Unread" }, String(unread)),
    ),
  );

export const paneHead = (view, aid, title, detail, ...controls) =>
  el(
    "header",
    el("a.button.back", { href: href(view, aid), "aria-label": "Back to the list" }, "←"),
    el("div.about", el("h2", el("bdi", title)), el("small", detail)),
    ...controls,
  );
