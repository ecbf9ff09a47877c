// The chat with one peer. Marking it read takes it out of the agent's inbox, so only the button does that.

import { get, path } from "./api.js";
import { composer } from "./composer.js";
import { button, copyButton } from "./controls.js";
import { el, slot } from "./dom.js";
import { attachment } from "./files.js";
import { moment, short } from "./format.js";
import { bubble, messageLog } from "./log.js";
import { actions, fold, tag } from "./parts.js";
import { paneHead } from "./split.js";

const STEP = 100;
const PAGE_MAX = 500;

export function chatPane(aid, peer, act) {
  let wanted = STEP; // how many of the newest to read afresh, or 0 to go on from `after`
  let after = 0;
  let shown = { entries: [], scanned_to: 0 };

  function line({ dir, ts, body, delivery, ref, name, size }) {
    const isLost = ["failed", "expired", "dead"].includes(delivery);
    const byline = [el("small", moment(ts)), delivery && (isLost ? tag(delivery, "bad") : el("small", delivery))];
    return bubble(dir === "out", byline, body && el("p.text", body), ref && attachment(aid, ref, { name, size }));
  }

  function heading({ name, state, hasUnread }) {
    const detail = { out_pending: "Messages wait until it accepts.", blocked: "Blocked" }[state];
    const markRead = () => act("mark-read", peer, { scanned_to: shown.scanned_to });
    return paneHead("chat", aid, name || short(peer), detail ?? el("code", { title: peer }, short(peer)), hasUnread && button("Mark read", markRead));
  }

  const choices = ({ isBlocked }) =>
    actions(
      copyButton("Copy AID", peer),
      button(isBlocked ? "Unblock" : "Remove contact", () => act("remove", peer), { ask: !isBlocked && "Remove this contact? The history is kept." }),
      !isBlocked && button("Block", () => act("block", peer), { look: "danger", ask: "Refuse all chat, notes and requests from this agent?" }),
    );

  async function read() {
    const count = wanted;
    const page = await get(path`/agents/${aid}/chat/peers/${peer}?` + (count ? `limit=${count}` : `after_seq=${after}&limit=${PAGE_MAX}`));
    if (page.has_more) {
      wanted = PAGE_MAX - STEP;
      return read();
    }
    if (wanted === count) wanted = 0;
    after = page.entries.length ? page.entries[0].idx - 1 : 0;
    return page;
  }

  const [head, more] = [el("div"), el("div")];
  const [showHead, showChoices] = [slot(head, heading), slot(more, choices)];
  const log = messageLog((one) => one.idx, line, "Nothing has been said yet.", () => (wanted = shown.entries.length + STEP));
  const writing = composer(aid, (message) => act("send", peer, message));
  return {
    element: el("section.pane", { "aria-label": "Conversation" }, head, fold("Contact", more), log.element, writing),
    async update({ name, state }) {
      shown = await read();
      showHead({ name, state, hasUnread: shown.unread_count > 0 });
      showChoices({ isBlocked: state === "blocked" });
      writing.hidden = state === "blocked";
      log.show(shown.entries, shown.has_older && shown.entries.length < PAGE_MAX);
    },
  };
}
