// Telling the person how an action went. Good news fades, and a failure stays until it is dismissed.

import { el } from "./dom.js";

const SHOWN_MS = 4000;
const NOTICES_MAX = 3;
const notices = document.querySelector("#notices");

function show(notice) {
  notices.append(notice);
  if (notices.children.length > NOTICES_MAX) notices.firstChild.remove();
}

export function tell(text) {
  const notice = el("p.notice", text);
  show(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}

export function warn(text) {
  const dismiss = el("button", { type: "button" }, "Dismiss");
  const notice = el("p.notice.bad", { role: "alert" }, el("span", text), dismiss);
  dismiss.addEventListener("click", () => notice.remove());
  show(notice);
}
