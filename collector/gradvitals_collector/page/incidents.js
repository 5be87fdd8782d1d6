// The incidents of a run. Their nodes outlive a refresh, so that what a person has opened or selected stays so.

import { histogramChart } from "./charts.js";
import { badge, count, figure, heading, html, table } from "./dom.js";

const STEPS_BEFORE = 3, STEPS_FROM = 5, MOST_SHOWN = 8;
const RANKING = ["critical", "warning", "info"];

function stepsTable({ steps }, incident) {
  const found = steps.findIndex((one) => one.step >= incident.step), first = found < 0 ? steps.length : found;
  const rows = steps.slice(Math.max(first - STEPS_BEFORE, 0), first + STEPS_FROM).map((one) => [
    one.step === incident.step ? html("b", { class: incident.severity }, count(one.step)) : count(one.step),
    ...[one.loss, one.norm, one.learning_rate].map((value) => figure(value)),
    one.batch,
  ]);
  return rows.length > 0 && html("div", {}, heading(steps[0].step > incident.step ? "Steps by the time it was found" : "Steps around it"), table(["step", "loss", "norm", "rate", "batch"], rows));
}

function parametersTable({ parameters, step }) {
  const now = (one) => (one.is_missing ? "missing" : one.non_finite_count ? `${count(one.non_finite_count)} non-finite` : figure(one.norm));
  const rows = parameters.map((one) => [one.name, now(one), figure(one.usual)]);
  return rows.length > 0 && html("div", {}, heading(`Most changed at step ${count(step)}`), table(["parameter", "norm", "usually"], rows));
}

function histogram({ histogram: one }) {
  if (!one) return null;
  const counts = `${count(one.size)} values: ${count(one.zero_count)} zero, ${count(one.nan_count)} NaN, ${count(one.inf_count)} Inf. Log scales.`;
  const title = heading(one.parameter, `rank ${one.rank}, step ${count(one.step)}`);
  return html("div", {}, title, one.bins.length > 0 && histogramChart(one.bins), html("div", { class: "dim" }, counts));
}

class Item {
  constructor(number, fetchEvidence) {
    this.summary = html("summary");
    this.evidence = html("div", { class: "evidence" });
    this.node = html("details", { id: `incident-${number}` }, this.summary, this.evidence);
    this.fetchEvidence = () => fetchEvidence(number);
    this.node.ontoggle = () => this.load();
  }

  update(incident, steps) {
    const text = JSON.stringify(incident), isGrowing = steps !== this.steps && this.steps < incident.position + 20;
    Object.assign(this, { incident, steps });
    if (text === this.text && !isGrowing) return;
    const span = incident.last_step > incident.step ? `steps ${count(incident.step)} to ${count(incident.last_step)}` : `step ${count(incident.step)}`;
    const when = html("span", { class: "dim" }, span, incident.is_open && ", still open", incident.is_past && ", before a restart");
    if (text !== this.text) this.summary.replaceChildren(badge(incident.severity), html("b", {}, incident.kind), when, html("p", {}, incident.message));
    this.text = text;
    this.load();
  }

  async load() {
    const found = this.node.open && (await this.fetchEvidence());
    if (!found) return;
    const parts = [stepsTable(found, this.incident), parametersTable(found), histogram(this.incident)].filter(Boolean);
    this.evidence.replaceChildren(...(parts.length ? parts : [html("span", { class: "dim" }, "No steps were kept for it.")]));
  }
}

export class Incidents {
  constructor(fetchEvidence) {
    this.fetchEvidence = fetchEvidence;
    this.items = new Map();
    this.fold = html("details");
    this.node = html("section", { id: "incidents" });
    addEventListener("hashchange", () => this.reveal());
  }

  /** The gravest of this attempt come first, and the oldest of those is open, since it often explains the rest. */
  update(incidents, steps) {
    const ordered = incidents.toSorted((a, b) => a.is_past - b.is_past || RANKING.indexOf(a.severity) - RANKING.indexOf(b.severity));
    const old = this.items, order = ordered.map((one) => one.number).join();
    this.items = new Map(ordered.map(({ number }) => [number, old.get(number) ?? new Item(number, this.fetchEvidence)]));
    for (const incident of ordered) this.items.get(incident.number).update(incident, steps);
    if (order === this.order) return;
    const shown = ordered.filter((one) => one.severity !== "info").slice(0, MOST_SHOWN);
    const folded = ordered.filter((one) => !shown.includes(one)), nodeOf = (one) => this.items.get(one.number).node;
    const what = folded.every((one) => one.severity === "info") ? "of severity info" : "more";
    this.fold.replaceChildren(html("summary", { class: "dim" }, `${count(folded.length)} ${what}`), ...folded.map(nodeOf));
    const nodes = shown.length ? shown.map(nodeOf) : [html("div", { class: "good" }, "No warnings.")];
    this.node.replaceChildren(heading("Incidents"), ...nodes, ...(folded.length ? [this.fold] : []));
    if (!this.order && !this.reveal() && shown.length) nodes[0].open = true;
    this.order = order;
  }

  reveal() {
    const number = Number(location.hash.match(/^#incident-(\d+)$/)?.[1]);
    const item = this.items.get(number) ?? [...this.items.values()].find((one) => one.incident.replaces === number);
    if (item) {
      this.fold.open ||= this.fold.contains(item.node);
      item.node.open = true;
      requestAnimationFrame(() => item.node.scrollIntoView({ block: "nearest" }));
    }
    return item;
  }
}
