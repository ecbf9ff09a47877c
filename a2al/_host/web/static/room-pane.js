// One room: its entries and its members. The read cursor is the agent's, so only the button moves it.

import { get, path, post, tool } from "./api.js";
import { composer } from "./composer.js";
import { button, copyButton, field, form } from "./controls.js";
import { el, rows, slot } from "./dom.js";
import { attachment } from "./files.js";
import { counted, fromBase64, moment, size } from "./format.js";
import { bubble, messageLog } from "./log.js";
import { tell } from "./notices.js";
import { actions, fold, row, tag, who } from "./parts.js";
import { paneHead } from "./split.js";

export const UNTITLED = "Untitled room";

const STEP = 100;
const PAGE_MAX = 500;
const DEEDS = new Map([
  ["meta", "named the room"],
  ["invite", "invited"],
  ["propose_invite", "proposed"],
  ["revoke", "removed"],
  ["grant_admin", "gave the admin role to"],
  ["revoke_admin", "took the admin role from"],
  ["retract", "withdrew an entry"],
]);

export function roomPane(aid, group_id) {
  const address = path`/agents/${aid}/groups/${group_id}`;
  const call = (name, args) => tool(name, { aid, group_id, ...args });
  let after = null;
  let span = PAGE_MAX; // the oldest entries drop out of a pane that has come to hold more than this
  let shownTo = 0;

  function entry({ id, kind, author, name, ts, text, body, ref, file, retracted, target, targetName, mentions }) {
    if (DEEDS.has(kind)) {
      const hasLeft = kind === "revoke" && target === author;
      return el("li.deed", who(author, name), ` ${hasLeft ? "left" : DEEDS.get(kind)} `, target && !hasLeft && who(target, targetName));
    }
    const byline = [who(author, name), kind !== "msg" && kind !== "file" && tag(kind), el("small", moment(ts))];
    if (retracted) return bubble(author === aid, byline, el("p.muted", "Withdrawn"));
    const withdraw = button("Withdraw", () => call("group_retract", { entry_id: id }), { look: "quiet", ask: "Withdraw this entry? Members may have read it." });
    return bubble(
      author === aid,
      [...byline, author === aid && withdraw],
      mentions.length > 0 && el("small", "To ", mentions.flatMap((one) => [who(...one), " "])),
      text ? el("p.text", text) : body && !ref && el("p.muted", `${size(fromBase64(body).length)}, not text`),
      ref && attachment(aid, ref, file),
    );
  }

  const heading = ({ title, member_count, hasUnread }) =>
    paneHead("rooms", aid, title || UNTITLED, counted(member_count, "member"), hasUnread && button("Mark read", () => call("group_mark_read", { seq: shownTo })));

  const choices = ({ creator }) =>
    actions(
      copyButton("Copy link", `a2al://${creator}/groups/${group_id}`),
      creator !== aid && button("Leave room", () => post(`${address}/leave`), { look: "danger", ask: "Leave this room? Coming back needs a new invitation." }),
    );

  async function invite({ target_aid }) {
    await call("group_invite", { target_aid });
    tell("The invitation is on its way.");
  }

  function reachBack() {
    after = Math.max(0, after - STEP);
    span += STEP;
  }

  async function read(newest) {
    after = Math.max(after ?? newest - STEP, newest - span, 0);
    const entries = [];
    let page = { scanned_to_seq: after, has_more: true };
    while (page.has_more) {
      page = await call("group_read", { after_seq: page.scanned_to_seq, limit: PAGE_MAX });
      entries.push(...page.entries);
    }
    return { ...page, entries };
  }

  const [head, more, members] = [el("div"), el("div"), el("ul", { "aria-label": "Members" })];
  const [showHead, showChoices] = [slot(head, heading), slot(more, choices)];
  const showMembers = rows(members, (one) => one.aid, (one) => row(who(one.aid, one.name), tag(one.role)));
  const inviting = form([field("AID to invite", "target_aid")], "Invite", invite, { look: "inline" });
  const whoInvites = el("p.muted", { hidden: true }, "Only the room's creator or an admin can invite.");
  const log = messageLog((one) => one.id, entry, "Nothing has been written yet.", reachBack);
  const writing = composer(aid, (message) => post(`${address}/append`, message));
  const barred = el("p.hint", { hidden: true }, "This agent is not a full member, so it cannot write here.");
  return {
    element: el("section.pane", { "aria-label": "Room" }, head, fold("Members and invitations", members, inviting, whoInvites, more), log.element, barred, writing),
    async update({ title, creator }, nameOf) {
      const room = await get(address);
      const { entries, scanned_to_seq, unread_count } = await read(room.max_seq);
      const role = room.members.find((one) => one.aid === aid)?.role;
      shownTo = scanned_to_seq;
      inviting.hidden = !["creator", "admin"].includes(role);
      whoInvites.hidden = !inviting.hidden;
      barred.hidden = ["creator", "admin", "member"].includes(role);
      writing.hidden = !barred.hidden;
      showHead({ title, member_count: room.member_count, hasUnread: unread_count > 0 });
      showChoices({ creator });
      showMembers(room.members.map((one) => ({ ...one, name: nameOf(one.aid) })));
      const named = entries.map((one) => ({
        ...one,
        name: nameOf(one.author),
        target: one.body?.target_aid,
        targetName: nameOf(one.body?.target_aid),
        mentions: (one.to ?? []).map((member) => [member, nameOf(member)]),
      }));
      log.show(named, after > 0);
    },
  };
}
