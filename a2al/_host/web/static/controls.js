// Buttons and forms. Each runs one action at a time, shows its failure, and has the page read again.

import { Problem } from "./api.js";
import { el } from "./dom.js";
import { refresh } from "./live.js";
import { tell, warn } from "./notices.js";

export async function attempt(action, complain) {
  try {
    await action();
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    complain(error.message);
  } finally {
    refresh();
  }
}

/** A busy button is not `disabled`, which would take the keyboard's focus from it. */
async function whileBusy(control, action, complain) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  await attempt(action, complain).finally(() => (control.ariaDisabled = null));
}

/** `label` names it for those who cannot see which row it is in. `ask` is a question to confirm first. */
export function button(text, action, { look = "", label, ask } = {}) {
  const control = el("button", { type: "button", class: look || null, "aria-label": label }, text);
  control.addEventListener("click", () => (!ask || confirm(ask)) && whileBusy(control, action, warn));
  return control;
}

export function copyButton(text, value) {
  return button(text, async () => {
    // There is no clipboard on a plain-HTTP address other than this machine's.
    const isCopied = await navigator.clipboard?.writeText(value).then(() => true, () => false);
    if (isCopied) tell("Copied.");
    else prompt("Copy this:", value);
  });
}

export function field(label, name, { tag = "input", ...attributes } = {}) {
  const plain = tag === "input" && { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return el("label.field", el("span", label), el(tag, { name, required: true, ...plain, ...attributes }));
}

/** `action` gets the fields' values by name. If it succeeds they are emptied, unless kept or changed since. */
export function form(fields, verb, action, { look = "", keep = false } = {}) {
  const submit = el("button.primary", verb);
  const failure = el("p.failure", { role: "alert" });
  const element = el("form", { class: look || null }, fields, submit, failure);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    const given = [...element.querySelectorAll("[name]")].map((input) => [input, input.value]);
    const run = async () => {
      failure.textContent = "";
      await action(Object.fromEntries(given.map(([input, value]) => [input.name, value.trim()])));
      for (const [input, value] of keep ? [] : given) if (input.value === value) input.value = "";
    };
    whileBusy(submit, run, (text) => (failure.textContent = text));
  });
  return element;
}
