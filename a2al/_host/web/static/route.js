// Where the person is: #/view/agent/item. An address only chooses what is shown, since any page may link here.

export function here() {
  const [view, aid, item] = location.hash.split("/").slice(1);
  return { view, aid, item };
}

export const href = (...parts) => ["#", ...parts.filter(Boolean)].join("/");

export function go(...parts) {
  location.hash = href(...parts);
}
