// What every view needs: the agents, the one that the person acts as, and its contacts and rooms.

import { get, path } from "./api.js";

const NO_CONTACTS = { friends: [], in_pending: [], out_pending: [], blocked: [], invites: 0, unread: 0 };

export async function readState(wanted) {
  const { agents, pending = {} } = await get("/agents");
  const me = agents.find(({ aid }) => aid === wanted) ?? agents[0];
  const [contacts, { groups }] = me
    ? await Promise.all([get(path`/agents/${me.aid}/chat/contacts`), get(path`/agents/${me.aid}/groups`)])
    : [NO_CONTACTS, { groups: [] }];
  const names = new Map([
    ...[...contacts.friends, ...contacts.out_pending, ...contacts.blocked].map(({ peer, name }) => [peer, name]),
    ...agents.map(({ aid, name }) => [aid, name === aid ? "" : name]),
  ]);
  const counts = {
    inbox: pending[me?.aid]?.mailbox,
    chat: contacts.invites + contacts.unread,
    rooms: groups.reduce((sum, room) => sum + room.unread_count, 0),
  };
  return { agents, me, pending, contacts, rooms: groups, counts, nameOf: (aid) => names.get(aid) ?? "" };
}
