// Making an agent. The host saves the master key too, since a page cannot tell that a download has arrived.

import { Problem, get, post } from "./api.js";
import { button, field, form } from "./controls.js";
import { el } from "./dom.js";
import { save } from "./files.js";
import { tell } from "./notices.js";
import { actions, card } from "./parts.js";
import { go } from "./route.js";

export function newAgent() {
  const step = el("div");
  const naming = form([field("Name", "name", { placeholder: "translator" })], "Make keys", makeKeys, { look: "inline" });
  const startAgain = () => step.replaceChildren(naming);

  async function makeKeys({ name }) {
    if ((await get("/agents")).agents.some((agent) => agent.name === name)) {
      throw new Problem("This node already has an agent of that name.");
    }
    step.replaceChildren(offer(name, await post("/identity/generate")));
    step.querySelector("button").focus();
  }

  function offer(name, { aid, master_private_key_hex, operational_private_key_hex, delegation_proof_hex }) {
    async function register() {
      const keys = { master_private_key_hex, operational_private_key_hex, delegation_proof_hex };
      const { published } = await post("/agents", { name, ...keys });
      const state = published ? "is on the network" : "is made, but no other node has heard of it yet";
      tell(`The agent ${state}. Nobody can call it until you say so under Access.`);
      startAgain();
      go("agents", aid);
    }
    function saveKey() {
      save(JSON.stringify({ aid, master_private_key_hex }, null, 2), `${aid}.master.json`);
      create.disabled = false;
    }
    const create = button("Create agent", register, { look: "primary" });
    create.disabled = true;
    return el(
      "div.stack",
      el("p", el("b", el("bdi", name)), " will be ", el("code", aid)),
      el("p.hint", "Save the master key first, and keep it private. Whoever has it owns this AID, and the host keeps a copy in its data folder."),
      actions(button("Save master key", saveKey), create, button("Cancel", startAgain)),
    );
  }

  startAgain();
  return card("New agent", step);
}
