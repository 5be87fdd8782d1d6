// Everything on the page is built here, from nodes. A string only ever becomes text, so no name can become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const heading = (title, note) => html("h2", {}, title, note && html("small", {}, note));

export const badge = (kind, text = kind) => html("span", { class: `badge ${kind}` }, text);

export const table = (titles, rows) =>
  html(
    "table",
    {},
    html("tr", {}, titles.map((title) => html("th", {}, title))),
    rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell ?? "–")))),
  );

/** The API gives null for what is unknown, and a string for what is not finite. */
export function figure(value, digits = 4) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5)
    ? value.toExponential(digits - 2).replace(/\.?0*e\+?/, "e")
    : String(Number(value.toPrecision(digits)));
}

export const count = (value) => value?.toLocaleString("en") ?? "–";

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(Math.round(seconds / size), 0)} ${unit}`;
}

export const ago = (time) => (time == null ? "–" : `${duration(Date.now() / 1000 - time)} ago`);
