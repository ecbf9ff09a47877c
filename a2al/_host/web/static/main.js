// The frame of the page: which view is shown, as which agent, and whether the host is there.
//
// A view is made once for each agent and then only updated, which is why what is typed into it stays.

import { accessView } from "./access.js";
import { agentsView } from "./agents.js";
import { HostGone, NeedsToken, Problem } from "./api.js";
import { chatView } from "./chat.js";
import { discoverView } from "./discover.js";
import { el, rows, setOnly, setText } from "./dom.js";
import { inboxView } from "./inbox.js";
import { follow, refresh } from "./live.js";
import { roomsView } from "./rooms.js";
import { go, here, href } from "./route.js";
import { readState } from "./state.js";
import { statusView } from "./status.js";
import { tokenView } from "./token.js";

const OF_NODE = new Map(Object.entries({ status: statusView, agents: agentsView, discover: discoverView }));
const OF_AGENT = new Map(Object.entries({ inbox: inboxView, chat: chatView, rooms: roomsView, access: accessView }));

const [main, nav, acting, link, trouble] = ["main", "#views", "#acting", "#link", "#trouble"].map((selector) =>
  document.querySelector(selector),
);
const chooser = acting.querySelector("select");
const showChoices = rows(chooser, ([aid]) => aid, ([aid, name]) => el("option", { value: aid }, name));
const gate = tokenView();
const noAgent = el(
  "div.blank",
  el("h1", "This node has no agents yet"),
  el("p.muted", "Notes, chat, rooms and access rules each belong to an agent."),
  el("a.button.primary", { href: href("agents") }, "Create an agent"),
);
const made = new Map();
let wasRefused = false;

const viewName = () => [...OF_NODE.keys(), ...OF_AGENT.keys()].find((name) => name === here().view) ?? "status";

function viewFor(name, me) {
  if (OF_AGENT.has(name) && !me) return { element: noAgent, update() {} };
  const key = OF_AGENT.has(name) ? `${name}/${me.aid}` : name;
  if (!made.has(key)) made.set(key, (OF_AGENT.get(name) ?? OF_NODE.get(name))(me?.aid));
  return made.get(key);
}

function showFrame(name, { agents, me, nameOf, counts }) {
  nav.hidden = false;
  acting.hidden = !me;
  showChoices(agents.map(({ aid }) => [aid, nameOf(aid) || aid]));
  if (me && chooser.value !== me.aid) chooser.value = me.aid;
  for (const anchor of nav.children) {
    const { view } = anchor.dataset;
    anchor.href = href(view, me?.aid);
    anchor.ariaCurrent = view === name ? "page" : null;
    if (view in counts) setText(anchor.querySelector(".count"), String(counts[view] || ""));
    if (view === name) document.title = `${anchor.querySelector("span").textContent} · A2AL node`;
  }
}

function showLink(text, look, message = "") {
  link.className = `tag ${look}`;
  setText(link, text);
  setText(trouble, message);
}

/** Whether the host answered. */
async function read() {
  const [name, { aid, item }] = [viewName(), here()];
  try {
    const state = await readState(aid);
    const view = viewFor(name, state.me);
    showFrame(name, state);
    if (!view.element.isConnected) main.scrollTop = 0;
    setOnly(main, view.element);
    await view.update(state, item);
    showLink("Live", "good");
    wasRefused = false;
    return true;
  } catch (error) {
    if (error instanceof NeedsToken) {
      nav.hidden = acting.hidden = true;
      gate.ask(main);
      showLink("Locked", "");
    } else if (error instanceof HostGone) {
      showLink("Offline", "bad", "The host does not answer. This is how things last stood; the page keeps trying.");
    } else if (error instanceof Problem) {
      // An agent or a room can go between two calls, so one refusal is only a reason to read again.
      if (wasRefused) showLink("Stale", "warn", error.message);
      else refresh();
      wasRefused = true;
    } else {
      throw error;
    }
    return false;
  }
}

chooser.addEventListener("change", () => go(viewName(), chooser.value));
addEventListener("hashchange", refresh);
follow(read);
