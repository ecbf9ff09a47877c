// An agent's rooms: listing, making and joining them.

import { Problem, tool } from "./api.js";
import { field, form } from "./controls.js";
import { el, rows } from "./dom.js";
import { counted } from "./format.js";
import { fold } from "./parts.js";
import { UNTITLED, roomPane } from "./room-pane.js";
import { go, href } from "./route.js";
import { choice, split } from "./split.js";

export async function joinRoom(aid, link) {
  const { group_id, sync_error } = await tool("group_join", { aid, link });
  if (sync_error) throw new Problem(sync_error);
  go("rooms", aid, group_id);
}

export function roomsView(aid) {
  const room = ({ group_id, title, member_count, unread_count, isOpen }) =>
    choice(href("rooms", aid, group_id), isOpen, title || UNTITLED, counted(member_count, "member"), unread_count);
  const create = async ({ title }) => go("rooms", aid, (await tool("group_create", { aid, title })).group_id);

  const list = el("ul", { "aria-label": "Rooms" });
  const showRooms = rows(list, (one) => one.group_id, room, "No rooms yet. Invitations come to the inbox.");
  const side = [
    list,
    fold("New room", form([field("Title", "title")], "Create room", create)),
    fold("Join by link", form([field("Link", "link", { placeholder: "a2al://…/groups/…" })], "Join", ({ link }) => joinRoom(aid, link))),
  ];
  const { element, open } = split("Rooms", side, "Choose a room, or make one.", (id) => roomPane(aid, id));
  return {
    element,
    async update({ rooms, nameOf }, wanted) {
      const chosen = rooms.find((one) => one.group_id === wanted);
      showRooms(rooms.map((one) => ({ ...one, isOpen: one === chosen })));
      await open(chosen?.group_id)?.update(chosen, nameOf);
    },
  };
}
