// Who may call an agent's service.

import { path, post, send } from "./api.js";
import { button, field, form } from "./controls.js";
import { el, rows, slot } from "./dom.js";
import { card, page, row } from "./parts.js";

export function accessView(aid) {
  const address = path`/agents/${aid}/acl`;
  const forget = (side, id) => send("DELETE", address + path`/${side}/${id}`);

  function policy({ isOpen }) {
    const change = () => send("PATCH", address, { default: isOpen ? "deny" : "public" });
    const [state, meaning, verb] = isOpen
      ? ["Open to anyone", "Every agent on the network may call, unless it is denied.", "Close"]
      : ["Closed", "Only allowed agents may call, and those that show the secret.", "Open to anyone"];
    return row([el("b", state), el("small", meaning)], button(verb, change, { ask: !isOpen && "Let every agent on the network call this one?" }));
  }

  function list(side, title, verb, empty) {
    const entry = ({ id, aid: peer, name }) =>
      row([name && el("bdi", name), el("code", peer)], button("Remove", () => forget(side, id), { label: `Remove ${peer}` }));
    const entries = el("ul");
    const adding = form([field(`AID to ${side}`, "aid")], verb, (given) => post(`${address}/${side}`, given), { look: "inline" });
    return { element: card(title, entries, adding), show: rows(entries, (one) => one.id, entry, empty) };
  }

  const secretRow = ({ id }) =>
    row([el("b", "A secret is set"), el("small", "It cannot be read back. Whoever shows it stays allowed after it is removed.")], button("Remove", () => forget("allow", id), { label: "Remove the secret" }));

  const [mode, secret] = [el("ul"), el("ul")];
  const showPolicy = slot(mode, policy);
  const showSecret = rows(secret, (one) => one.id, secretRow, "None. Whoever shows a secret joins the allowed agents.");
  const allowed = list("allow", "Allowed", "Allow", "Nobody is listed.");
  const denied = list("deny", "Denied", "Deny", "Nobody is denied.");
  const setting = form([field("New secret", "secret", { type: "password", autocomplete: "new-password" })], "Set secret", (given) => post(`${address}/allow`, given), { look: "inline" });
  return {
    element: page(
      "Access",
      "Who may call this agent's service. To stop a peer's messages, block it in Chat.",
      el("div.columns", el("div.stack", card("By default", mode), card("Secret", secret, setting)), el("div.stack", allowed.element, denied.element)),
    ),
    update({ me: { acl }, nameOf }) {
      const named = (entries) => entries.filter((one) => one.aid).map((one) => ({ ...one, name: nameOf(one.aid) }));
      showPolicy({ isOpen: acl.default === "public" });
      showSecret(acl.allow.filter((one) => one.secret_set));
      allowed.show(named(acl.allow));
      denied.show(named(acl.deny));
    },
  };
}
