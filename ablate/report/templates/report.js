"use strict";
// Every number and figure is worked out in Python. Users' text is only ever set as textContent.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const plot = byId("pareto-figure");
const PREFIXES = { "": 1, k: 1e3, m: 1e6, g: 1e9, b: 1e9, t: 1e12 };

let axis = data.axes[0];
let budget = Infinity;
let chosen = null;

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function draw(node, traces, layout) {
  const image = { ...data.config.toImageButtonOptions, filename: node.id };
  return Plotly.react(node, traces, structuredClone(layout), { ...data.config, toImageButtonOptions: image });
}

// An arrow at the chosen model, and a line at the budget.
function drawMarks() {
  const shapes = [...(axis.figure.layout.shapes ?? [])];
  const annotations = [...(axis.figure.layout.annotations ?? [])];
  const trace = axis.figure.data.find((trace) => trace.legendgroup && trace.customdata?.includes(chosen));
  if (trace) {
    const at = trace.customdata.indexOf(chosen);
    annotations.push({
      text: "shown below", x: Math.log10(trace.x[at]), y: trace.y[at], ax: -34, ay: -28,
      standoff: 8, arrowwidth: 1, arrowhead: 2, font: { size: 11 },
    });
  }
  if (Number.isFinite(budget) && budget > 0) {
    shapes.push({ type: "line", x0: budget, x1: budget, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: "dash" } });
  }
  return Plotly.relayout(plot, { shapes, annotations });
}

function showClasses(classes) {
  const box = byId("model-classes");
  box.hidden = !classes;
  if (!classes) return;
  const rows = classes.rows.map(([name, recall, ...counts], row) => {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    const cells = counts.map((count, column) => {
      const cell = element("td", String(count));
      cell.style.background = `rgb(${row === column ? "0 114 178" : "213 94 0"} / ${(0.5 * count) / total})`;
      return cell;
    });
    return element("tr", element("td", name), element("td", recall), ...cells);
  });
  box.querySelector("thead").replaceChildren(element("tr", ...classes.columns.map((cell) => element("th", cell))));
  box.querySelector("tbody").replaceChildren(...rows);
  box.querySelector(".note").textContent = classes.note;
}

function showModel(id) {
  const model = data.models[id];
  if (!model || id === chosen) return;
  chosen = id;
  byId("model-name").textContent = model.name;
  byId("model-yaml").textContent = model.yaml;
  byId("model-facts").replaceChildren(
    ...model.facts.flatMap(([name, value]) => [element("dt", name), element("dd", value)]),
  );
  const [headings = [], ...stages] = model.stages;
  byId("model-stage-headings").replaceChildren(element("tr", ...headings.map((cell) => element("th", cell))));
  byId("model-stages").replaceChildren(
    ...stages.map((row) => element("tr", ...row.map((cell) => element("td", cell)))),
  );
  showClasses(model.classes);
  byId("model-curve").hidden = !model.curves.length;
  if (model.curves.length) draw(byId("model-curve"), model.curves, data.curveLayout);
}

function parseBudget(text) {
  const typed = text.trim().toLowerCase();
  if (!typed) return Infinity;
  const match = typed.match(/^((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)$/);
  const multiplier = match && (axis.unit ? { "": 1, ms: 1, s: 1e3 } : PREFIXES)[match[2]];
  return multiplier ? Number((match[1] * multiplier).toPrecision(15)) : NaN;
}

function budgetText(value) {
  if (axis.unit) return `${Number(value.toPrecision(3))} ${axis.unit}`;
  const prefix = ["t", "g", "m", "k"].find((prefix) => value >= PREFIXES[prefix]) ?? "";
  return `${Number((value / PREFIXES[prefix]).toPrecision(3))} ${prefix === "k" ? "k" : prefix.toUpperCase()}`.trim();
}

// The slider is logarithmic, from just below the front's cheapest model to just above its dearest.
function sliderRange() {
  return [Math.log(axis.front[0].cost / 1.1), Math.log(axis.front.at(-1).cost * 1.1)];
}

function applyBudget() {
  budget = parseBudget(byId("budget").value);
  const best = axis.front.findLast((model) => model.cost <= budget);
  let answer = best && `${budget === Infinity ? "Best" : "Best within the budget"}: ${best.text}`;
  if (Number.isNaN(budget)) answer = `Type a budget such as ${axis.unit ? "2.5 ms" : "3M or 4.5G"}.`;
  else if (!axis.front.length) answer = "No complete model has this cost.";
  else if (!best) answer = `Nothing fits. The cheapest is ${axis.front[0].text}`;
  byId("best").textContent = answer;
  if (best) showModel(best.id);
  return drawMarks();
}

async function showAxis() {
  axis = data.axes[byId("axis").selectedIndex];
  byId("axis-notes").textContent = axis.notes;
  byId("budget").value = "";
  byId("budget-slider").value = byId("budget-slider").max;
  byId("budget-slider").disabled = !axis.front.length;
  await draw(plot, axis.figure.data, axis.figure.layout);
  await applyBudget();
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, value: Number(cell.dataset.value), missing: cell.textContent === "–" };
  });
  rows.sort((a, b) => a.missing - b.missing || sign * (a.value - b.value || collator.compare(a.text, b.text)));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

async function start() {
  byId("axis").addEventListener("change", showAxis);
  byId("budget").addEventListener("input", () => {
    applyBudget();
    if (!axis.front.length || Number.isNaN(budget)) return;
    const [low, high] = sliderRange();
    const share = (Math.log(budget) - low) / (high - low);
    byId("budget-slider").value = byId("budget-slider").max * Math.max(0, Math.min(1, share));
  });
  byId("budget-slider").addEventListener("input", ({ target }) => {
    const [low, high] = sliderRange();
    const share = target.value / target.max;
    byId("budget").value = share < 1 ? budgetText(Math.exp(low + share * (high - low))) : "";
    applyBudget();
  });
  document.querySelector("table.sortable")?.addEventListener("click", ({ target }) => {
    if (target.closest("th")) return sortBy(target.closest("th"));
    const id = data.modelOfTrial[target.closest("tr")?.cells[0].textContent];
    if (id === undefined) return;
    showModel(id);
    drawMarks();
    byId("model").scrollIntoView();
  });

  await showAxis();
  if (chosen === null) showModel(Object.values(data.modelOfTrial)[0]);
  plot.on("plotly_click", ({ points }) => {
    showModel(points[0].customdata);
    drawMarks();
  });
  for (const [id, figure] of Object.entries(data.figures)) await draw(byId(`${id}-figure`), figure.data, figure.layout);
  document.body.dataset.ready = "true";
}

start();
