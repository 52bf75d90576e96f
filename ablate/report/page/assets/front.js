// The plot of score against cost: drawing it, finding the point under the pointer, and marking the chosen one.

const plot = byId("pareto-figure");
const FRONT_RADIUS = 8; // in pixels, as is the next
const REACH = 20;
let front = null; // the part that is drawn
let marks = { chosen: null, budget: Infinity };

// In pixels from the plot's corner.
function pixelsOf(x, y) {
  const { xaxis, yaxis } = plot._fullLayout;
  return { x: xaxis._offset + xaxis.d2p(x), y: yaxis._offset + yaxis.d2p(y) };
}

function drawnPoints() {
  return (plot.data ?? []).flatMap((trace, curveNumber) =>
    trace.meta && trace.visible !== "legendonly"
      ? trace.customdata.map((id, pointNumber) => {
          const at = pixelsOf(trace.x[pointNumber], trace.y[pointNumber]);
          return { ...trace.meta, ...at, id, curveNumber, pointNumber };
        })
      : [],
  );
}

// Plotly prefers a small marker to the larger one that covers it, and so misses the front in a crowd.
function pointAt({ clientX, clientY }) {
  const { left, top } = plot.getBoundingClientRect();
  const near = drawnPoints()
    .map((point) => ({ ...point, distance: Math.hypot(left + point.x - clientX, top + point.y - clientY) }))
    .filter((point) => point.distance <= REACH)
    .sort((a, b) => a.distance - b.distance);
  return near.find((point) => point.front && point.distance <= FRONT_RADIUS) ?? near[0];
}

// The marks lie over the figure, so that they are not in its download and moving them redraws nothing.
function placeMarks() {
  if (!plot.data?.length) return;
  const { l, t, w, h } = plot._fullLayout._size;
  const put = (node, at, style) => {
    node.hidden = !(at && at.x >= l && at.x <= l + w && at.y >= t && at.y <= t + h);
    if (!node.hidden) Object.assign(node.style, { left: `${at.x}px`, top: `${at.y}px` }, style);
  };
  const { chosen, budget } = marks;
  put(byId("chosen-ring"), drawnPoints().findLast((point) => point.id === chosen?.id && point.run === chosen.run));
  put(byId("budget-line"), Number.isFinite(budget) && { x: pixelsOf(budget, 0).x, y: t }, { height: `${h}px` });
}

function labelsThatFit() {
  return front.labels.find(([width]) => plot.offsetWidth >= width)[1];
}

let drawnLabels = null;
let isListening = false;

function afterDrawing() {
  placeMarks();
  if (!front.labels.length || drawnLabels === labelsThatFit()) return;
  drawnLabels = labelsThatFit();
  Plotly.relayout(plot, { annotations: structuredClone(drawnLabels) });
}

function agreeWithClick({ event, points }) {
  const point = event?.clientX === undefined ? null : pointAt(event);
  if (point && (point.curveNumber !== points[0].curveNumber || point.pointNumber !== points[0].pointNumber)) {
    Plotly.Fx.hover(plot, [{ curveNumber: point.curveNumber, pointNumber: point.pointNumber }]);
  }
}

async function showFront(part, revision) {
  await plotlyLoaded;
  front = part;
  const options = part.costs.map(([key, name]) => new Option(name, key));
  if (byId("axis").textContent !== part.costs.map(([, name]) => name).join("")) byId("axis").replaceChildren(...options);
  byId("axis").value = part.cost;
  byId("pareto-title").textContent = part.title;
  byId("axis-notes").textContent = part.notes;
  byId("problem").textContent = part.problem;
  byId("pareto").hidden = !part.labels.length && part.costs.length < 3 && !part.problem;
  drawnLabels = part.labels.length ? labelsThatFit() : part.figure.layout.annotations;
  await draw(plot, { data: part.figure.data, layout: { ...part.figure.layout, annotations: drawnLabels } }, revision);
  if (isListening) return;
  isListening = true;
  plot.on("plotly_afterplot", afterDrawing);
  plot.on("plotly_hover", agreeWithClick);
}
