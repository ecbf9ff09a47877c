// Everything from the seller or the buyer goes into the page as text.
const $ = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const say = (text) => ($("status").textContent = text);
const catalogue = await (await fetch("v1/catalog.json")).json();
const chosen = () => catalogue.services[$("service").selectedIndex];
let order = null;
// With this, a paid task whose result never reached the page is resumed, even after a reload.
const HEADERS = { "content-type": "application/json", "x-task-origin": "human", "x-retry-key": "page".repeat(8) };

async function call(path, body, headers = {}) {
  const key = $("key").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { ...HEADERS, "x-api-key": key, ...headers },
  });
  const answer = await response.json().catch(() => ({ message: `The seller answered ${response.status}.` }));
  if (!response.ok && answer.error !== "not_ready") throw new Error(answer.message);
  return answer;
}

async function showSlots() {
  const slots = await (await fetch("v1/slots")).json();
  const { name, price } = chosen();
  const cost = price.formula === "0" ? "Free." : `Costs ${price.formula} in ${catalogue.payment.name}.`;
  $("terms").textContent = `${cost} ${slots.services[name].paused ? "Paused." : `Slots left today: ${slots.services[name].left}.`}`;
}

// A field's schema, less its references and any choice of null.
function plain(field) {
  const form = field.anyOf?.find(({ type }) => type !== "null") ?? field;
  return form.$ref ? chosen().input_schema.$defs[form.$ref.split("/").pop()] : form;
}

function example(field, depth = 0) {
  const { type, items, properties = {}, enum: choices } = plain(field);
  if (depth > 3) return null;
  if (type === "array") return [example(items ?? {}, depth + 1)];
  if (type !== "object") return choices?.[0] ?? { string: "text", boolean: true }[type] ?? 1;
  return Object.fromEntries(Object.entries(properties).map(([name, one]) => [name, example(one, depth + 1)]));
}

function control(field) {
  const { type, format, enum: choices = type === "boolean" && [true, false] } = plain(field);
  if (choices) {
    const list = make("select");
    list.append(new Option(), ...choices.map((one) => new Option(one, JSON.stringify(one))));
    return [list, ""];
  }
  if (type === "integer" || type === "number") return [make("input", { inputMode: "decimal" }), "A number"];
  if (type !== "string") return [make("textarea", { rows: 3 }), `JSON, like ${JSON.stringify(example(field))}`];
  const box = format === "date" ? make("input", { type: "date" }) : make("textarea", { rows: 2 });
  box.dataset.text = "yes";
  return [box, format === "date" ? "" : format];
}

function showService() {
  const { description, input_schema: schema } = chosen();
  $("description").textContent = description;
  $("fields").replaceChildren(
    ...Object.entries(schema.properties).map(([name, field]) => {
      const [box, kind] = control(field);
      const hint = [field.description, kind, "default" in field && `By default ${JSON.stringify(field.default)}`];
      const label = make("label", { textContent: `${name} ` });
      Object.assign(box, { name, required: schema.required?.includes(name) });
      label.append(make("span", { className: "aside", textContent: hint.filter(Boolean).join(". ") }), box);
      return label;
    }),
  );
  say("");
  $("output").hidden = $("save").hidden = true;
  showSlots();
}

function read({ name, value, dataset }) {
  try {
    return [name, dataset.text ? value : JSON.parse(value)];
  } catch {
    throw new Error(`${name} is not JSON. Write it as the hint beside it shows.`);
  }
}

async function quote() {
  const input = Object.fromEntries([...$("fields").querySelectorAll("[name]")].filter((box) => box.value).map(read));
  const answer = await call("quote", { service: chosen().name, input });
  order = { quote_id: answer.quote_id, input };
  $("run").disabled = answer.accepts.length > 0;
  if (answer.price === "0") return say("This is free.");
  const how = $("run").disabled ? "Pay with an x402 client, or use a key that is on account." : "It goes on your account.";
  say(`This costs ${answer.price} in ${catalogue.payment.name}. ${how}`);
}

async function collect() {
  const { task_id: id, read_token: token } = await call("execute", order);
  say("Working…");
  let result;
  do result = await call(`v1/tasks/${id}/deliverable?wait=30`, undefined, { authorization: `Bearer ${token}` });
  while (result.error);
  return result;
}

async function run() {
  $("run").disabled = true;
  const result = await collect().catch((error) => {
    $("run").disabled = false; // the same quote gives the same task, so it is safe to press again
    throw error;
  });
  say(result.sandbox ? "Done, in a sandbox." : "Done.");
  $("output").textContent = typeof result.output === "string" ? result.output : JSON.stringify(result.output, null, 2);
  $("save").href = URL.createObjectURL(new Blob([JSON.stringify(result)], { type: "application/json" }));
  $("output").hidden = $("save").hidden = false;
  await showSlots();
}

const step = (action) => (event) => {
  event.preventDefault();
  $("output").hidden = $("save").hidden = true;
  action().catch((error) => say(error.message));
};

document.title = $("name").textContent = catalogue.name;
$("about").textContent = catalogue.description;
$("seller").textContent = `Results are signed by ${catalogue.seller}.${catalogue.sandbox ? " This is a sandbox." : ""}`;
$("service").append(...catalogue.services.map(({ name }) => make("option", { textContent: name })));
$("service").onchange = showService;
$("order").oninput = () => ($("run").disabled = true);
$("order").onsubmit = step(quote);
$("run").onclick = step(run);
showService();
