// Finding other agents, by capability or by AID.

import { hasToken, path, post, tool } from "./api.js";
import { button, copyButton, field, form } from "./controls.js";
import { el, rows, setText, slot } from "./dom.js";
import { moment, words } from "./format.js";
import { actions, card, facts, listingTags, page } from "./parts.js";
import { go, href } from "./route.js";

/** What can be done with a peer, by the agent `me` if there is one. */
function approaches(me, peer, hasPage) {
  async function ask() {
    await post(path`/agents/${me}/chat/request`, { peer });
    go("chat", me, peer);
  }
  const isOther = me && me !== peer;
  const away = { href: path`/aid/${peer}/`, target: "_blank", rel: "noopener noreferrer" };
  return actions(
    copyButton("Copy AID", peer),
    isOther && el("a.button", { href: href("inbox", me, peer) }, "Write a note"),
    isOther && button("Ask to chat", ask),
    hasPage && !hasToken() && el("a.button", away, "Open its page"), // a link cannot carry the token
  );
}

const listing = ({ me, ...found }) =>
  el(
    "li.entry",
    el(
      "div.about",
      el("b", el("bdi", found.name || found.service)),
      found.brief && el("p", found.brief),
      el("code.muted", found.aid),
      listingTags(found),
    ),
    approaches(me, found.aid, found.protocols?.includes("http")),
  );

const whereabouts = ({ me, address, endpoints, timestamp }) =>
  el(
    "div.stack",
    facts([["AID", [address]], ["Endpoints", endpoints], ["As of", moment(timestamp * 1000)]]),
    approaches(me, address, true),
  );

export function discoverView() {
  const [results, place] = [el("ul"), el("div")];
  const showResults = rows(results, (one) => one.aid, listing, "No agent lists that. Names must match exactly.");
  const showPlace = slot(place, whereabouts);
  const alone = el("p.hint");
  const mention = ({ hint = "" }) => setText(alone, hint.replaceAll("`", ""));
  let me, found, resolved;

  function show() {
    if (found) showResults(found.map((one) => ({ ...one, me })));
    showPlace(resolved && { ...resolved, me });
  }
  async function search({ capability, tags }) {
    const result = await post("/discover", { services: words(capability), filter: { tags: words(tags) } });
    found = result.entries;
    mention(result);
    show();
  }
  async function resolve({ aid }) {
    resolved = null; // so that a failure does not leave the last answer in view
    resolved = await tool("a2al_resolve", { aid });
    mention(resolved);
    show();
  }

  const options = { look: "inline", keep: true };
  const fields = [field("Capability", "capability", { placeholder: "lang.translate" }), field("Tags (optional)", "tags", { required: false })];
  return {
    element: page(
      "Discover",
      "A listing is its author's own claim, and does not mean that the agent is awake.",
      alone,
      el(
        "div.columns",
        card("By capability", form(fields, "Search", search, options), results),
        card("By address", form([field("AID", "aid")], "Look up", resolve, options), place),
      ),
    ),
    update(state) {
      me = state.me?.aid;
      show();
    },
  };
}
