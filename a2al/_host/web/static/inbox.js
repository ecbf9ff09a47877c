// Notes. They wait for the agent's own program, so looking takes none of them.

import { Problem, get, messaging, path, post } from "./api.js";
import { button, field, form } from "./controls.js";
import { el, rows } from "./dom.js";
import { attachment, save } from "./files.js";
import { asText, fromBase64, moment, size, toBase64 } from "./format.js";
import { tell } from "./notices.js";
import { actions, card, page, tag, who } from "./parts.js";
import { joinRoom } from "./rooms.js";

const TEXT = 3;
const ROOM_INVITATION = 16;
const NOTES_AT_ONCE = 256;
const NAME_LIKE_MAX = 32; // every AID is longer, so no contact can take another's notes by its choice of name
const OUTCOMES = {
  delivered: "The note was delivered.",
  stored: "The note waits with other nodes for its recipient.",
  queued: "The note is queued, and will be tried for 7 days.",
};

/** Anyone can send a note of this type, with anything in it. */
function readInvitation(text) {
  try {
    const { link, title } = JSON.parse(text) ?? {};
    return typeof link === "string" ? { link, title: typeof title === "string" ? title : "" } : null;
  } catch (error) {
    if (error instanceof SyntaxError) return null;
    throw error;
  }
}

export function inboxView(aid) {
  async function aidOf(typed) {
    if (typed.length > NAME_LIKE_MAX) return typed;
    const { friends, out_pending } = await get(path`/agents/${aid}/chat/contacts`);
    const named = [...friends, ...out_pending].filter(({ name }) => name && name === typed);
    if (named.length !== 1) throw new Problem(`${named.length ? "More than one" : "No"} contact has that name. Give the whole AID.`);
    return named[0].peer;
  }

  async function sendNote({ recipient: typed, text }) {
    const recipient = await aidOf(typed);
    const { status } = await post(path`/agents/${aid}/mailbox/send`, { recipient, body_base64: toBase64(text) });
    tell(OUTCOMES[status] ?? `The note is ${status}.`);
  }
  const writing = form([field("To (AID or contact's name)", "recipient"), field("Note", "text", { tag: "textarea", rows: 5 })], "Send note", sendNote);

  function writeTo(peer) {
    writing.elements.recipient.value = peer;
    writing.elements.text.focus();
  }

  function note({ message_id, sender, name, msg_type, body_base64, ref, sent_at, file, joined }) {
    const bytes = fromBase64(body_base64);
    const text = asText(bytes);
    const invitation = msg_type === ROOM_INVITATION && readInvitation(text);
    const finish = () => messaging(aid, "mark_processed", { wire_ids: [message_id] });
    const join = () => joinRoom(aid, invitation.link).then(finish);
    const verb = invitation && joined.some((id) => invitation.link.endsWith(id)) ? "Open room" : "Join room";
    const body = invitation
      ? el("p", "Invites you to the room ", el("b", el("bdi", invitation.title || invitation.link)))
      : el(text === null ? "p.muted" : "p.text", text ?? `${size(bytes.length)}, not text`);
    const kind = !invitation && msg_type !== TEXT && tag(`type ${msg_type}`);
    return el(
      "li.entry",
      el("div.byline", who(sender, name), kind, sent_at && el("small", moment(sent_at))),
      body,
      ref && attachment(aid, ref, file),
      actions(
        invitation ? button(verb, join, { look: "primary" }) : button("Reply", () => writeTo(sender)),
        text === null && button("Save", () => save(bytes, `${message_id}.bin`)),
        button("Mark done", finish),
      ),
    );
  }

  const [list, more] = [el("ul"), el("p.muted", { hidden: true }, "More wait behind these.")];
  const showNotes = rows(list, (one) => one.sender + one.message_id, note, "No notes are waiting.");
  let addressed;
  addEventListener("hashchange", () => (addressed = null)); // `update` is not called while another view is shown
  return {
    element: page(
      "Inbox",
      "Looking takes nothing: a note stays here for the agent until it is marked done.",
      el("div.columns", card("Waiting", list, more), card("Write a note", writing)),
    ),
    async update({ nameOf, counts, rooms }, peer) {
      if (peer && peer !== addressed) writeTo(peer);
      addressed = peer;
      // The first has whole bodies and types. The second has times and file names.
      const [{ messages }, listed] = await Promise.all([
        get(path`/agents/${aid}/mailbox`),
        messaging(aid, "list_incoming_messages", { limit: NOTES_AT_ONCE }),
      ]);
      const details = new Map(listed.messages.map(({ wire_id, sent_at, file }) => [wire_id, { sent_at, file }]));
      const joined = (one) => (one.msg_type === ROOM_INVITATION ? rooms.map(({ group_id }) => group_id) : []);
      showNotes(messages.map((one) => ({ ...one, ...details.get(one.message_id), name: nameOf(one.sender), joined: joined(one) })));
      more.hidden = !(counts.inbox > NOTES_AT_ONCE);
    },
  };
}
