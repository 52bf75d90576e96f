// Drawing with Plotly. Every number and figure is worked out in Python.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// A live page asks for its parts while Plotly is still loading.
const plotlyLoaded = new Promise((resolve, reject) => {
  if (window.Plotly) resolve();
  else Object.assign(byId("plotly"), { onload: resolve, onerror: () => reject("Plotly did not load; reload the page.") });
});

const seriesOf = (trace) => trace.legendgroup ?? trace.name;
let drawings = 0;

// The user's zoom, and the series that they hid, last for as long as `revision` stays the same.
async function draw(node, figure, revision) {
  await plotlyLoaded;
  const toImageButtonOptions = { ...data.config.toImageButtonOptions, filename: node.id };
  const layout = { ...structuredClone(figure.layout), uirevision: revision };
  // Plotly would remember hidden traces by their position, which new trials shift.
  layout.legend = { ...layout.legend, uirevision: ++drawings };
  const before = node.layout?.uirevision === revision ? (node.data ?? []) : [];
  const hidden = new Set(before.filter((trace) => trace.visible === "legendonly").map(seriesOf));
  const traces = figure.data.map((trace) => ({ ...trace, visible: hidden.has(seriesOf(trace)) ? "legendonly" : true }));
  node.style.height = `${layout.height}px`;
  return Plotly.react(node, traces, layout, { ...data.config, toImageButtonOptions });
}

// Plotly would take a swipe for a zoom. Kept from it, a swipe scrolls the page, and a tap still comes as a click.
document.addEventListener(
  "touchstart",
  (event) => event.target.closest(".js-plotly-plot") && event.stopPropagation(),
  { capture: true, passive: true },
);

// A browser prints without waiting for figures to follow the paper's width, and leaves out what is folded away.
function fitToPaper(printing) {
  document.body.classList.toggle("printing", printing);
  if (printing) document.querySelector("#trials details")?.toggleAttribute("open", true);
  for (const node of document.querySelectorAll(".js-plotly-plot")) {
    if (node.offsetWidth) Plotly.relayout(node, { width: printing ? node.offsetWidth : null, autosize: !printing });
  }
}
addEventListener("beforeprint", () => fitToPaper(true));
addEventListener("afterprint", () => fitToPaper(false));
