// The charts. Along x lie the run's buckets in order, not their step numbers, which go back when a run is resumed.

import { count, figure, html, svg } from "./dom.js";

const HEIGHT = 190, TOP = 12, BOTTOM = 22, LEFT = 54, RIGHT = 12;
const RAMP = [[245, 248, 252], [166, 200, 232], [66, 133, 200], [36, 62, 140], [22, 18, 60]];
const NON_FINITE = [226, 36, 48];

/** At round steps where the numbers only rise, and otherwise evenly spaced. */
function stepLabels(steps, x, y, width) {
  const wanted = Math.max(Math.floor(width / 80), 2), last = steps.length - 1;
  const rises = last > wanted && steps.every((step, i) => !i || step > steps[i - 1]);
  const placeOf = (step) => {
    const i = Math.max(steps.findIndex((one) => one >= step), 1);
    return i - (steps[i] - step) / (steps[i] - steps[i - 1]);
  };
  const marks = rises
    ? ticks(steps[0], steps[last], wanted, 1).map((step) => [placeOf(step), step])
    : steps.map((step, i) => [i, step]).filter(([i]) => i % Math.ceil(steps.length / wanted) === 0);
  const anchor = (i) => (!i ? "start" : i > 0.97 * last ? "end" : "middle");
  return marks.map(([i, step]) => svg("text", { x: x(i), y, "text-anchor": anchor(i) }, count(step)));
}

function ticks(low, high, most, leastGap) {
  const rough = (high - low) / most, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max([1, 2, 5, 10].find((size) => size * power >= rough) * power, leastGap);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.max(Math.floor(high / gap) - first + 1, 0) }, (_, i) => (first + i) * gap);
}

/** Wraps a chart with a line that says what lies under the pointer. */
function withReadout(chart, describe, resting = "") {
  const readout = html("div", { class: "dim readout" }, resting);
  chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect(), scale = chart.viewBox.baseVal.width / box.width;
    readout.textContent = describe((event.clientX - box.left) * scale, (event.clientY - box.top) * scale) ?? resting;
  };
  chart.onpointerleave = () => (readout.textContent = resting);
  return [chart, readout];
}

/** The line is each bucket's mean, and the band its extremes. */
export function seriesChart(history, name, incidents, width) {
  const known = history.filter((bucket) => bucket[`${name}_count`]);
  if (!known.length) return html("p", { class: "dim" }, `No finite ${name} has been reported.`);
  const lowest = Math.min(...known.map((bucket) => bucket[`${name}_min`]));
  const highest = Math.max(...known.map((bucket) => bucket[`${name}_max`]));
  const isLog = lowest > 0 && highest > 100 * lowest;
  const scaled = (value) => (isLog ? Math.log10(value) : Math.min(Math.max(value, -1e300), 1e300));
  const margin = (scaled(highest) - scaled(lowest)) * 0.05 || Math.abs(highest) * 0.1 || 1;
  const low = scaled(lowest) - margin, high = scaled(highest) + margin, span = width - LEFT - RIGHT;
  const x = (i) => LEFT + (span * i) / Math.max(history.length - 1, 1);
  const yOfScaled = (value) => TOP + ((HEIGHT - TOP - BOTTOM) * (high - value)) / (high - low);
  const y = (value) => yOfScaled(scaled(value)).toFixed(1);

  const digits = Math.min(Math.max(Math.ceil(Math.log10(Math.abs(high) / (high - low))) + 2, 4), 7);

  let line = "", band = "";
  history.forEach((bucket, i) => {
    if (!bucket[`${name}_count`]) return;
    const point = `${x(i).toFixed(1)} ${y(bucket[`${name}_mean`])}`;
    line += history[i - 1]?.[`${name}_count`] ? `L${point}` : `M${point}h0`;
    band += `M${x(i).toFixed(1)} ${y(bucket[`${name}_min`])}V${y(bucket[`${name}_max`])}`;
  });
  const marks = incidents.map((incident) => {
    const at = (step) => history.findLastIndex((bucket) => bucket.first_step <= step && bucket.steps_before <= (incident.position ?? Infinity));
    const first = Math.max(at(incident.step), 0), from = x(first);
    const end = history.findIndex((bucket, i) => i >= first && bucket.last_step >= incident.last_step);
    return svg(
      "a",
      { class: `mark ${incident.severity}`, href: `#incident-${incident.number}` },
      svg("title", {}, `${incident.kind} from step ${count(incident.step)}`),
      svg("rect", { x: from, y: TOP, width: x(end < 0 ? history.length - 1 : end) - from, height: HEIGHT - TOP - BOTTOM }),
      svg("line", { x1: from, x2: from, y1: TOP, y2: HEIGHT - BOTTOM }),
      svg("path", { d: `M${from - 4} ${TOP - 8}h8l-4 7z` }),
    );
  });
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `The ${name} over the run` },
    ticks(low, high, 7, isLog ? 1 : 0).map((tick) => [
      svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: yOfScaled(tick), y2: yOfScaled(tick) }),
      svg("text", { x: LEFT - 8, y: yOfScaled(tick) + 4, "text-anchor": "end" }, figure(isLog ? 10 ** tick : tick, digits)),
    ]),
    stepLabels(history.map((bucket) => bucket.first_step), x, HEIGHT - 5, span),
    svg("path", { class: "band", d: band, "stroke-width": Math.min(Math.max(span / history.length, 1), 4) }),
    svg("path", { class: "mean", d: line }),
    marks,
  );
  return withReadout(chart, (left) => {
    const bucket = history[Math.round(((left - LEFT) / span) * (history.length - 1))];
    if (!bucket) return null;
    const [min, mean, max] = ["min", "mean", "max"].map((part) => figure(bucket[`${name}_${part}`]));
    return bucket.steps === 1
      ? `step ${count(bucket.first_step)}: ${mean}`
      : `steps ${count(bucket.first_step)} to ${count(bucket.last_step)}: mean ${mean}, from ${min} to ${max}`;
  });
}

function colour(share) {
  const at = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1), i = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[i].map((channel, c) => channel + (RAMP[i + 1][c] - channel) * (at - i));
}

function image(columns, rows, colourAt, box) {
  const canvas = html("canvas", { width: columns, height: rows }), pixels = new ImageData(columns, rows);
  for (let i = 0; i < columns * rows; i++) {
    const found = colourAt(i % columns, Math.floor(i / columns));
    if (found) pixels.data.set([...found, 255], 4 * i);
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return svg("image", { class: "pixels", href: canvas.toDataURL(), preserveAspectRatio: "none", ...box });
}

export function heatMap({ labels, first_steps: steps, peaks }, width) {
  if (!labels.length) return html("p", { class: "dim" }, "No gradient has been reported.");
  const logs = peaks.flat().filter((peak) => typeof peak === "number" && peak > 0).map(Math.log10);
  const high = logs.length ? Math.max(...logs) : 0, low = Math.min(Math.max(Math.min(...logs), high - 12), high - 1);
  const room = Math.min(Math.floor(width / 20), 44);
  const shown = labels.map((label) => (label.length > room ? `…${label.slice(1 - room)}` : label));
  const left = 16 + 6.4 * Math.max(...shown.map((label) => label.length)), span = width - left - 64;
  const row = labels.length > 24 ? 12 : 16, height = Math.max(row * labels.length, 32);
  const colourOf = (peak) => (peak == null ? null : typeof peak === "string" ? NON_FINITE : colour((Math.log10(peak) - low) / (high - low)));
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height + BOTTOM}`, role: "img", "aria-label": "Each layer's gradient norm over the run" },
    shown.map((label, i) => svg("text", { x: left - 8, y: ((i + 0.5) * height) / labels.length + 4, "text-anchor": "end" }, label)),
    image(steps.length, labels.length, (i, j) => colourOf(peaks[j][i]), { x: left, y: 0, width: span, height }),
    stepLabels(steps, (i) => left + (span * (i + 0.5)) / steps.length, height + 16, span),
    image(1, 64, (_, j) => colour(1 - j / 63), { x: width - 54, y: 0, width: 8, height }),
    [[high, 9], [low, height]].map(([log, y]) => svg("text", { x: width - 41, y }, figure(10 ** log, 2))),
  );
  return withReadout(chart, (x, y) => {
    const i = Math.floor(((x - left) / span) * steps.length), j = Math.floor((y / height) * labels.length);
    return steps[i] == null || !labels[j] ? null : `${labels[j]}, from step ${count(steps[i])}: ${figure(peaks[j][i])}`;
  });
}

export function histogramChart(bins) {
  const width = 340, height = 110, each = width / bins.length, most = Math.max(...bins.map((bin) => bin[2]));
  const zero = bins.findIndex(([low]) => low > 0);
  const bars = bins.map(([low, high, values], i) => {
    const tall = Math.max((height * Math.log1p(values)) / Math.log1p(most), 1);
    const box = { x: i * each, y: height - tall, width: Math.max(each - 1, 0.5), height: tall };
    return svg("rect", { class: "bar", ...box }, svg("title", {}, `${figure(low)} to ${figure(high)}: ${count(values)}`));
  });
  const label = (x, anchor, text) => svg("text", { x, y: height + 14, "text-anchor": anchor }, text);
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height + 18}`, role: "img", "aria-label": "A histogram of the gradient's values" },
    bars,
    label(0, "start", figure(bins[0][0])),
    zero * each > 60 && zero * each < width - 60 && label(zero * each, "middle", "0"),
    label(width, "end", figure(bins.at(-1)[1])),
  );
}
