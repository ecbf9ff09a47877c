// Contacts, and the requests to become one.

import { messaging, path, post } from "./api.js";
import { chatPane } from "./chat-pane.js";
import { button, copyButton, field, form } from "./controls.js";
import { el, rows } from "./dom.js";
import { short } from "./format.js";
import { actions, fold, who } from "./parts.js";
import { go, href } from "./route.js";
import { choice, split } from "./split.js";

const STATES = { friends: "", out_pending: "has not yet accepted", blocked: "blocked" };

export function chatView(aid) {
  const act = (verb, peer, more) => post(path`/agents/${aid}/chat/${verb}`, { peer, ...more });

  const request = ({ peer, name, note }) =>
    el(
      "li.request",
      el("p", who(peer, name), " asks to chat"),
      note && el("p.text.muted", note),
      actions(
        button("Accept", () => act("accept", peer).then(() => go("chat", aid, peer)), { look: "primary" }),
        button("Refuse", () => act("refuse", peer)),
        button("Block", () => act("block", peer), { look: "danger" }),
      ),
    );

  const contact = ({ peer, name, state, unread_count, isOpen }) =>
    choice(href("chat", aid, peer), isOpen, name || short(peer), STATES[state] || (name && short(peer)), unread_count);

  async function makeInvite({ name }) {
    const { invite } = await messaging(aid, "generate_invite", { name });
    invited.replaceChildren(el("code.invite", invite), el("small", "Good once, for a week. Keep it private."), copyButton("Copy invite", invite));
  }
  const redeem = async (given) => go("chat", aid, (await messaging(aid, "add_contact", given)).aid);
  const naming = () => field("Your name for them (optional)", "name", { required: false });

  const [requests, contacts, invited] = [el("ul", { "aria-label": "Requests" }), el("ul", { "aria-label": "Contacts" }), el("div.about")];
  const showRequests = rows(requests, (one) => one.peer, request);
  const showContacts = rows(contacts, (one) => one.peer, contact, "No contacts yet.");
  const asking = [field("AID", "peer"), field("Greeting (optional)", "note", { required: false, maxlength: 80 })];
  const side = [
    requests,
    contacts,
    fold("Ask an agent to chat", form(asking, "Send request", ({ peer, note }) => act("request", peer, { note }))),
    fold("Make an invite", form([naming()], "Make invite", makeInvite), invited),
    fold("Use an invite", form([field("Invite", "invite"), naming()], "Add contact", redeem)),
  ];
  const { element, open } = split("Chat", side, "Choose a contact, or add one.", (peer) => chatPane(aid, peer, act));
  return {
    element,
    async update({ contacts: lists, nameOf }, wanted) {
      const listed = Object.keys(STATES).flatMap((state) =>
        lists[state].map((one) => ({ ...one, state, name: nameOf(one.peer), isOpen: one.peer === wanted })),
      );
      const chosen = listed.find((one) => one.isOpen);
      showRequests(lists.in_pending.map((one) => ({ ...one, name: nameOf(one.peer) || one.name })));
      showContacts(listed);
      await open(chosen?.peer)?.update(chosen);
    },
  };
}
