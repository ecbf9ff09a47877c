// Asking for the host's token.

import { NeedsToken, Problem, forgetToken, json, setToken } from "./api.js";
import { field, form } from "./controls.js";
import { el } from "./dom.js";
import { card } from "./parts.js";

const WRONG = "That is not this host's token.";

async function unlock({ token }) {
  if (!/^[ -~]+$/.test(token)) throw new Problem(WRONG); // no header could carry it
  forgetToken();
  await json("/health", { headers: { authorization: `Bearer ${token}` } }).catch((error) => {
    throw error instanceof NeedsToken ? new Problem(WRONG) : error;
  });
  setToken(token);
}

export function tokenView() {
  const element = el(
    "div.blank",
    card(
      "This host needs its token",
      el("p.muted", "It is in ", el("code", "host.json"), ", in the data folder. It is kept until this tab closes."),
      form([field("Token", "token", { type: "password" })], "Unlock", unlock),
    ),
  );
  return {
    ask(parent) {
      if (element.isConnected) return;
      parent.replaceChildren(element);
      element.querySelector("input").focus();
    },
  };
}
