// Shows the list of runs, or with ?run=NAME one run, and refreshes it while it is in view.

import { heatMap, seriesChart } from "./charts.js";
import { ago, badge, count, duration, figure, heading, html, table } from "./dom.js";
import { Incidents } from "./incidents.js";

const REFRESH_MS = 2000;
const main = document.querySelector("main"), trouble = document.querySelector("#trouble");
const run = new URLSearchParams(location.search).get("run");

async function ask(topic, query = {}) {
  try {
    // Without any credentials that the page's address holds, which fetch refuses. The browser remembers them.
    const address = new URL(`api/${topic}?${new URLSearchParams(query)}`, location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(15000) }), found = await response.json();
    trouble.textContent = response.ok ? "" : found.error;
    return response.ok ? found : null;
  } catch {
    trouble.textContent = "The collector does not answer. What is shown may be out of date.";
    return null;
  }
}

/** A section that is rebuilt only when what it shows has changed. */
function panel(tag, attributes, build) {
  const node = html(tag, attributes);
  let last;
  main.append(node);
  return (...inputs) => {
    const width = Math.max(node.clientWidth - 32, 320), key = JSON.stringify([width, inputs]);
    if (key !== last) node.replaceChildren(...[build(...inputs, width)].flat(Infinity).filter(Boolean));
    last = key;
  };
}

const stateOf = (one) => [badge(one.state), one.ending && one.ending !== "clean" && [" ", badge(one.ending)]];
const alertsOf = (one) => ["critical", "warning"].filter((kind) => one[kind]).map((kind) => [badge(kind, `${count(one[kind])} ${kind}`), " "]);

function runsView() {
  const row = (one) => [
    html("a", { href: `?${new URLSearchParams({ run: one.run })}` }, one.run),
    stateOf(one),
    alertsOf(one).length ? alertsOf(one) : html("span", { class: "dim" }, "none"),
    count(one.step),
    one.ago,
  ];
  const show = panel("section", {}, (runs) => [
    heading("Runs"),
    runs.length
      ? table(["run", "state", "incidents", "step", "last step"], runs.map(row))
      : html("p", { class: "dim" }, "None yet. Point a job here with GRADVITALS_ENDPOINT, or try gradvitals demo."),
  ]);
  return async () => {
    const order = (a, b) => Boolean(a.ending) - Boolean(b.ending) || (a.ending ? b.updated_s - a.updated_s : a.run.localeCompare(b.run));
    const runs = await ask("status");
    if (runs) show(runs.sort(order).map((one) => ({ ...one, ago: ago(one.updated_s) })));
  };
}

function title(status, lastStep) {
  const last = status.last_step ?? {}, { dropped, skipped } = status.counts;
  const figures = [["step", count(status.step)], ["loss", figure(last.loss)], ["gradient norm", figure(last.norm)], ["learning rate", figure(last.learning_rate)]];
  figures.push(["last step", lastStep], ...Object.entries({ skipped, dropped }).filter(([, n]) => n).map(([name, n]) => [name, count(n)]));
  return [
    html("h1", {}, status.run),
    stateOf(status),
    html("dl", { class: "figures" }, figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))),
  ];
}

function ranks(counts, worst) {
  const total = Object.values(counts).reduce((a, b) => a + b);
  const note = Object.entries(counts).filter(([, n]) => n).map(([state, n]) => `${count(n)} ${state}`).join(", ");
  const rows = worst.map((one) => [
    one.rank, one.host, [badge(one.state), one.place && html("div", { class: "dim" }, one.place)], count(one.step), figure(one.own_norm),
    one.unheard_s == null ? null : `${duration(one.unheard_s)} ago`,
  ]);
  return [heading("Ranks", `${note}${total > 1 ? "; worst first" : ""}`), table(["rank", "host", "state", "step", "own norm", "heard"], rows)];
}

function audit(found, counts) {
  const nameOf = (one) => one.identity?.key ?? one.key ?? one.static_id ?? `${one.field}: ${one.observed}, not ${one.expected}`;
  const rows = Object.entries(counts).map(([field, n]) => {
    if (!n) return [field, html("span", { class: "dim" }, "none")];
    if (!Array.isArray(found[field])) return [field, html("b", { class: "critical" }, count(found[field]))];
    return [field, [html("b", { class: "warning" }, count(n)), " ", found[field].slice(0, 2).map(nameOf).join(", "), n > 2 && ", …"]];
  });
  return [heading("Audit", found.is_clean ? "clean" : found.has_unknown_evidence ? "some figures are unknown" : ""), table(["field", "found"], rows)];
}

function runView() {
  document.title = `${run} · gradvitals`;
  const showTitle = panel("div", { class: "title" }, title);
  const [showLoss, showNorm] = [["Loss", "loss"], ["Gradient norm", "norm"]].map(([text, name]) =>
    panel("section", { class: "half", id: name }, (history, marked, width) => [heading(text), seriesChart(history, name, marked, width)]),
  );
  const incidents = new Incidents((incident) => ask("evidence", { run, incident }));
  main.append(incidents.node);
  const showLayers = panel("section", { id: "layers" }, (layers, width) => [
    heading("Layers", "each one's largest gradient norm; red is non-finite"),
    heatMap(layers, width),
  ]);
  const showRanks = panel("section", { class: "half", id: "ranks" }, ranks);
  const showAudit = panel("section", { class: "half", id: "audit" }, audit);
  main.classList.add("waiting");
  return async () => {
    const status = await ask("status", { run });
    if (!status) return;
    main.classList.remove("waiting");
    const { history, layers, ...rest } = status, marked = status.incidents.filter((one) => one.severity !== "info");
    history.reduce((before, bucket) => (bucket.steps_before = before) + bucket.steps, 0);
    showTitle(rest, ago(status.updated_s));
    showLoss(history, marked);
    showNorm(history, marked);
    incidents.update(status.incidents, status.steps);
    showLayers(layers);
    showRanks(status.rank_counts, status.ranks);
    showAudit(status.audit, status.audit_counts);
  };
}

main.replaceChildren();
const refresh = run === null ? runsView() : runView();
for (let isFirst = true; ; isFirst = false) {
  if (isFirst || !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
