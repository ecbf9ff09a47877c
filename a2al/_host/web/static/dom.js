// Making elements and keeping them up to date. A string only ever becomes a text node.

const FOCUSABLE = "a, button";
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g; // bidi embeddings, overrides and isolates

/** Spell out what could make text read as other text. Right-to-left scripts, and their plain marks, are left alone. */
const unmasked = (text) => text.replace(REORDERING, (control) => `\\u${control.charCodeAt(0).toString(16)}`);

/** `el("p.muted", {title}, "text", child)`. The attributes are optional, and false or null is left out. */
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...rest.flat().filter(Boolean).map((child) => (typeof child === "string" ? unmasked(child) : child)));
  return element;
}

/** Text that is the same is left alone, so that it stays selected and is not announced again. */
export function setText(element, text) {
  const shown = unmasked(text);
  if (element.textContent !== shown) element.textContent = shown;
}

export function setOnly(parent, child) {
  if (parent.firstChild !== child) parent.replaceChildren(child);
}

/**
 * A function that shows items in `parent`, or else `empty`. A row is drawn again only when its item differs,
 * so an item must hold all that `draw` shows, and a row must hold nothing that a person types into.
 */
export function rows(parent, keyOf, draw, empty) {
  const placeholder = empty && el(parent.matches("ul") ? "li.empty" : "p.empty", empty);
  let known = new Map();
  return (items) => {
    const wanted = new Map();
    const focused = document.activeElement;
    let refocus;
    for (const item of items) {
      const [key, state] = [keyOf(item), JSON.stringify(item)];
      const old = known.get(key);
      const row = old?.state === state ? old.row : draw(item);
      if (old && old.row !== row && old.row.contains(focused)) {
        refocus = row.querySelectorAll(FOCUSABLE)[[...old.row.querySelectorAll(FOCUSABLE)].indexOf(focused)];
      }
      wanted.set(key, { state, row });
    }
    known = wanted;
    const children = [...wanted.values()].map(({ row }) => row);
    arrange(parent, children.length || !placeholder ? children : [placeholder]);
    refocus?.focus({ preventScroll: true });
  };
}

/** As `rows`, for a single thing. */
export function slot(parent, draw) {
  const show = rows(parent, () => "", draw);
  return (item) => show(item ? [item] : []);
}

function arrange(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
