// The node: where it stands in the network, and its paths to peers.

import { get } from "./api.js";
import { el, rows, setText, slot } from "./dom.js";
import { duration, moment, short } from "./format.js";
import { card, facts, page, row, tag, who } from "./parts.js";

const NAT = {
  unknown: "No peer has yet said where it sees this node.",
  none: "Peers see this node's own address.",
  "full-cone": "There is a NAT, and it lets strangers in.",
  restricted: "There is a NAT. Peers call through a hub.",
  symmetric: "Each peer sees another port. Some need a relay.",
  "udp-blocked": "Nothing answers over UDP. Calls need a relay.",
};

const figure = ([label, value]) => el("div.figure", el("span.muted", label), el("b", String(value)));

/** Two agents often have several connections by one path. Each group has its shortest round trip. */
function grouped(connections) {
  const groups = new Map();
  for (const { local_aid, remote_aid, address, path, round_trip_ms } of connections) {
    const key = [local_aid, remote_aid, address, path].join();
    const { count = 0, ms = Infinity } = groups.get(key) ?? {};
    groups.set(key, { key, local_aid, remote_aid, address, path, count: count + 1, ms: Math.min(ms, round_trip_ms) });
  }
  return [...groups.values()];
}

function connection({ local_aid, remote_aid, localName, remoteName, address, path, count, ms }) {
  const detail = [`with ${localName || short(local_aid)}`, address, count > 1 && `${count} connections`];
  return row(
    [who(remote_aid, remoteName), el("small", detail.filter(Boolean).join(" · "))],
    el("small", `${ms} ms`),
    tag(path, path === "relay" ? "warn" : "good"),
  );
}

const failure = ({ peer, name, reason, at }) => row([who(peer, name), el("small", reason)], el("small", moment(at)));

export function statusView() {
  const [hint, figures, node] = [el("p.hint"), el("div.figures"), el("div")];
  const [connections, unreached] = [el("ul"), el("ul")];
  const showFigures = rows(figures, ([label]) => label, figure);
  const showNode = slot(node, facts);
  const showConnections = rows(connections, (one) => one.key, connection, "None now. One opens when an agent calls or is called.");
  const showUnreached = rows(unreached, (one) => one.peer, failure, "No call has failed to reach its peer.");
  return {
    element: page(
      "Status",
      "Where this node stands in the network.",
      hint,
      figures,
      el(
        "div.columns",
        el("div.stack", card("Paths to peers", connections), card("Unreached peers", unreached)),
        card("This node", node),
      ),
    ),
    async update({ agents, nameOf }) {
      const [status, open] = await Promise.all([get("/status"), get("/host/connections")]);
      const name = (aid) => (aid === status.node_aid ? "this node" : nameOf(aid));
      setText(hint, status.hint.replaceAll("`", ""));
      showFigures([
        ["Network peers", status.dht_peers],
        ["Connections", open.connections.length],
        ["Agents", agents.length],
        ["Running for", duration(status.uptime_seconds)],
      ]);
      showNode([
        ["AID", [status.node_aid]],
        ["Address", [status.address]],
        ["Endpoints", status.endpoints],
        ["Seeds", status.seeds],
        ["NAT", `${status.nat[0].toUpperCase()}${status.nat.slice(1)}. ${NAT[status.nat] ?? ""}`],
        ["Hubs", status.hubs],
        ["Relay", status.relay ? [status.relay] : []],
        ["Data folder", [status.data_dir]],
        ["Version", status.version],
      ]);
      showConnections(
        grouped(open.connections).map((one) => ({ ...one, localName: name(one.local_aid), remoteName: name(one.remote_aid) })),
      );
      showUnreached(status.unreached.map((one) => ({ ...one, name: name(one.peer) })));
    },
  };
}
