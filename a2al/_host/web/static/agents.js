// The node's agents, and what the chosen one offers to others.

import { path, post, send, tool } from "./api.js";
import { button, copyButton, field, form } from "./controls.js";
import { el, rows, setOnly, setText } from "./dom.js";
import { counted, words } from "./format.js";
import { newAgent } from "./new-agent.js";
import { tell } from "./notices.js";
import { card, fold, listingTags, page, row, tag } from "./parts.js";
import { href } from "./route.js";

function agentRow({ aid, name, isChosen, isOpen, isPublished, waiting }) {
  const title = name || "Unnamed";
  const ask = `Remove ${title} for good, with its messages, contacts and rooms?`;
  const states = el(
    "div.tags",
    isChosen && tag("acting as", "good"),
    isPublished ? tag("published") : tag("not yet published", "warn"),
    tag(isOpen ? "open to anyone" : "closed"),
    waiting > 0 && tag(`${waiting} waiting`, "warn"),
  );
  return row(
    [el("a.name", { href: href("agents", aid) }, el("bdi", title)), el("code", aid), states],
    copyButton("Copy AID", aid),
    button("Remove", () => send("DELETE", path`/agents/${aid}`), { look: "danger", label: `Remove ${title}`, ask }),
  );
}

function whoCanCall({ default: others, allow, deny }) {
  if (others === "public") return `Anyone on the network can reach it${deny.length ? ", unless denied" : ""}.`;
  const allowed = allow.filter((one) => one.aid).length;
  const admitted = [allowed && counted(allowed, "allowed agent"), allowed < allow.length && "whoever has the secret"].filter(Boolean);
  return admitted.length ? `Only ${admitted.join(" and ")} can reach it.` : "Nobody can reach it yet.";
}

function offers(aid) {
  function listingRow(listing) {
    // By the tool, since a browser would read a capability named ".." as a step in a path.
    const withdraw = () => tool("a2al_service_unregister", { aid, service: listing.topic });
    const said = [listing.name, listing.brief].filter(Boolean).join(": ");
    return row(
      [el("b", listing.topic), said && el("small", said), listingTags(listing)],
      button("Withdraw", withdraw, { label: `Withdraw ${listing.topic}` }),
    );
  }
  const advertise = ({ capability, title, brief, protocols, tags }) =>
    post(path`/agents/${aid}/services`, { services: [capability], name: title, brief, protocols: words(protocols), tags: words(tags) });
  async function bind({ service_tcp }) {
    await send("PATCH", path`/agents/${aid}`, { service_tcp });
    tell(service_tcp ? "The service is set." : "The service is removed.");
  }

  const [listings, service, owner] = [el("ul"), el("p.muted"), el("p.muted")];
  const callers = el("span");
  const reach = el("p.muted", callers, " ", el("a", { href: href("access", aid) }, "Change who can call"));
  const showListings = rows(listings, (one) => one.topic, listingRow, "None. Others can find it only by its AID.");
  const fields = [
    field("Capability", "capability", { placeholder: "lang.translate" }),
    field("Title (optional)", "title", { required: false }),
    field("What it does (optional)", "brief", { required: false }),
    field("Protocols (optional)", "protocols", { required: false, placeholder: "http, mcp" }),
    field("Tags (optional)", "tags", { required: false }),
  ];
  const address = field("Address, or empty for none", "service_tcp", { required: false, placeholder: "127.0.0.1:8080" });
  return {
    element: el(
      "div.stack",
      card("Listings", owner, listings, fold("Add a listing", form(fields, "Publish", advertise))),
      card("TCP service", service, reach, fold("Change the service", form([address], "Set", bind, { look: "inline" }))),
    ),
    update({ name, services, service_tcp, acl, published_to_dht }) {
      const unheard = services.length && !published_to_dht ? " No other node has heard of them, so nobody can find them yet." : "";
      setText(owner, `${name} has ${counted(services.length, "public listing")}.${unheard}`);
      setText(callers, whoCanCall(acl));
      reach.hidden = !service_tcp;
      setText(service, service_tcp ? `Calls to ${name} go to ${service_tcp}.` : `${name} has no service for callers.`);
      showListings(services);
    },
  };
}

export function agentsView() {
  const [list, chosen, made] = [el("ul"), el("div"), new Map()];
  const showAgents = rows(list, (one) => one.aid, agentRow, "None yet. An agent is an address of its own, with its own messages.");
  return {
    element: page(
      "Agents",
      "The agents that live on this node.",
      el("div.columns", el("div.stack", card("On this node", list), newAgent()), chosen),
    ),
    update({ agents, me, pending, nameOf }) {
      showAgents(
        agents.map(({ aid, acl, published_to_dht }) => ({
          aid,
          name: nameOf(aid),
          isChosen: aid === me.aid,
          isOpen: acl.default === "public",
          isPublished: published_to_dht,
          waiting: Object.values(pending[aid] ?? {}).reduce((sum, count) => sum + count, 0),
        })),
      );
      chosen.hidden = !me;
      if (!me) return;
      if (!made.has(me.aid)) made.set(me.aid, offers(me.aid));
      setOnly(chosen, made.get(me.aid).element);
      made.get(me.aid).update(me);
    },
  };
}
