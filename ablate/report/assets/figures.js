// Drawing with Plotly. Every number and figure is worked out in Python.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// The user's zoom lasts for as long as `revision` stays the same.
function draw(node, figure, revision) {
  const toImageButtonOptions = { ...data.config.toImageButtonOptions, filename: node.id };
  const layout = { ...structuredClone(figure.layout), uirevision: revision };
  node.style.height = `${layout.height}px`;
  return Plotly.react(node, figure.data, layout, { ...data.config, toImageButtonOptions });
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
