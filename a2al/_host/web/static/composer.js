// Writing a message, with a file if wanted. It is emptied at once, and filled again if the sending fails.

import { attempt } from "./controls.js";
import { el } from "./dom.js";
import { upload } from "./files.js";

const lines = (...texts) => texts.filter(Boolean).join("\n");

export function composer(aid, send) {
  const input = el("textarea", { rows: 1, "aria-label": "Message", placeholder: "Message" });
  const picker = el("input", { type: "file", hidden: true });
  const attach = el("button", { type: "button" }, "Attach");
  const chosen = el("button.chosen", { type: "button", hidden: true });
  const [progress, failure] = [el("p.muted", { role: "status" }), el("p.failure", { role: "alert" })];
  const element = el("form.composer", failure, progress, chosen, input, picker, attach, el("button.primary", "Send"));
  let file = null;
  let returned = ""; // what failures have put back, which the next one goes after
  let sending = Promise.resolve(); // one after another, so that they arrive in the order written

  function choose(one) {
    file = one;
    picker.value = "";
    chosen.hidden = !file;
    chosen.textContent = file ? `${file.name} ×` : "";
    chosen.ariaLabel = file && `Remove ${file.name}`;
  }

  async function deliver(text, attached) {
    progress.textContent = attached ? `Sending ${attached.name}…` : "";
    await attempt(
      async () => send({ text, ...(attached && (await upload(aid, attached))) }),
      (message) => {
        failure.textContent = message;
        const earlier = input.value.startsWith(returned) ? returned : "";
        const since = input.value.slice(earlier.length).replace(/^\n/, "");
        returned = lines(earlier, text);
        input.value = lines(returned, since);
        choose(file ?? attached);
      },
    );
    progress.textContent = "";
  }

  attach.addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => choose(picker.files[0] ?? file));
  chosen.addEventListener("click", () => choose(null));
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  });
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    const [text, attached] = [input.value.trim(), file];
    if (!text && !attached) return;
    input.value = failure.textContent = returned = "";
    choose(null);
    sending = sending.then(() => deliver(text, attached));
  });
  return element;
}
