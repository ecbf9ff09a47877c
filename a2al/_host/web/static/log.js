// A scrolling list of messages. It follows the newest, unless the person has scrolled up to read.

import { button } from "./controls.js";
import { el, rows } from "./dom.js";

const NEAR_END_PX = 40;

export function messageLog(keyOf, draw, empty, reachBack) {
  const list = el("ul");
  const earlier = button("Show earlier", reachBack);
  const element = el("div.log", { role: "log", "aria-label": "Messages", tabindex: 0 }, earlier, list);
  const showRows = rows(list, keyOf, draw, empty);
  const isAtEnd = () => element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_END_PX;
  let left = Infinity; // where it was scrolled to, which an element forgets when it leaves the page

  earlier.hidden = true;
  element.addEventListener("scroll", () => (left = isAtEnd() ? Infinity : element.scrollTop));
  new ResizeObserver(() => (element.scrollTop = Math.min(left, element.scrollHeight))).observe(element);
  return {
    element,
    show(items, hasEarlier) {
      const wasAtEnd = isAtEnd();
      const anchors = [...list.children].filter((row) => row.offsetTop >= element.scrollTop);
      const before = anchors.map((row) => row.offsetTop);
      earlier.hidden = !hasEarlier;
      showRows(items);
      const kept = anchors.findIndex((row) => row.isConnected);
      const moved = kept < 0 ? 0 : anchors[kept].offsetTop - before[kept];
      if (wasAtEnd && anchors.at(-1) !== list.lastChild) element.scrollTop = element.scrollHeight;
      else if (moved) element.scrollTop += moved;
    },
  };
}

export const bubble = (isOwn, byline, ...content) =>
  el(isOwn ? "li.bubble.own" : "li.bubble", el("div.byline", byline), ...content);
